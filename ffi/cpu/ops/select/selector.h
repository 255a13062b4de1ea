// Selects the k largest of a row's int32 keys; ties go to the lower index.
//
// One pass takes the maxima of small groups of the row. Those give a bar that at least k
// entries reach and fewer than 2k groups pass, whatever the order of the data, so a second pass
// skips most of the row and leaves few candidates.
#pragma once

#include "cpu/ops/select/lanes.h"

namespace jaxops {

// A `Row` turns its entries into keys:
//   kStep             the entries in a step, a multiple of kLanes
//   Keys(i, lanes)    the keys of the entries from i on
//   Maxima(i, steps)  the largest key in each of kLanes groups that those steps are dealt into
class Selector {
 public:
  // For rows of up to `n` entries. Only the memory that candidates reach is ever touched.
  explicit Selector(int64_t n)
      : maxima_(n + kSlack),
        keys_(n + kSlack),
        indices_(n + kSlack),
        work_(n + kSlack),
        spare_(n + kSlack) {}

  // Finds candidates that include the best `k` of `n` entries, for 1 <= k <= n. `helpers` share
  // the first pass.
  template <typename Row>
  void Scan(const Row& row, int64_t n, int64_t k, const Threads* helpers = nullptr);

  // Drops all but the best `k` candidates, which stay in the order of their indices.
  void Keep(int64_t k);
  // Returns the indices of the best `k` candidates, best first, and uses the candidates up.
  const int32_t* Sorted(int64_t k);

  const int32_t* keys() const { return keys_; }
  const int32_t* indices() const { return indices_; }

 private:
  static constexpr int64_t kMaxBlock = 32 * kLanes;  // Each of its vectors gets one bit of a word.

  int32_t Bar(int64_t blocks, int64_t k);
  int32_t KthLargest(const int32_t* keys, int64_t count, int64_t k);
  void Sort(int64_t first, int64_t count, int64_t k, Pivots& pivots);
  int64_t Partition(int64_t first, int64_t count, int32_t bar);

  const Scratch<int32_t> maxima_, keys_, indices_, work_, spare_;
  int64_t count_ = 0;
};

template <typename Row>
void Selector::Scan(const Row& shared_row, int64_t n, int64_t k, const Threads* helpers) {
  const Row row = shared_row;  // A copy stays in registers, whatever the stores below alias.
  constexpr int64_t kStep = Row::kStep;
  // A block is kLanes groups. With 2k groups, random data leaves about 1.4k candidates.
  const uint32_t steps = n / kStep, least_blocks = CeilDiv(2 * k, kLanes);
  const uint32_t block_steps = std::min<uint32_t>(steps / least_blocks, kMaxBlock / kStep);
  const int64_t block = block_steps * kStep, blocks = block < 2 * kLanes ? 0 : steps / block_steps;

  int32_t* const maxima = maxima_;
  const auto take_maxima = [=](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      StoreBits(row.Maxima(b * block, block_steps), maxima + b * kLanes);
    }
  };
  if (helpers) {
    helpers->ForRanges(blocks, block / 8, take_maxima);
  } else {
    take_maxima(0, blocks);
  }
  const Ints bar = Splat(blocks ? Bar(blocks, k) : INT32_MIN);

  int32_t *const keys = keys_, *const indices = indices_;
  int64_t count = 0;
  const auto append = [&](int64_t i, auto lanes, const auto& passes) {
    const Ints x = row.Keys(i, lanes);
    const uint32_t bits = passes(x) & BitsOf(lanes);
    Append(x, bits, keys + count);
    count += Append(IndicesFrom(i), bits, indices + count);
  };
  // In long blocks few vectors hold a candidate. Noting which, without a branch, then costs less
  // than appending all.
  const int vectors = block / kLanes;
  const auto collect = [&](int64_t first, int64_t end, const auto& passes) {
    if (vectors > kLanes / 2 && end - first == block) {
      uint32_t hits = 0;
      for (int v = vectors - 1; v >= 0; --v) {
        hits += hits + (passes(row.Keys(first + v * kLanes, AllLanes{})) != 0);
      }
      for (; hits; hits &= hits - 1) {
        append(first + __builtin_ctz(hits) * kLanes, AllLanes{}, passes);
      }
      return;
    }
    ForEachVector(end - first, [&](int64_t i, auto lanes) { append(first + i, lanes, passes); });
  };
  int64_t b = 0;
  const auto visit_blocks = [&](int64_t until_count, const auto& passes) {
    for (; b < blocks && count < until_count; ++b) {
      if (passes(LoadBits<Ints>(maxima + b * kLanes))) collect(b * block, (b + 1) * block, passes);
    }
  };
  // Once k entries have reached the bar, a later one must pass it.
  const auto reaches = [bar](Ints x) { return GreaterBits(bar, x) ^ BitsOf(AllLanes{}); };
  visit_blocks(k, reaches);
  visit_blocks(n, [bar](Ints x) { return GreaterBits(x, bar); });
  collect(blocks * block, n, reaches);
  count_ = count;
}

}  // namespace jaxops
