// The lists that the steps of a selection read and write.
#pragma once

#include <type_traits>

#include "gpu/kernel.h"

namespace jaxops::gpu::top_k {

// Values are handled as their bits, and ranked by an unsigned key: the larger, the better.
template <typename Bits>
using Key = std::conditional_t<sizeof(Bits) == 8, unsigned long long, uint32_t>;

// Flips one set of bits in a value whose top bit is clear, and another if it is set. The default
// leaves keys as they are.
template <typename Bits>
struct Order {
  static constexpr Bits kTop = Bits{1} << (8 * sizeof(Bits) - 1);
  Bits flip_clear = 0, flip_set = 0;
  bool is_bfloat16 = false;  // Its NaNs of one sign tie, whatever their payloads.

  __device__ Key<Bits> Encode(Bits x) const {
    if constexpr (sizeof(Bits) == 2) {
      if (is_bfloat16 && (x & ~kTop) > 0x7F80) x = (x & kTop) | 0x7FC0;
    }
    return Bits(x ^ (x & kTop ? flip_set : flip_clear));
  }
  __device__ Bits Decode(Key<Bits> key) const {
    return key ^ ((key ^ flip_clear) & kTop ? flip_set : flip_clear);
  }
};

// Rows of entries. Wherever keys are equal, the entries are in the order of their indices, so each
// step breaks ties by position alone.
template <typename Bits>
struct List {
  Bits* values;
  int* indices;  // Null in the input, where an entry's index is its position.
  int width;
  Order<Bits> order = {};
  Bits filler = 0;  // The value of a place left over, whose index is -1.

  __device__ List From(int64_t row, int64_t position = 0) const {
    const int64_t offset = row * width + position;
    return {values + offset, indices ? indices + offset : nullptr, width, order, filler};
  }
  __device__ Key<Bits> KeyAt(int position) const { return order.Encode(values[position]); }
  __device__ void Store(int position, Key<Bits> key, int index) const {
    values[position] = index < 0 ? filler : order.Decode(key);
    indices[position] = index;
  }
};

// How many of each row's entries count.
__device__ inline int RowLength(const Tensor& lengths, int64_t row, int width) {
  return lengths ? Clamp(*lengths.Row<int32_t>(row), 0, width) : width;
}

}  // namespace jaxops::gpu::top_k
