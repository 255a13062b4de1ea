# The CUDA kernels as PTX, linked to an interpreter in place of the CUDA runtime.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_CUDA_ARCHITECTURES 90-virtual)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
project(emulated_cuda LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
cmake_path(SET ffi NORMALIZE "${PROJECT_SOURCE_DIR}/../../ffi")
include_directories("${PROJECT_SOURCE_DIR}" "${ffi}")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS "${ffi}/gpu/ops/*.cu")
add_library(kernels OBJECT ${kernel_sources})
target_compile_options(kernels PRIVATE
  -std=c++20 --expt-relaxed-constexpr --no-compress -Xcompiler=-fvisibility=hidden)
# Only these differ on cards that have no clusters.
file(GLOB sampling_sources CONFIGURE_DEPENDS "${ffi}/gpu/ops/sampling/*.cu")
set_source_files_properties(${sampling_sources} PROPERTIES
  COMPILE_OPTIONS --generate-code=arch=compute_80,code=compute_80)

file(GLOB interpreter_sources CONFIGURE_DEPENDS ptx/*.cc)
add_library(interpreter OBJECT ${interpreter_sources})
target_compile_options(interpreter PRIVATE
  -O2 -fvect-cost-model=dynamic -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math
  -fno-strict-aliasing)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
foreach(package nanobind jaxlib)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import ${package}; print(*${package}.__path__)"
    OUTPUT_VARIABLE ${package}_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endforeach()
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_folder}/cmake")
nanobind_add_module(_emulated_cuda NOMINSIZE NB_SUPPRESS_WARNINGS
  runtime/cudart.cc runtime/device.cc runtime/module.cc "${ffi}/common/call.cc")
target_include_directories(_emulated_cuda SYSTEM PRIVATE
  "${jaxlib_folder}/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_emulated_cuda PRIVATE kernels interpreter)
set_target_properties(_emulated_cuda PROPERTIES LINKER_LANGUAGE CXX)
