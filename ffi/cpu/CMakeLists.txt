# One library per instruction set; isa.cc opens those that the CPU runs. tests/native builds
# them too, with no Python.
function(add_isa name)
  cmake_parse_arguments(ISA "" "VECTOR_BYTES" "FLAGS;SOURCES" ${ARGN})
  set(library jaxops_${name})
  add_library(${library} MODULE library.cc ${ISA_SOURCES})
  target_compile_definitions(${library} PRIVATE JAXOPS_VECTOR_BYTES=${ISA_VECTOR_BYTES})
  # -O2: the kernels vectorise and unroll by hand, so -O3 would only double the build's time.
  # No contraction: a fused multiply-add is one that the source asks for.
  target_compile_options(${library} PRIVATE -O2 -ffp-contract=off -fno-math-errno ${ISA_FLAGS})
  # clang would report each loop that it cannot unroll as asked.
  target_compile_options(${library} PRIVATE $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>)
  # Parsing these is much of the time, unless it reuses another's objects and compiles little.
  if(NOT ISA_SOURCES MATCHES TARGET_OBJECTS)
    target_precompile_headers(${library} PRIVATE <algorithm> <cmath> <numeric> <cpu/kernel.h>)
  endif()
  target_link_libraries(${library} PRIVATE common)
  install(TARGETS ${library} LIBRARY DESTINATION jaxops)
endfunction()

# For an instruction set that changes few files, and reuses the other objects that those need.
function(objects_of isa pattern variable)
  set(${variable} "$<FILTER:$<TARGET_OBJECTS:jaxops_${isa}>,INCLUDE,${pattern}>" PARENT_SCOPE)
endfunction()

# GCC 12.2, which Debian 12 has, can overwrite the flags between two conditional moves that it makes
# of one branch (its bug 106590). This keeps it to one move, in all that links `common`.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12.3)
  target_compile_options(common PUBLIC
                         $<$<COMPILE_LANGUAGE:CXX>:--param=max-rtl-if-conversion-insns=1>)
endif()

file(GLOB_RECURSE all_ops CONFIGURE_DEPENDS ops/*.cc matrix/*.cc quant/*.cc)
add_isa(portable VECTOR_BYTES 16 SOURCES ${all_ops})

# The compiler is asked, as in isa.cc: each system has its own name for a processor, and the
# compiler may not be building for it.
include(CheckCXXSymbolExists)
foreach(macro __x86_64__ __aarch64__ __powerpc64__ __LITTLE_ENDIAN__)
  check_cxx_symbol_exists(${macro} "" has${macro})
endforeach()

if(has__x86_64__)
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt -mtune=skylake)
  # GCC 12 warns about the undefined vectors inside its own AVX-512 intrinsics.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
      $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  # GCC would put off the additions of a tile's products until they spill.
  set_source_files_properties(ops/linear/quantized.cc PROPERTIES
    COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fno-tree-reassoc;-fno-tree-ter>"
    SKIP_PRECOMPILE_HEADERS ON)  # They were compiled with other options.
  add_isa(avx2 VECTOR_BYTES 32 FLAGS ${avx2} SOURCES ${all_ops})
  add_isa(avx512 VECTOR_BYTES 64 FLAGS ${avx512} SOURCES ${all_ops})
  # Only the matrix products, forwards and backwards, and decoding over an int8 cache gain.
  objects_of(avx512 "/(linear/linear|quant/decode)[.]cc" shared)
  objects_of(avx512 "/linear/dense[.]cc" dense)
  add_isa(avx512_vnni VECTOR_BYTES 64 FLAGS ${avx512} -mavx512vnni
          SOURCES ops/linear/quantized.cc ${shared} ${dense})
  objects_of(avx512 "/(attention/attention|attention/prefill|matrix/matrix)[.]cc" unchanged)
  target_sources(jaxops_avx512_vnni PRIVATE ops/attention/decode.cc ops/linear/backward.cc
                 ${unchanged})
  objects_of(avx512_vnni "/quantized[.]cc" quantized)
  add_isa(avx512_bf16 VECTOR_BYTES 64 FLAGS ${avx512} -mavx512bf16
          SOURCES ops/linear/dense.cc ${shared} ${quantized})
elseif(has__aarch64__)
  # Scheduling before registers are allocated hoists loads until the sums spill.
  set(neon -DJAXOPS_NEON $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_isa(neon VECTOR_BYTES 16 FLAGS ${neon} SOURCES ${all_ops})
  objects_of(neon "/(linear/linear|linear/dense|quant/decode)[.]cc" products)
  add_isa(neon_dotprod VECTOR_BYTES 16 FLAGS ${neon} -march=armv8.2-a+dotprod
          SOURCES ops/linear/quantized.cc ${products})
  objects_of(neon "/attention/(attention|prefill)[.]cc" attention)
  add_isa(neon_fp16 VECTOR_BYTES 16 FLAGS ${neon} -march=armv8.2-a+fp16fml
          SOURCES ops/attention/decode.cc ${attention})
  add_isa(neon_i8mm VECTOR_BYTES 16 FLAGS ${neon} -march=armv8.2-a+dotprod+i8mm
          SOURCES ops/linear/quantized.cc ${products})
elseif(has__powerpc64__ AND has__LITTLE_ENDIAN__)
  set(vsx -DJAXOPS_VSX)
  add_isa(vsx VECTOR_BYTES 16 FLAGS ${vsx} -mcpu=power8 SOURCES ${all_ops})
  # Every kernel gains: float16 conversions, and loads that need no swap and take an offset.
  add_isa(vsx_power9 VECTOR_BYTES 16 FLAGS ${vsx} -mcpu=power9 SOURCES ${all_ops})
else()
  message(WARNING "jaxops has no SIMD kernels for this architecture, only portable ones")
endif()
