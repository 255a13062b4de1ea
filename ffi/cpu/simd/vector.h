// The vector types. They are the compiler's own, so arithmetic, shifts, comparisons and `?:` work
// lane by lane, and a C-style cast between them keeps the bits.
#pragma once

#include <cstdint>
#include <cstring>

#include "common/tensor.h"

#define JAXOPS_INLINE [[gnu::always_inline]] inline

namespace jaxops {

constexpr int kVectorBytes = JAXOPS_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;

template <typename T, int kBytes = kVectorBytes>
using Vector [[gnu::vector_size(kBytes)]] = T;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Uints = Vector<uint32_t>;
using Shorts = Vector<int16_t>;
using Bytes = Vector<uint8_t>;

// The lanes that a load or store touches: all, or the first `count`. The rest load as zero.
struct AllLanes {
  static constexpr int count = kLanes;
};
struct FirstLanes {
  int count;
};

template <typename V>
JAXOPS_INLINE V LoadBits(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof(V));
  return v;
}

template <typename V>
JAXOPS_INLINE void StoreBits(V v, void* to) {
  std::memcpy(to, &v, sizeof(V));
}

// Asks for a line of memory that a stream will reach. It cannot fault. A Zen 5, with AVX-512, is up
// to a fifth faster if that goes to L1 and not only to L2.
JAXOPS_INLINE void FetchLine(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kVectorBytes == 64 ? 3 : 2);
}

JAXOPS_INLINE Ints Splat(int32_t x) { return x + Ints{}; }
JAXOPS_INLINE Floats Splat(float x) {
#if defined(JAXOPS_VSX)
  // POWER widens a float to double as it loads it, and would have to narrow it again.
  return (Floats)Splat(LoadBits<int32_t>(&x));
#else
  // Subtracting +0 changes no float, -0 included, so the compiler leaves just the broadcast.
  return x - Floats{};
#endif
}

JAXOPS_INLINE Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }

// Rounds to nearest, ties to even, and keeps NaN; the result is in the low half of each lane.
JAXOPS_INLINE Uints ToBFloat16Bits(Floats x) {
  const Uints bits = (Uints)x;
  return (x == x ? bits + 0x7FFF + ((bits >> 16) & 1) : bits | 0x400000) >> 16;
}

}  // namespace jaxops
