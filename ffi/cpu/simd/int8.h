// Loads and stores of int8, as floats like those of the other types, and products in 16 bits.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

// GCC 12 would widen a generic vector of bytes one lane at a time.
JAXOPS_INLINE Floats Load(const int8_t* from, AllLanes = {}) {
#if JAXOPS_VECTOR_BYTES == 64
  return ToFloats((Ints)_mm512_cvtepi8_epi32(LoadBits<__m128i>(from)));
#elif JAXOPS_VECTOR_BYTES == 32
  return ToFloats((Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(LoadBits<int64_t>(from))));
#else
  // Each lane gets four copies of its byte, and the shift leaves one with its sign.
  const Bytes bytes = (Bytes)Ints{LoadBits<int32_t>(from)};
  constexpr auto kDoubled = [](int lane) { return lane / 2; };
  const Shorts pairs = (Shorts)Shuffle<kDoubled>(bytes, bytes);
  return ToFloats((Ints)Shuffle<kDoubled>(pairs, pairs) >> 24);
#endif
}

inline Floats Load(const int8_t* from, FirstLanes lanes) {
  int8_t padded[kLanes] = {};
  std::memcpy(padded, from, lanes.count);
  return Load(padded);
}

// Rounds to nearest, ties to even. The values must fit.
template <typename Lanes>
JAXOPS_INLINE void StoreInt8(Floats x, int8_t* to, Lanes lanes) {
  const auto codes = __builtin_convertvector(Round(x), Vector<int8_t, kLanes>);
  std::memcpy(to, &codes, lanes.count);
}

JAXOPS_INLINE void StoreInt16(Floats x, int16_t* to) {
  StoreBits(__builtin_convertvector(Round(x), Vector<int16_t, 2 * kLanes>), to);
}

// Two to a lane.
JAXOPS_INLINE Shorts LoadAsShorts(const int8_t* from) {
#if JAXOPS_VECTOR_BYTES == 64
  return (Shorts)_mm512_cvtepi8_epi16(LoadBits<__m256i>(from));
#elif JAXOPS_VECTOR_BYTES == 32
  return (Shorts)_mm256_cvtepi8_epi16(LoadBits<__m128i>(from));
#else
  const Bytes bytes = (Bytes)Vector<int64_t>{LoadBits<int64_t>(from)};
  return (Shorts)Shuffle<[](int lane) { return lane / 2; }>(bytes, bytes) >> 8;
#endif
}

// Adds to each lane of `sum` the two products of its 16-bit halves of `a` and `b`.
JAXOPS_INLINE Ints MulAddPairs(Shorts a, Shorts b, Ints sum) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif JAXOPS_VECTOR_BYTES == 64
  return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif JAXOPS_VECTOR_BYTES == 32
  return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
  return sum + (Ints)__builtin_ia32_pmaddwd128(a, b);
#else
  const auto low = [](Shorts x) { return (Ints)((Uints)x << 16) >> 16; };
  return sum + low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

}  // namespace jaxops
