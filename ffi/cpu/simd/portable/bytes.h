// Bytes, for quantised weights.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

// Quad q gets the 16 bytes at `from[q] + offset`.
JAXOPS_INLINE Uints LoadQuads(const uint8_t* const (&from)[kQuads], int64_t offset) {
  return LoadBits<Uints>(from[0] + offset);
}

// Every quad gets the same 16 bytes.
JAXOPS_INLINE Uints BroadcastQuad(const void* from) { return LoadBits<Uints>(from); }

// All the lanes of quad q get the float16 in bits [16q, 16q + 16).
JAXOPS_INLINE Floats HalvesOverQuads(uint64_t halves) {
  const Half half = {static_cast<uint16_t>(halves)}, all[] = {half, half, half, half};
  return Load(all);
}

// Each byte of `indices` picks one of the same quad of `table`; those from 128 up give zero.
JAXOPS_INLINE Uints ShuffleBytes(Uints table, Uints indices) {
  uint8_t from[16], picked[16];
  StoreBits(table, from);
  StoreBits(indices, picked);
  JAXOPS_UNROLL
  for (uint8_t& byte : picked) byte = byte & 128 ? 0 : from[byte & 15];
  return LoadBits<Uints>(picked);
}

JAXOPS_INLINE Shorts EvenBytes(Uints x) { return (Shorts)((Vector<uint16_t>)x << 8) >> 8; }
JAXOPS_INLINE Shorts OddBytes(Uints x) { return (Shorts)x >> 8; }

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
