#include "cpu/ops/select/selector.h"

namespace jaxops {
namespace {

// Up to these sizes, comparing every pair is faster than a partition.
constexpr int64_t kMaxSelectedByRank = 2 * kLanes;
constexpr int64_t kMaxSortedByRank = 4 * kLanes;

int32_t Largest(const int32_t* keys, int64_t count) {
  Ints best = Splat(INT32_MIN);
  ForEachVector(count, [&](int64_t i, auto lanes) {
    best = Max(best, Padded(LoadBits<Ints>(keys + i), INT32_MIN, lanes));
  });
  return MaxOf(best);
}

int32_t KthLargestByRank(const int32_t* keys, int count, int k) {
  Ints kth = Splat(INT32_MAX);
  ForEachVector(count, [&](int64_t i, auto lanes) {
    const Ints x = Padded(LoadBits<Ints>(keys + i), INT32_MAX, lanes);
    Ints greater = {};
    for (int j = 0; j < count; ++j) greater = keys[j] > x ? greater + 1 : greater;
    kth = greater < k ? Min(kth, x) : kth;
  });
  return Reduce(kth, [](Ints a, Ints b) { return Min(a, b); })[0];
}

// An entry's place is the number of entries that beat it.
void SortByRank(const int32_t* keys, const int32_t* indices, int count, int32_t* sorted) {
  for (int first = 0; first < count; first += kLanes) {
    const int last = std::min(first + kLanes, count);
    const Ints x = LoadBits<Ints>(keys + first), own = IndicesFrom(first);
    Ints earlier = {}, later = {};
    for (int j = 0; j < first; ++j) earlier = keys[j] >= x ? earlier + 1 : earlier;
    for (int j = first; j < last; ++j) {
      earlier = ((keys[j] == x) & (j < own)) ? earlier + 1 : earlier;
    }
    for (int j = first; j < count; ++j) later = keys[j] > x ? later + 1 : later;
    int32_t places[kLanes];
    StoreBits(earlier + later, places);
    for (int j = first; j < last; ++j) sorted[places[j - first]] = indices[j];
  }
}

}  // namespace

// Far more groups than k are joined first. With 8k of them, random data leaves 1.07k candidates.
int32_t Selector::Bar(int64_t blocks, int64_t k) {
  const int64_t joined = CeilDiv(8 * k, kLanes);
  if (blocks < 2 * joined) return KthLargest(maxima_, blocks * kLanes, k);
  for (int64_t i = 0; i < joined; ++i) {
    const auto block = [&](int64_t j) {
      return LoadBits<Ints>(maxima_ + (j * joined + i) * kLanes);
    };
    StoreBits(MaxOver(CeilDiv(blocks - i, joined), Splat(INT32_MIN), block), keys_ + i * kLanes);
  }
  const int32_t bar = KthLargest(keys_, joined * kLanes, k);
  // It is too low if the best entries share few joined groups, as those of a periodic row can.
  Ints passing = {};
  for (int64_t b = 0; b < blocks; ++b) passing -= LoadBits<Ints>(maxima_ + b * kLanes) > bar;
  return Sum(passing) < 2 * k ? bar : KthLargest(maxima_, blocks * kLanes, k);
}

int32_t Selector::KthLargest(const int32_t* keys, int64_t count, int64_t k) {
  int32_t *const above = work_, *const below = spare_;
  Pivots pivots;
  while (k > 1 && count > kMaxSelectedByRank) {
    const Ints pivot = Splat(pivots.MedianOfThree(keys, count));
    int64_t greater = 0, less = 0;
    // Either side may be `keys` itself: writing never overtakes reading.
    ForEachVector(count, [&](int64_t i, auto lanes) {
      const Ints x = LoadBits<Ints>(keys + i);
      greater += Append(x, GreaterBits(x, pivot) & BitsOf(lanes), above + greater);
      less += Append(x, GreaterBits(pivot, x) & BitsOf(lanes), below + less);
    });
    if (k <= greater) {
      keys = above;
      count = greater;
    } else if (k <= count - less) {
      return pivot[0];
    } else {
      keys = below;
      k -= count - less;
      count = less;
    }
  }
  return k == 1 ? Largest(keys, count) : KthLargestByRank(keys, count, k);
}

void Selector::Keep(int64_t k) {
  if (count_ == k) return;
  int32_t *const keys = keys_, *const indices = indices_;
  const Ints kth = Splat(KthLargest(keys, count_, k));
  Ints greater = {};
  ForEachVector(count_, [&](int64_t i, auto lanes) {
    greater -= Padded(LoadBits<Ints>(keys + i), INT32_MIN, lanes) > kth;
  });
  int64_t ties = k - Sum(greater), kept = 0;
  ForEachVector(count_, [&](int64_t i, auto lanes) {
    const Ints x = LoadBits<Ints>(keys + i), index = LoadBits<Ints>(indices + i);
    uint32_t bits = GreaterBits(x, kth) & BitsOf(lanes);
    uint32_t tied = ~(bits | GreaterBits(kth, x)) & BitsOf(lanes);
    for (; tied && ties; tied &= tied - 1, --ties) bits |= tied & -tied;
    Append(x, bits, keys + kept);
    kept += Append(index, bits, indices + kept);
  });
  count_ = k;
}

const int32_t* Selector::Sorted(int64_t k) {
  Pivots pivots;
  Sort(0, count_, k, pivots);
  return maxima_;
}

// A stable quicksort that leaves out whatever lies past place `k`. It writes to `maxima_`.
void Selector::Sort(int64_t first, int64_t count, int64_t k, Pivots& pivots) {
  while (count > kMaxSortedByRank && first < k) {
    const int32_t pivot = pivots.MedianOfThree(keys_ + first, count);
    int64_t better = Partition(first, count, pivot);
    if (better > 0) {
      Sort(first, better, k, pivots);
    } else {
      // The pivot is the best key, so its ties come first, and are in order already.
      better = pivot == INT32_MIN ? count : Partition(first, count, pivot - 1);
      std::copy_n(indices_ + first, better, maxima_ + first);
    }
    first += better;
    count -= better;
  }
  if (first < k) SortByRank(keys_ + first, indices_ + first, count, maxima_ + first);
}

// Moves the keys above `bar` to the front of their range, stably, and says how many they are.
int64_t Selector::Partition(int64_t first, int64_t count, int32_t bar) {
  int32_t *const keys = keys_ + first, *const indices = indices_ + first;
  int32_t *const other_keys = work_, *const other_indices = spare_;
  // Whole vectors are stored, which run into the next range.
  const Ints next_keys = LoadBits<Ints>(keys + count),
             next_indices = LoadBits<Ints>(indices + count);
  int64_t better = 0, others = 0;
  ForEachVector(count, [&](int64_t i, auto lanes) {
    const Ints x = LoadBits<Ints>(keys + i), index = LoadBits<Ints>(indices + i);
    const uint32_t bits = GreaterBits(x, Splat(bar)) & BitsOf(lanes), rest = bits ^ BitsOf(lanes);
    Append(x, bits, keys + better);
    better += Append(index, bits, indices + better);
    Append(x, rest, other_keys + others);
    others += Append(index, rest, other_indices + others);
  });
  for (int64_t i = 0; i < others; i += kLanes) {
    StoreBits(LoadBits<Ints>(other_keys + i), keys + better + i);
    StoreBits(LoadBits<Ints>(other_indices + i), indices + better + i);
  }
  StoreBits(next_keys, keys + count);
  StoreBits(next_indices, indices + count);
  return better;
}

}  // namespace jaxops
