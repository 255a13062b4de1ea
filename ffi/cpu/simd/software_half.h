// float16 by integer arithmetic, for CPUs that cannot convert it. The bits are in the low half of
// each lane, under zeros. No step makes a float32 denormal, which XLA's threads would flush.
#pragma once

#include "cpu/simd/vector.h"

namespace jaxops {

JAXOPS_INLINE Floats FromHalfBits(Uints bits) {
  const Ints magnitude = (Ints)bits & 0x7FFF;
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7C00 ? Splat(224 << 23) : 112 << 23);
  const Ints subnormal = (Ints)(ToFloats(magnitude) * 0x1p-24f);
  return (Floats)((Uints)(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

JAXOPS_INLINE Uints ToHalfBits(Floats x) {
  const Uints magnitude = (Uints)x & 0x7FFFFFFF;
  const Uints normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const Uints subnormal = (Uints)((Floats)magnitude + 0.5f) - (126 << 23);
  Uints half = magnitude < (113 << 23) ? subnormal : normal;
  half = magnitude >= (143 << 23) ? 0x7C00 : half;
  half = magnitude > (255 << 23) ? 0x7E00 : half;
  return half | (((Uints)x >> 16) & 0x8000);
}

}  // namespace jaxops
