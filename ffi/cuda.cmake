# Sets `build_cuda` from JAXOPS_CUDA, and enables the language if so. AUTO never fails the build.

# The compute capabilities of this machine's GPUs, such as "86;90".
function(find_nvidia_gpus variable)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET)
  set(capabilities "")
  if(NOT failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${listing}")
    list(TRANSFORM capabilities REPLACE "\\." "")
    list(REMOVE_DUPLICATES capabilities)
  endif()
  set(${variable} "${capabilities}" PARENT_SCOPE)
endfunction()

# Gives what went wrong, or "". It is a project of its own, since errors there do not stop this one.
function(try_nvcc nvcc variable)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/cuda_probe")
  set(settings "")
  foreach(name IN ITEMS CMAKE_MAKE_PROGRAM CMAKE_CUDA_HOST_COMPILER CMAKE_CUDA_FLAGS)
    if(DEFINED ${name})
      list(APPEND settings "-D${name}=${${name}}")
    endif()
  endforeach()
  file(REMOVE_RECURSE "${folder}")
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cuda_probe" -B "${folder}"
            -G "${CMAKE_GENERATOR}" ${settings} "-DCMAKE_CUDA_COMPILER=${nvcc}"
            "-DCMAKE_CUDA_ARCHITECTURES=${CMAKE_CUDA_ARCHITECTURES}"
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(NOT failed)
    execute_process(COMMAND "${CMAKE_COMMAND}" --build "${folder}"
                    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  endif()
  if(NOT failed)
    set(log "")
  endif()
  set(${variable} "${log}" PARENT_SCOPE)
endfunction()

# pip hides a build's warnings, so a stand-in module gives the reason again when jaxops is used.
function(explain_missing_cuda reason log)
  message(WARNING "Building for the CPU only, since ${reason}.\n${log}")
  set(module "${CMAKE_CURRENT_BINARY_DIR}/_cuda.py")
  file(WRITE "${module}" "raise ImportError(r'''it was not built, since ${reason}''')\n")
  install(FILES "${module}" DESTINATION jaxops)
endfunction()

find_nvidia_gpus(nvidia_gpus)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  if(DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
  elseif(nvidia_gpus)
    list(TRANSFORM nvidia_gpus APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
  endif()
endif()

string(TOUPPER "${JAXOPS_CUDA}" build_cuda)
if(build_cuda STREQUAL "AUTO")
  set(build_cuda OFF)
  find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
               PATHS ENV CUDA_PATH PATH_SUFFIXES bin NO_CACHE)
  if(nvidia_gpus AND (NOT nvcc OR nvidia_gpus MATCHES "(^|;)[1-7][0-9](;|$)"))
    message(WARNING "Building for the CPU only: CUDA needs nvcc and compute capability 8.0")
  elseif(nvidia_gpus)
    try_nvcc("${nvcc}" problem)
    if(problem STREQUAL "")
      set(build_cuda ON)
      set(CMAKE_CUDA_COMPILER "${nvcc}")
    else()
      list(JOIN CMAKE_CUDA_ARCHITECTURES ", " wanted)
      set(advice "install again with a newer CUDA toolkit, and JAXOPS_CUDA=ON to see any error")
      explain_missing_cuda("${nvcc} cannot compile C++20 for ${wanted}: ${advice}" "${problem}")
    endif()
  endif()
endif()

if(build_cuda)
  enable_language(CUDA)
  # Debian 12's CMake 3.25.1 is the last that does not know this flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
