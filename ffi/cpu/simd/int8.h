// Loads and stores of int8, as floats like those of the other types.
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

}  // namespace jaxops
