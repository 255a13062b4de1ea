// Lets the AVX-512 libraries run on AVX2, through SIMDe. That checks the logic of sixteen lanes,
// not the shipped machine code. An intrinsic that is missing here fails to compile with "target
// specific option mismatch".
#pragma once

#include <immintrin.h>

#include <bit>
#include <cstdint>
#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Only now, or SIMDe would use the real instructions.
#if defined(EMULATE_avx512vnni)
#define __AVX512VNNI__ 1
#endif
#if defined(EMULATE_avx512bf16)
#define __AVX512BF16__ 1
#endif

// What SIMDe 0.8.2 lacks, and its masked loads, which read the lanes that they leave out.
namespace jaxops::emulated {

template <typename T, int kCount>
using Lanes [[gnu::vector_size(kCount * sizeof(T))]] = T;

template <typename From, typename To, typename Result>
[[gnu::noinline]] Result Convert(auto x) {
  const auto lanes = __builtin_convertvector(std::bit_cast<Lanes<From, 16>>(x), Lanes<To, 16>);
  return std::bit_cast<Result>(lanes);
}

template <typename T>
[[gnu::noinline]] void CopyLanes(uint64_t mask, const void* from, void* to) {
  for (; mask; mask &= mask - 1) {
    const int at = std::countr_zero(mask) * sizeof(T);
    std::memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, sizeof(T));
  }
}

template <typename T, typename Result>
Result MaskedLoad(uint64_t mask, const void* from) {
  Result x = {};
  CopyLanes<T>(mask, from, &x);
  return x;
}

template <typename T>
void MaskedStore(void* to, uint64_t mask, auto x) {
  CopyLanes<T>(mask, &x, to);
}

inline __m256i ToHalves(__m512 x, int) {
  __m256 parts[2];
  std::memcpy(parts, &x, sizeof(x));
  return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(parts[0], _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace jaxops::emulated

#undef _mm256_mask_storeu_epi16
#undef _mm256_maskz_loadu_epi16
#undef _mm512_cvtps_ph
#undef _mm512_mask_storeu_ps
#undef _mm512_maskz_loadu_ps
#define _mm256_mask_storeu_epi16 emulated::MaskedStore<int16_t>
#define _mm256_maskz_loadu_epi16 emulated::MaskedLoad<int16_t, __m256i>
#define _mm512_cvtepi32_epi16 emulated::Convert<int32_t, int16_t, __m256i>
#define _mm512_cvtepi8_epi32 emulated::Convert<int8_t, int32_t, __m512i>
#define _mm512_cvtps_ph emulated::ToHalves
#define _mm512_mask_storeu_ps emulated::MaskedStore<float>
#define _mm512_maskz_loadu_ps emulated::MaskedLoad<float, __m512>
