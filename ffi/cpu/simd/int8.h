// Loads and stores of int8, and products in 16 bits. Each instruction set has its own, since
// GCC 12 would convert a generic vector of bytes one lane at a time.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

JAXOPS_INLINE Ints LoadInt8(const int8_t* from) {
#if JAXOPS_VECTOR_BYTES == 64
  return (Ints)_mm512_cvtepi8_epi32(LoadBits<__m128i>(from));
#elif JAXOPS_VECTOR_BYTES == 32
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(LoadBits<int64_t>(from)));
#elif defined(JAXOPS_NEON)
  const int8x8_t bytes = vcreate_s8(LoadBits<uint32_t>(from));
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
#elif defined(JAXOPS_VSX)
  return vec_unpackh(vec_unpackh((Vector<int8_t>)Splat(LoadBits<int32_t>(from))));
#else
  // Each lane gets four copies of its byte, and the shift leaves one with its sign.
  const Bytes bytes = (Bytes)Ints{LoadBits<int32_t>(from)};
  constexpr auto kDoubled = [](int lane) { return lane / 2; };
  const Shorts pairs = (Shorts)Shuffle<kDoubled>(bytes, bytes);
  return (Ints)Shuffle<kDoubled>(pairs, pairs) >> 24;
#endif
}

// Stores the lowest byte of each lane.
template <typename Lanes = AllLanes>
JAXOPS_INLINE void StoreLowBytes(Ints x, void* to, Lanes lanes = {}) {
#if JAXOPS_VECTOR_BYTES == 32 || defined(JAXOPS_NEON) || defined(JAXOPS_VSX)
  const Bytes bytes = Shuffle<[](int byte) { return byte % kLanes * 4; }>((Bytes)x, (Bytes)x);
#else
  const auto bytes = __builtin_convertvector(x, Vector<int8_t, kLanes>);
#endif
  std::memcpy(to, &bytes, lanes.count);
}

// As floats, like the loads of the other types.
JAXOPS_INLINE Floats Load(const int8_t* from, AllLanes = {}) { return ToFloats(LoadInt8(from)); }

inline Floats Load(const int8_t* from, FirstLanes lanes) {
  int8_t padded[kLanes] = {};
  std::memcpy(padded, from, lanes.count);
  return Load(padded);
}

// Rounds to nearest, ties to even. The values must fit.
template <typename Lanes>
JAXOPS_INLINE void StoreInt8(Floats x, int8_t* to, Lanes lanes) {
  StoreLowBytes(Round(x), to, lanes);
}

JAXOPS_INLINE void StoreInt16(Floats x, int16_t* to) {
#if defined(JAXOPS_VSX)
  StoreNarrowed((Uints)Round(x), to);
#else
  StoreBits(__builtin_convertvector(Round(x), Vector<int16_t, 2 * kLanes>), to);
#endif
}

// Two to a lane.
JAXOPS_INLINE Shorts LoadAsShorts(const int8_t* from) {
#if JAXOPS_VECTOR_BYTES == 64
  return (Shorts)_mm512_cvtepi8_epi16(LoadBits<__m256i>(from));
#elif JAXOPS_VECTOR_BYTES == 32
  return (Shorts)_mm256_cvtepi8_epi16(LoadBits<__m128i>(from));
#elif defined(JAXOPS_NEON)
  return (Shorts)vmovl_s8(vld1_s8(from));
#elif defined(JAXOPS_VSX)
  return vec_unpackh((Vector<int8_t>)LoadShorts(from));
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
#elif defined(JAXOPS_NEON)
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return sum + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#elif defined(JAXOPS_VSX)
  return vec_msum(a, b, sum);
#elif defined(__SSE2__)
  return sum + (Ints)__builtin_ia32_pmaddwd128(a, b);
#else
  const auto low = [](Shorts x) { return (Ints)((Uints)x << 16) >> 16; };
  return sum + low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

}  // namespace jaxops
