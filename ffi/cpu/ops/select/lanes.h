// Lane helpers for the kernels that pick entries out of a row.
#pragma once

#include <algorithm>

#include "cpu/kernel.h"

namespace jaxops {

// Lists have this much room past their end, so they are read and written in whole vectors.
constexpr int64_t kSlack = kVectorBytes;

template <typename Lanes>
JAXOPS_INLINE uint32_t BitsOf(Lanes lanes) {
  return (1u << lanes.count) - 1;
}

// `x`, with `padding` in the lanes past the end.
template <typename V, typename T>
JAXOPS_INLINE V Padded(V x, T, AllLanes) {
  return x;
}
template <typename V, typename T>
JAXOPS_INLINE V Padded(V x, T padding, FirstLanes lanes) {
  return Iota() < lanes.count ? x : Splat(padding);
}

JAXOPS_INLINE Ints IndicesFrom(int64_t first) {
  return (Ints)((Uints)Iota() + static_cast<uint32_t>(first));
}

// Writes the lanes of `bits`, and arbitrary ones after them, and says how many those are.
template <typename V>
JAXOPS_INLINE int Append(V x, uint32_t bits, void* to) {
  StoreBits(Compress((Ints)x, bits), to);
  // Baseline x86 has no popcnt instruction, so four bits use a table.
  return kLanes == 4 ? (0x4332322132212110 >> (4 * bits)) & 7 : __builtin_popcount(bits);
}

// The lane-wise maximum of `least` and of `load(i)` for i in [0, count). It skips NaN.
template <typename V, typename LoadVector>
JAXOPS_INLINE V MaxOver(int64_t count, V least, const LoadVector& load) {
  V a = least, b = least, c = least, d = least;
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    a = Max(load(i), a);
    b = Max(load(i + 1), b);
    c = Max(load(i + 2), c);
    d = Max(load(i + 3), d);
  }
  for (; i < count; ++i) a = Max(load(i), a);
  return Max(Max(a, b), Max(c, d));
}

// Pivots from scattered places, so that no order of the data is slow. The places repeat from call
// to call, and so does the rounding of what is summed around them.
class Pivots {
 public:
  template <typename T>
  T MedianOfThree(const T* values, int64_t count) {
    const T a = values[Place(count)], b = values[Place(count)], c = values[Place(count)];
    return std::max(std::min(a, b), std::min(std::max(a, b), c));
  }

  int64_t Place(int64_t count) {
    state_ = state_ * 1664525 + 1013904223;
    return state_ * static_cast<uint64_t>(count) >> 32;
  }

 private:
  uint32_t state_ = 0;
};

}  // namespace jaxops
