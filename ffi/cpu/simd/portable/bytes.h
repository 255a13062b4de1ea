// Bytes, for quantised weights.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

// Each byte of `indices` picks one of the same quad of `table`; those from 128 up give zero.
// Inlined into every format, its 16 steps would take most of the time that this module compiles.
[[gnu::noinline, gnu::const]] inline Uints ShuffleBytes(Uints table, Uints indices) {
  uint8_t from[16], picked[16];
  StoreBits(table, from);
  StoreBits(indices, picked);
  JAXOPS_UNROLL
  for (uint8_t& byte : picked) byte = byte & 128 ? 0 : from[byte & 15];
  return LoadBits<Uints>(picked);
}

// The sums of two neighbouring products of signed bytes; `x` is never -128.
JAXOPS_INLINE Shorts SignedPairProducts(Uints w, Uints x) {
  return EvenBytes(w) * EvenBytes(x) + OddBytes(w) * OddBytes(x);
}
// The same, for `w` in [0, 128).
JAXOPS_INLINE Shorts PairProducts(Uints w, Uints x) {
  return ((Shorts)w & 0xFF) * EvenBytes(x) + OddBytes(w) * OddBytes(x);
}

JAXOPS_INLINE Ints AddPairs(Shorts x) { return ((Ints)((Uints)x << 16) >> 16) + ((Ints)x >> 16); }

}  // namespace jaxops
