#include "cpu/ops/select/selector.h"

#include <bit>

namespace jaxops {
namespace {

// Up to these sizes, comparing every pair is faster than partitions and than digits.
constexpr int64_t kMaxSelectedByRank = 2 * kLanes;
constexpr int64_t kMaxSortedByRank = 8 * kLanes;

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

}  // namespace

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
  if (count_ > std::min(k + 2 * kLanes, kMaxSortedByRank)) Keep(k);
  return count_ <= kMaxSortedByRank ? SortByRank() : SortByRadix();
}

// An entry's place is the number of entries that beat it.
const int32_t* Selector::SortByRank() {
  const int32_t *const keys = keys_, *const indices = indices_;
  int32_t* const sorted = work_;
  const int count = count_;
  for (int first = 0; first < count; first += kLanes) {
    const int last = std::min(first + kLanes, count);
    const Ints x = LoadBits<Ints>(keys + first), own = IndicesFrom(first);
    Ints earlier = {}, later = {};
    for (int j = 0; j < first; ++j) earlier = keys[j] >= x ? earlier + 1 : earlier;
    for (int j = first; j < last; ++j) {
      earlier = (keys[j] == x) & (j < own) ? earlier + 1 : earlier;
    }
    for (int j = first; j < count; ++j) later = keys[j] > x ? later + 1 : later;
    int32_t places[kLanes];
    StoreBits(earlier + later, places);
    for (int j = first; j < last; ++j) sorted[places[j - first]] = indices[j];
  }
  return sorted;
}

// Least significant digit first, which is stable, over just the bits in which the keys differ.
const int32_t* Selector::SortByRadix() {
  constexpr int kMinDigitBits = 6, kMaxDigitBits = 11;
  int32_t *keys = keys_, *indices = indices_, *next_keys = work_, *next_indices = spare_;
  const int64_t count = count_;
  const uint32_t best = Largest(keys, count);
  const auto distance = [best](int32_t key) { return best - static_cast<uint32_t>(key); };
  uint32_t differing = 0;
  for (int64_t i = 0; i < count; ++i) differing |= distance(keys[i]);
  if (!differing) return indices;

  const int low = std::countr_zero(differing), high = std::bit_width(differing);
  const int widest = Clamp(std::bit_width<uint64_t>(count), kMinDigitBits, kMaxDigitBits);
  const int digit_bits = CeilDiv(high - low, CeilDiv(high - low, widest));
  const uint32_t mask = (1u << digit_bits) - 1;
  uint32_t starts[1 << kMaxDigitBits];
  for (int shift = low; shift < high; shift += digit_bits) {
    std::fill_n(starts, mask + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++starts[distance(keys[i]) >> shift & mask];
    for (uint32_t digit = 0, start = 0; digit <= mask; ++digit) {
      start += std::exchange(starts[digit], start);
    }
    for (int64_t i = 0; i < count; ++i) {
      const int32_t key = keys[i];
      const uint32_t place = starts[distance(key) >> shift & mask]++;
      next_keys[place] = key;
      next_indices[place] = indices[i];
    }
    std::swap(keys, next_keys);
    std::swap(indices, next_indices);
  }
  return indices;
}

}  // namespace jaxops
