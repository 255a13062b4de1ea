// portable/bytes.h says what each function does.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

JAXOPS_INLINE Uints LoadQuads(const uint8_t* const (&from)[kQuads], int64_t offset) {
  __m512i x = _mm512_castsi128_si512(LoadBits<__m128i>(from[0] + offset));
  x = _mm512_inserti32x4(x, LoadBits<__m128i>(from[1] + offset), 1);
  x = _mm512_inserti32x4(x, LoadBits<__m128i>(from[2] + offset), 2);
  return (Uints)_mm512_inserti32x4(x, LoadBits<__m128i>(from[3] + offset), 3);
}

// Half a vector from each place. Vectors of one quad have no need of it.
JAXOPS_INLINE Uints LoadHalves(const uint8_t* low, const uint8_t* high) {
  const __m512i x = _mm512_castsi256_si512(LoadBits<__m256i>(low));
  return (Uints)_mm512_inserti64x4(x, LoadBits<__m256i>(high), 1);
}

JAXOPS_INLINE Uints ShuffleBytes(Uints table, Uints indices) {
  return (Uints)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

// One permutation reaches 64 of a table's 16-bit entries, and the higher bits choose among those.
template <int kSize>
JAXOPS_INLINE Shorts PermuteShorts(const uint8_t* table, Shorts indices) {
  if constexpr (kSize == 64) {
    return (Shorts)_mm512_permutex2var_epi16(LoadBits<__m512i>(table), (__m512i)indices,
                                             LoadBits<__m512i>(table + 64));
  } else {
    const Shorts low = PermuteShorts<kSize / 2>(table, indices),
                 high = PermuteShorts<kSize / 2>(table + kSize, indices);
    return (indices & int16_t{kSize / 2}) != 0 ? high : low;
  }
}

JAXOPS_INLINE Shorts PairProducts(Uints w, Uints x) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)w, (__m512i)x);
}
JAXOPS_INLINE Shorts SignedPairProducts(Uints w, Uints x) {
  using Signed = Vector<int8_t>;
  const Signed flipped = (Signed)w < 0 ? -(Signed)x : (Signed)x;
  return PairProducts((Uints)_mm512_abs_epi8((__m512i)w), (Uints)flipped);
}

JAXOPS_INLINE Ints AddPairs(Shorts x) {
  return (Ints)_mm512_madd_epi16((__m512i)x, (__m512i)(Shorts{} + 1));
}

#if defined(__AVX512VNNI__)
#define JAXOPS_HAS_BYTE_DOT 1
// Adds to each lane the four products of its unsigned bytes of `w` and signed bytes of `x`.
JAXOPS_INLINE Ints AddByteProducts(Ints sum, Uints w, Uints x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}
#endif

#if defined(__AVX512BF16__)
#define JAXOPS_HAS_BF16_DOT 1
// Adds to each lane the two products of its bfloat16 halves.
JAXOPS_INLINE Floats AddBFloat16Products(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#endif

}  // namespace jaxops
