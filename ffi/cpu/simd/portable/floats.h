// Four lanes in plain C++, for any CPU. On x86 the compiler maps them to SSE2.
#pragma once

#include "cpu/simd/software_half.h"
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

JAXOPS_INLINE Floats Load(const Half* from, AllLanes = {}) {
  return FromHalfBits(LoadWidened(from));
}
JAXOPS_INLINE void Store(Floats x, Half* to, AllLanes = {}) { StoreNarrowed(ToHalfBits(x), to); }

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
