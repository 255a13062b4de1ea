// What the recurrent ops do about padding and idle sequences: zeros, and no other work.
#pragma once

#include <cstring>
#include <span>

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

// Completes the sequences that have no tokens, which would leave the threads that got them idle.
// The others are listed in `room`.
inline std::span<Sequence> FinishIdle(const Tensor& y, const Sequences& sequences, Sequence* room) {
  const int64_t width = y.row_size / sequences.tokens_per_row();
  Sequence* end = room;
  for (int64_t i = 0; i < sequences.count(); ++i) {
    const Sequence s = sequences[i];
    if (s.length == 0) ZeroPadding(y, s, width, 0, width);
    if (s.length > 0) *end++ = s;
  }
  return {room, end};
}

}  // namespace jaxops
