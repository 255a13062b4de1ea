// Four lanes in plain C++, which the compiler maps to SSE2, NEON or VSX.
#pragma once

#include "cpu/simd/vector.h"

namespace jaxops {

constexpr int kRegisters = 16;

JAXOPS_INLINE Uints LoadWidened(const void* from) {
  return __builtin_convertvector(LoadBits<Vector<uint16_t, 8>>(from), Uints);
}
JAXOPS_INLINE void StoreNarrowed(Uints x, void* to) {
  StoreBits(__builtin_convertvector(x, Vector<uint16_t, 8>), to);
}

JAXOPS_INLINE Floats Load(const BFloat16* from, AllLanes = {}) {
  return (Floats)(LoadWidened(from) << 16);
}
JAXOPS_INLINE void Store(Floats x, BFloat16* to, AllLanes = {}) {
  StoreNarrowed(ToBFloat16Bits(x), to);
}

// No step makes a float32 denormal, which XLA's threads would flush.
JAXOPS_INLINE Floats Load(const Half* from, AllLanes = {}) {
  const Ints bits = (Ints)LoadWidened(from), magnitude = bits & 0x7FFF;
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7C00 ? Splat(224 << 23) : 112 << 23);
  const Ints subnormal = (Ints)(ToFloats(magnitude) * 0x1p-24f);
  return (Floats)((Uints)(magnitude < 0x400 ? subnormal : normal) | (Uints)(bits & 0x8000) << 16);
}

JAXOPS_INLINE void Store(Floats x, Half* to, AllLanes = {}) {
  const Uints magnitude = (Uints)x & 0x7FFFFFFF;
  const Uints normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const Uints subnormal = (Uints)((Floats)magnitude + 0.5f) - (126 << 23);
  Uints half = magnitude < (113 << 23) ? subnormal : normal;
  half = magnitude >= (143 << 23) ? 0x7C00 : half;
  half = magnitude > (255 << 23) ? 0x7E00 : half;
  StoreNarrowed(half | (((Uints)x >> 16) & 0x8000), to);
}

JAXOPS_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return a * b + c; }

// Rounds to nearest, ties to even, for magnitudes below 2^22.
JAXOPS_INLINE Ints Round(Floats x) { return (Ints)(x + 0x1.8p23f) - 0x4B400000; }

// Bit i is set where lane i of a comparison is true.
JAXOPS_INLINE uint32_t LaneBits(Ints mask) {
#if defined(__SSE2__)
  return __builtin_ia32_movmskps((Floats)mask);
#else
  mask &= Ints{1, 2, 4, 8};
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}
JAXOPS_INLINE uint32_t GreaterBits(Ints a, Ints b) { return LaneBits(a > b); }
JAXOPS_INLINE uint32_t GreaterBits(Floats a, Floats b) { return LaneBits(a > b); }

// Moves the lanes whose bits are set to the front, in order. The other lanes are arbitrary.
JAXOPS_INLINE Ints Compress(Ints x, uint32_t bits) {
  int32_t kept[kLanes] = {};
  int count = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    kept[count] = x[lane];
    count += (bits >> lane) & 1;
  }
  return LoadBits<Ints>(kept);
}

}  // namespace jaxops
