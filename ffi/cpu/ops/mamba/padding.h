// The zeros that the Mamba ops give for tokens of no sequence.
#pragma once

#include <cstring>

#include "common/ops/sequences.h"

namespace jaxops {

// Zeroes `count` of each token's `width` elements, from `first` on, wherever `s` has padding.
inline void ZeroPadding(const Tensor& y, const Sequence& s, int64_t width, int64_t first,
                        int64_t count) {
  const auto zero = [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      std::memset(y.Row(s.row, token * width + first), 0, count * SizeOf(y.dtype));
    }
  };
  zero(s.span_begin, s.begin);
  zero(s.end(), s.span_end);
}

// Completes a call that has no sequence or no output, and says whether this was one.
inline bool FinishIfEmpty(const Tensor& y, const Sequences& sequences) {
  if (sequences.rows == 0 || y.row_size == 0) return true;
  if (sequences.per_row > 0) return false;
  std::memset(y.data, 0, sequences.rows * y.row_size * SizeOf(y.dtype));
  return true;
}

}  // namespace jaxops
