# The native tests, and builds of the kernels for them. .ci/native shows their use.
cmake_minimum_required(VERSION 3.25)
project(jaxops_native_tests LANGUAGES CXX)

set(KERNEL_OPTIMIZATION -O2 CACHE STRING "-O2 as shipped, or a level that compiles faster")
set(SIMDE_INCLUDE_DIR "" CACHE PATH "If set, the AVX-512 libraries run on AVX2, through SIMDe")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
get_filename_component(ffi ../../ffi ABSOLUTE)

add_library(common STATIC ${ffi}/common/call.cc)
target_include_directories(common PUBLIC ${ffi})
target_compile_options(common PUBLIC -Wall -Wextra)

add_subdirectory(${ffi}/cpu kernels EXCLUDE_FROM_ALL)
get_directory_property(libraries DIRECTORY ${ffi}/cpu BUILDSYSTEM_TARGETS)
foreach(library ${libraries})
  get_target_property(options ${library} COMPILE_OPTIONS)
  if(SIMDE_INCLUDE_DIR AND library MATCHES avx512)
    list(TRANSFORM options REPLACE "^-m(avx512.*)" "-DEMULATE_\\1")
    list(APPEND options -Wno-psabi)
    target_include_directories(${library} SYSTEM PRIVATE ${SIMDE_INCLUDE_DIR})
    target_include_directories(${library} PRIVATE .)
    # Every file needs it, and before the SIMD layer.
    set_property(SOURCE ${ffi}/cpu/ops/linear/quantized.cc DIRECTORY ${ffi}/cpu
                 PROPERTY SKIP_PRECOMPILE_HEADERS)  # Unsets it: CMake takes even OFF for yes.
    get_property(headers TARGET ${library} PROPERTY PRECOMPILE_HEADERS)
    set_property(TARGET ${library} PROPERTY PRECOMPILE_HEADERS <emulated_avx512.h> ${headers})
  endif()
  # Below -O2, GCC takes a vector that is filled lane by lane for uninitialised.
  list(APPEND options ${KERNEL_OPTIMIZATION} $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set_target_properties(${library} PROPERTIES COMPILE_OPTIONS "${options}")
endforeach()

find_package(Threads REQUIRED)
add_library(pool STATIC ${ffi}/cpu/available_cpus.cc ${ffi}/cpu/thread_pool.cc)
target_link_libraries(pool PUBLIC common Threads::Threads)
add_executable(stress_pool stress_pool.cc)
target_link_libraries(stress_pool pool)

add_library(harness STATIC case.cc run.cc ${ffi}/cpu/isa.cc)
target_include_directories(harness PUBLIC .)
target_compile_definitions(harness PUBLIC JAXOPS_VECTOR_BYTES=16)
target_compile_options(harness PUBLIC -ffp-contract=off)
target_link_libraries(harness PUBLIC pool ${CMAKE_DL_LIBS})
target_precompile_headers(harness PRIVATE <algorithm> <cmath> <functional> <map> <string> <vector>)

file(GLOB cases CONFIGURE_DEPENDS cases/*.cc)
add_executable(record record.cc ${cases})
add_executable(many_cores many_cores.cc cases/suite.cc)
add_executable(check check.cc guarded_scratch.cc)
set_target_properties(check PROPERTIES ENABLE_EXPORTS ON)
foreach(program record many_cores check)
  target_link_libraries(${program} harness)
  set_target_properties(${program} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${program} PRIVATE -fPIC)
  target_precompile_headers(${program} REUSE_FROM harness)
endforeach()
