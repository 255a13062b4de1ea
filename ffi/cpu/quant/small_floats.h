// The small floats of NVFP4 and MXFP4: E2M1 elements and E4M3 scales.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

constexpr float kMaxE2M1 = 6, kMaxE4M3 = 448;

// The code of the nearest magnitude; ties go to the even code, or else towards zero. NaN gives 7.
template <bool kTiesToEven>
JAXOPS_INLINE Ints E2M1Magnitude(Floats y) {
  const Floats size = Min(Abs(y), Splat(kMaxE2M1));
  if constexpr (kTiesToEven) {
    // The values lie 0.5, 1 and then 2 apart, so a code is the lowest of three lines, rounded.
    constexpr float kRounder = 0x1p23f;  // Adding it leaves the nearest integer in the low bits.
    const Floats fine = MulAdd(size, Splat(2.0f), Splat(kRounder));
    const Floats coarse = MulAdd(size, Splat(0.5f), Splat(kRounder + 4));
    return Min(Min((Ints)fine, (Ints)(size + (kRounder + 2))), (Ints)coarse) & 7;
  }
  // From 1 up a code is the exponent and one mantissa bit. Below, the values are 0, 0.5 and 1.
  const Ints bits = (Ints)size;
  const Ints large = ((bits + 0x1FFFFF) >> 22) - 252;
  const Ints small = size > 0.25f ? Splat(1) : Ints{};
  return size <= 0.75f ? small : Max(large, Splat(2));
}

JAXOPS_INLINE Floats FromE2M1(Ints codes) {
  const Ints magnitude = codes & 7;
  const Ints bits = magnitude < 2 ? -magnitude & 126 << 23 : (magnitude + 252) << 22;
  return (Floats)((Uints)bits | (Uints)codes >> 3 << 31);
}

// The nearest code, ties to even, of 0 <= x <= 448.
JAXOPS_INLINE Ints ToE4M3(Floats x) {
  const Ints bits = (Ints)x;
  const Ints normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  return x < 0x1p-6f ? Round(x * 0x1p9f) : normal;
}

// The magnitude of a code, with no special meaning for 0x7F.
JAXOPS_INLINE Floats FromE4M3(Ints codes) {
  codes &= 0x7F;
  return codes < 8 ? ToFloats(codes) * 0x1p-9f : (Floats)((codes << 20) + (120 << 23));
}

}  // namespace jaxops
