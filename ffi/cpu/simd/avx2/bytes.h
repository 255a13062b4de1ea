// portable/bytes.h says what each function does.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

JAXOPS_INLINE Uints LoadQuads(const uint8_t* const (&from)[kQuads], int64_t offset) {
  const __m256i low = _mm256_castsi128_si256(LoadBits<__m128i>(from[0] + offset));
  return (Uints)_mm256_inserti128_si256(low, LoadBits<__m128i>(from[1] + offset), 1);
}

JAXOPS_INLINE Uints LoadHalves(const uint8_t* low, const uint8_t* high) {
  return LoadQuads({low, high}, 0);
}

JAXOPS_INLINE Uints ShuffleBytes(Uints table, Uints indices) {
  return (Uints)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

// Short i is `entry(i)`. On Zen 3, products with a code book take half as long again with gathers.
template <int kPlace = 0>
JAXOPS_INLINE Shorts ShortsFrom(auto entry, __m128i low = __m128i{}, __m128i high = __m128i{}) {
  if constexpr (kPlace == 8) {
    asm volatile(""
                 : "+x"(low), "+x"(high));  // Or GCC may load later entries first, and spill them.
    return (Shorts)_mm256_set_m128i(high, low);
  } else {
    low = _mm_insert_epi16(low, entry(kPlace), kPlace);
    high = _mm_insert_epi16(high, entry(8 + kPlace), kPlace);
    return ShortsFrom<kPlace + 1>(entry, low, high);
  }
}

JAXOPS_INLINE Shorts PairProducts(Uints w, Uints x) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
}
JAXOPS_INLINE Shorts SignedPairProducts(Uints w, Uints x) {
  return PairProducts((Uints)_mm256_abs_epi8((__m256i)w),
                      (Uints)_mm256_sign_epi8((__m256i)x, (__m256i)w));
}

JAXOPS_INLINE Ints AddPairs(Shorts x) {
  return (Ints)_mm256_madd_epi16((__m256i)x, (__m256i)(Shorts{} + 1));
}

}  // namespace jaxops
