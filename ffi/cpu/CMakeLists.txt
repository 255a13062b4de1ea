find_package(Threads REQUIRED)
add_platform_module(_cpu module.cc isa.cc thread_pool.cc)
target_link_libraries(_cpu PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# One library per instruction set; isa.cc opens those that the CPU runs.
function(add_isa name)
  cmake_parse_arguments(ISA "" "VECTOR_BYTES" "FLAGS;SOURCES" ${ARGN})
  set(library jaxops_${name})
  add_library(${library} MODULE library.cc ${ISA_SOURCES})
  target_compile_definitions(${library} PRIVATE JAXOPS_VECTOR_BYTES=${ISA_VECTOR_BYTES})
  # -O2: the kernels vectorise and unroll by hand, so -O3 would only double the build's time.
  # No contraction: a fused multiply-add is one that the source asks for.
  target_compile_options(${library} PRIVATE -O2 -ffp-contract=off -fno-math-errno ${ISA_FLAGS})
  target_link_libraries(${library} PRIVATE common)
  install(TARGETS ${library} LIBRARY DESTINATION jaxops)
endfunction()

file(GLOB_RECURSE all_ops CONFIGURE_DEPENDS ops/*.cc quant/*.cc)
add_isa(portable VECTOR_BYTES 16 SOURCES ${all_ops})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt -mtune=skylake)
  # GCC 12 warns about the undefined vectors inside its own AVX-512 intrinsics.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
      $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  add_isa(avx2 VECTOR_BYTES 32 FLAGS ${avx2} SOURCES ${all_ops})
  add_isa(avx512 VECTOR_BYTES 64 FLAGS ${avx512} SOURCES ${all_ops})
  # Only the matrix products gain from these two, so they reuse the other objects that those need.
  function(objects_of isa pattern variable)
    set(${variable} "$<FILTER:$<TARGET_OBJECTS:jaxops_${isa}>,INCLUDE,${pattern}>" PARENT_SCOPE)
  endfunction()
  objects_of(avx512 "/(linear/linear|quant/decode)[.]cc" shared)
  objects_of(avx512 "/linear/dense[.]cc" dense)
  add_isa(avx512_vnni VECTOR_BYTES 64 FLAGS ${avx512} -mavx512vnni
          SOURCES ops/linear/quantized.cc ${shared} ${dense})
  objects_of(avx512 "/attention/(attention|prefill)[.]cc" attention)
  target_sources(jaxops_avx512_vnni PRIVATE ops/attention/decode.cc ${attention})
  objects_of(avx512_vnni "/quantized[.]cc" quantized)
  add_isa(avx512_bf16 VECTOR_BYTES 64 FLAGS ${avx512} -mavx512bf16
          SOURCES ops/linear/dense.cc ${shared} ${quantized})
endif()
