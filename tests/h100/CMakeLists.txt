# The real CUDA module for another Python, from kernels that have already been compiled.
cmake_minimum_required(VERSION 3.25)
project(h100 LANGUAGES CXX)
set(GPU_BUILD "" CACHE PATH "The folder that .ci/gpu built in")
set(TOOLKIT "" CACHE PATH "The CUDA toolkit that it used")

set(CMAKE_CXX_STANDARD 20)
cmake_path(SET ffi NORMALIZE "${PROJECT_SOURCE_DIR}/../../ffi")
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED HINTS "${GPU_BUILD}/python/nanobind/cmake")
find_library(runtime cudart_static HINTS "${TOOLKIT}" PATH_SUFFIXES lib lib64 REQUIRED)

file(GLOB_RECURSE kernels "${GPU_BUILD}/*.cu.o")
nanobind_add_module(_cuda NOMINSIZE NB_SUPPRESS_WARNINGS "${ffi}/gpu/module.cc" ${kernels})
target_compile_definitions(_cuda PRIVATE JAXOPS_MODULE=_cuda)
target_include_directories(_cuda SYSTEM PRIVATE "${ffi}" "${GPU_BUILD}/python/jaxlib/include")
target_link_libraries(_cuda PRIVATE "${GPU_BUILD}/libcommon.a" "${runtime}")
