// Deals a loop's items to threads. Each has a share, whose counter is in a cache line of its own,
// and turns to another's only when that is empty. So no line is written by all of them.
#pragma once

#include <atomic>
#include <memory>

#include "common/tensor.h"
#include "cpu/threads.h"

namespace jaxops {

class Shares {
 public:
  struct Range {
    int64_t begin = 0, end = 0;
    explicit operator bool() const { return begin < end; }
  };

  // A streaming loop's shares are runs, so that what a thread prefetches past a range is its own
  // next range. Tasks are dealt in turn, and so start roughly in order.
  Shares(const Loop& loop, int threads) : loop_(loop), count_(std::min(threads, kMaxShares)) {
    const int64_t grains = CeilDiv(loop.count, loop.grain);
    const auto start = [&](int i) {
      return std::min(grains * i / count_ * loop.grain, loop.count);
    };
    for (int i = 0; i < count_; ++i) {
      std::construct_at(shares_ + i, loop.long_first ? start(i) : i,
                        loop.long_first ? start(i + 1) : loop.count);
    }
  }

  int count() const { return count_; }

  // The next range of `share`, or else of another, to which it moves `share`. Looking at all would
  // take longer than most loops do, so only the loop's caller is `thorough`.
  Range Take(int& share, bool thorough) {
    for (int step = 0; step < count_; step = thorough || step == 0 ? step + 1 : 2 * step) {
      const int other = (share + step) % count_;
      if (const Range range = TakeFrom(shares_[other])) return share = other, range;
    }
    return {};
  }

 private:
  static constexpr int kMaxShares = 128;

  struct alignas(64) Share {
    Share(int64_t begin, int64_t end) : next(begin), end(end) {}
    std::atomic<int64_t> next;
    const int64_t end;
  };

  Range TakeFrom(Share& share) const {
    int64_t begin = share.next.load(std::memory_order_relaxed), end;
    do {
      if (begin >= share.end) return {};
      const int64_t half = RoundUp(CeilDiv(share.end - begin, 2), loop_.grain);
      end = loop_.long_first ? std::min(begin + half, share.end) : begin + 1;
    } while (!share.next.compare_exchange_weak(begin, loop_.long_first ? end : begin + count_,
                                               std::memory_order_relaxed));
    return {begin, end};
  }

  const Loop& loop_;
  const int count_;
  union {  // So that only those in use are written.
    Share shares_[kMaxShares];
  };
};

// How many threads a loop can use, of those that it is allowed.
inline int ThreadsFor(const Loop& loop, int allowed) {
  return std::min<int64_t>(allowed, CeilDiv(loop.count, loop.grain));
}

}  // namespace jaxops
