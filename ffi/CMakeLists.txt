cmake_minimum_required(VERSION 3.25)
project(jaxops LANGUAGES CXX)

set(JAXOPS_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO if there is a GPU")
option(JAXOPS_HIP "Build the ROCm module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Finds a package's folder without importing it: jax itself is absent while building.
function(find_python_package name variable)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(nanobind nanobind_folder)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_folder}/cmake")
find_python_package(jaxlib jaxlib_folder)
set(XLA_INCLUDE_DIR "${jaxlib_folder}/include")

add_library(common STATIC common/call.cc)
target_include_directories(common PUBLIC "${PROJECT_SOURCE_DIR}")
target_compile_options(common PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)

# A Python module that hands XLA one platform's handlers.
function(add_platform_module name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
  target_link_libraries(${name} PRIVATE common)
  install(TARGETS ${name} LIBRARY DESTINATION jaxops)
endfunction()

find_package(Threads REQUIRED)
add_platform_module(_cpu cpu/module.cc cpu/available_cpus.cc cpu/isa.cc cpu/thread_pool.cc)
target_link_libraries(_cpu PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(_cpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY cpu)
add_subdirectory(cpu)

include(cuda.cmake)
add_subdirectory(gpu)
