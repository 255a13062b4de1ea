file(GLOB_RECURSE all_ops CONFIGURE_DEPENDS ops/*.cu)
set(hip_ops ops/self_test.cu ops/top_k/top_k.cu)

function(add_gpu_module name)
  add_platform_module(${name} module.cc ${ARGN})
  target_compile_definitions(${name} PRIVATE JAXOPS_MODULE=${name})
endfunction()

if(build_cuda)
  add_gpu_module(_cuda ${all_ops})
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
endif()

if(JAXOPS_HIP)
  # CMake's own HIP language does not configure with Debian's layout; hipcc works with every one.
  find_program(HIPCC hipcc HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin REQUIRED)
  find_library(HIP_RUNTIME amdhip64 HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES lib REQUIRED)
  set(targets "$ENV{JAXOPS_HIP_ARCHITECTURES}")
  if(NOT targets)
    set(targets native)
  endif()
  list(TRANSFORM targets PREPEND --offload-arch=)
  foreach(source IN LISTS hip_ops)
    cmake_path(GET source STEM stem)
    set(object "${CMAKE_CURRENT_BINARY_DIR}/${stem}.hip.o")
    add_custom_command(
      OUTPUT "${object}"
      # Left to itself, hipcc hands over to nvcc wherever it finds one.
      COMMAND "${CMAKE_COMMAND}" -E env HIP_PLATFORM=amd ${CMAKE_CXX_COMPILER_LAUNCHER}
              "${HIPCC}" -std=c++20 -O3 -fPIC -fvisibility=hidden ${targets}
              -I "${PROJECT_SOURCE_DIR}" -MD -MF "${object}.d"
              -c "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o "${object}"
      DEPENDS "${source}"
      DEPFILE "${object}.d"
      VERBATIM)
    list(APPEND hip_objects "${object}")
  endforeach()
  add_gpu_module(_hip ${hip_objects})
  target_link_libraries(_hip PRIVATE "${HIP_RUNTIME}")
  set_target_properties(_hip PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
