// Prefetches the next chunk's part of the operands while this chunk is computed.
#pragma once

#include "cpu/kernel.h"

namespace jaxops {

// A few heads' tokens lie pages apart, where no hardware prefetcher follows. Asking for many lines
// at once would stall the products, so it goes a few at a time, through one buffer after another.
class Lookahead {
 public:
  void Clear() { count_ = current_ = at_ = lines_ = 0; }

  // Adds `entries` entries from `entry` on, of `tokens` tokens of x [lines, width, entries, size].
  void Add(const Tensor& x, int64_t row, int64_t token, int64_t tokens, int64_t entry,
           int64_t entries) {
    if (!x) return;
    const int64_t bytes = x.dims[3] * SizeOf(x.dtype);
    Add(x.Row(row, (token * x.dims[2] + entry) * x.dims[3]), entries * bytes, tokens,
        x.dims[2] * bytes);
  }
  void Add(const void* first, int64_t bytes, int64_t count = 1, int64_t stride = 0) {
    runs_[count_++] = {reinterpret_cast<uintptr_t>(first), bytes, count, stride};
    lines_ += count * CeilDiv(bytes, kLine);
  }
  void Spread(int64_t steps) { lines_ = CeilDiv(lines_, std::max<int64_t>(steps, 1)); }

  JAXOPS_INLINE void Step() {
    int64_t at = at_;
    Runs* runs = runs_ + current_;
    for (int64_t lines = current_ < count_ ? lines_ : 0; lines > 0; --lines) {
      FetchLine(runs->address + at);
      if ((at += kLine) < runs->bytes) continue;
      at = 0;
      runs->address += runs->stride;
      if (--runs->count > 0) continue;
      if (++runs, ++current_ == count_) break;
    }
    at_ = at;
  }

 private:
  static constexpr int64_t kLine = 64;
  struct Runs {
    uintptr_t address;
    int64_t bytes, count, stride;
  } runs_[12];
  int64_t count_ = 0, current_ = 0, at_ = 0, lines_ = 0;
};

}  // namespace jaxops
