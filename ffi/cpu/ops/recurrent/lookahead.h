// Prefetches the next chunk's part of an operand while this chunk is computed.
#pragma once

#include "cpu/kernel.h"

namespace jaxops {

// A few heads' tokens lie pages apart, where no hardware prefetcher follows. Asking for many lines
// at once would stall the products, so it goes a few at a time, in the order of their addresses.
class Lookahead {
 public:
  // Plans to fetch `count` elements of each of `tokens` tokens, in `steps` steps. The first is
  // element `index` of a `row` of x [lines, width, heads, size].
  void Plan(const Tensor& x, int64_t row, int64_t index, int64_t count, int64_t tokens,
            int64_t steps) {
    tokens_ = x ? tokens : 0;
    if (tokens_ <= 0) return;
    token_ = x.Row<char>(row, index);
    stride_ = x.dims[2] * x.dims[3] * SizeOf(x.dtype);
    bytes_ = count * SizeOf(x.dtype);
    lines_per_step_ = CeilDiv(tokens * CeilDiv(bytes_, kLine), steps);
    at_ = 0;
  }

  JAXOPS_INLINE void Step() {
    for (int64_t lines = lines_per_step_; lines > 0 && tokens_ > 0; --lines) {
      __builtin_prefetch(token_ + at_, 0, 2);
      if ((at_ += kLine) < bytes_) continue;
      at_ = 0;
      if (--tokens_) token_ += stride_;
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  const char* token_ = nullptr;
  int64_t tokens_ = 0, stride_ = 0, bytes_ = 0, at_ = 0, lines_per_step_ = 0;
};

}  // namespace jaxops
