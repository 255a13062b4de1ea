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

// The low half of each lane gets its 16-bit entry. Whole pairs are read, to stay in the table.
JAXOPS_INLINE Uints GatherShorts(const uint8_t* table, Uints indices) {
  using Table = const uint8_t[1024];
  Uints pairs = {}, mask = ~Uints{};
  // Not the intrinsic, since the indices must stay out of register 4: QEMU 7 reads it as zeros.
  asm("vpgatherdd %1, (%2, %3, 4), %0"
      : "+&x"(pairs), "+&x"(mask)
      : "r"(table), "x"(indices >> 1), "m"(*reinterpret_cast<Table*>(table))
      : "xmm4");
  return pairs >> (indices << 4 & 16);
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
