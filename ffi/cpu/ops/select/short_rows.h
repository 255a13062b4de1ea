// The best few of many short rows, as when a router picks experts. Each lane is a row, and each of
// its keys is inserted into a sorted list that stays in registers.
#pragma once

#include "cpu/ops/select/lanes.h"

namespace jaxops {

constexpr int kMaxShortRow = 256, kMaxShortK = 8;

// `columns[i]` has key i of each row. Gives `places[j]` the index of each row's j-th best.
template <int kBest>
[[gnu::noinline]] void BestOfColumns(const Ints* columns, int n, Ints* places) {
  Ints keys[kBest], indices[kBest] = {};
  JAXOPS_UNROLL
  for (Ints& key : keys) key = Splat(INT32_MIN);
  // Backwards, so that an entry wins its ties: with later entries, and with the list's filling.
  for (int i = n - 1; i >= 0; --i) {
    const Ints key = columns[i], index = Splat(i);
    JAXOPS_UNROLL
    for (int j = kBest - 1; j > 0; --j) {
      indices[j] = keys[j] > key ? indices[j] : keys[j - 1] > key ? index : indices[j - 1];
      keys[j] = Max(keys[j], Min(keys[j - 1], key));
    }
    indices[0] = keys[0] > key ? indices[0] : index;
    keys[0] = Max(keys[0], key);
  }
  JAXOPS_UNROLL
  for (int j = 0; j < kBest; ++j) places[j] = indices[j];
}

}  // namespace jaxops
