// A block finds the k best entries of one segment of a row. A long row is cut into many, and their
// winners are the row of the next step.
#pragma once

#include "gpu/ops/top_k/lists.h"

namespace jaxops::gpu::top_k {

constexpr int kItems = 16;  // Keys in each thread's registers.
constexpr int kMaxTile = kItems * kMaxThreads;
constexpr int kMaxRanked = 256;  // Up to this k, a block also puts its winners in order.
constexpr int kMaxCandidates = 2 * kMaxRanked;

template <typename Bits>
struct Step {
  List<Bits> in, out;  // A row of `out` has k places for each segment.
  Tensor lengths;
  int* next_lengths;  // Optional. It gets the number of winners, which come first in `out`.
  int k, segment, segments;

  JAXOPS_HOST_DEVICE int Winners(int length) const {
    return length / segment * k + Min(length % segment, k);
  }
};

// The keys of a segment. One tile of them stays in registers; more are read again for each pass.
// Places past the end hold the worst key, and as they come last, they never win.
template <typename Bits>
class Segment {
 public:
  __device__ Segment(const List<Bits>& list, int length) : list_(list), length_(length) {
    if (resident()) Load(0);
  }

  __device__ int length() const { return length_; }
  __device__ bool resident() const { return length_ <= Tile(); }
  __device__ Key<Bits> key(int item) const { return keys_[item]; }

  // A warp owns a run of the tile, so that positions rise by warp, then by item, then by lane.
  __device__ static int Position(int item) { return (Warp() * kItems + item) * kWarp + Lane(); }

  template <typename Visit>
  __device__ void ForEachTile(Visit visit) {
    for (uint32_t start = 0; start < length_; start += Tile()) {
      if (!resident()) Load(start);
      visit(start);
    }
  }

 private:
  __device__ static int Tile() { return kItems * blockDim.x; }

  __device__ void Load(int start) {
    const Bits* values = list_.values + start + Position(0);
    const int left = length_ - start - Position(0);
    const Bits worst = list_.order.Decode(0);
#pragma unroll
    for (int i = 0; i < kItems; ++i) keys_[i] = i * kWarp < left ? values[i * kWarp] : worst;
#pragma unroll
    for (int i = 0; i < kItems; ++i) keys_[i] = list_.order.Encode(keys_[i]);
  }

  List<Bits> list_;
  int length_;
  Key<Bits> keys_[kItems];
};

// The winners are the keys above `key`, and the first `ties` that equal it.
template <typename Bits>
struct Cut {
  Key<Bits> key;
  int ties;  // INT_MAX if all of them win.
};

// Radix selection: each pass counts the next digit of the keys that share the digits found so far.
template <typename Bits>
__device__ Cut<Bits> FindCut(Segment<Bits>& segment, int wanted) {
  constexpr int kBinsEach = 4;
  __shared__ int4 bins[kMaxThreads];
  __shared__ struct {
    int digit, wanted, count;
  } found;

  const int digit_bits = 31 - __clz(int(kBinsEach * blockDim.x));
  Key<Bits> prefix = 0, known = 0;
  for (int low = 8 * sizeof(Bits); low > 0;) {
    const int bits = Min(digit_bits, low), last = (1 << bits) - 1;
    low -= bits;
    bins[threadIdx.x] = make_int4(0, 0, 0, 0);
    __syncthreads();
    segment.ForEachTile([&](int) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const Key<Bits> key = segment.key(i);
        // Bins run from the best digit to the worst.
        if ((key & known) == prefix)
          atomicAdd(reinterpret_cast<int*>(bins) + (~(key >> low) & last), 1);
      }
    });
    __syncthreads();
    const int4 mine = bins[threadIdx.x];
    const int counts[kBinsEach] = {mine.x, mine.y, mine.z, mine.w};
    int left = wanted - BlockSumBefore(mine.x + mine.y + mine.z + mine.w);
#pragma unroll
    for (int i = 0; i < kBinsEach; left -= counts[i++]) {
      if (left > 0 && left <= counts[i]) {
        found = {last - int(kBinsEach * threadIdx.x + i), left, counts[i]};
      }
    }
    __syncthreads();
    prefix |= Key<Bits>(found.digit) << low;
    known |= Key<Bits>(last) << low;
    wanted = found.wanted;
    if (wanted == found.count) return {prefix, INT_MAX};
  }
  return {prefix, wanted};
}

// Calls `emit(place, key, position)` for the winners, whose places keep their order.
template <typename Bits, typename Emit>
__device__ void Compact(Segment<Bits>& segment, Cut<Bits> cut, Emit emit) {
  int above_so_far = 0, equal_so_far = 0;
  segment.ForEachTile([&](int start) {
    int counts = 0;  // Those above in the low half, those equal in the high one.
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      counts += segment.key(i) > cut.key ? 1 : segment.key(i) == cut.key ? 1 << 16 : 0;
    }
    counts = WarpSum(counts);
    const int by_warp = ExchangeBetweenWarps(counts, 0);
    const int before = WarpSum(Lane() < Warp() ? by_warp : 0), total = WarpSum(by_warp);
    int equal = equal_so_far + (before >> 16);
    int place = above_so_far + (before & 0xffff) + Min(equal, cut.ties);
    above_so_far += total & 0xffff;
    equal_so_far += total >> 16;

    // The ties run out inside one warp at most; the others take all of theirs, or none.
    const bool takes_ties = equal < cut.ties;
    const bool counts_ties = takes_ties && equal + (counts >> 16) > cut.ties;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const Key<Bits> key = segment.key(i);
      bool tie = takes_ties && key == cut.key;
      if (counts_ties) {
        const uint32_t ties = Ballot(tie);
        tie &= equal + VotesBefore(ties) < cut.ties;
        equal += __popc(ties);
      }
      const bool wins = key > cut.key || tie;
      const uint32_t winners = Ballot(wins);
      if (wins) emit(place + VotesBefore(winners), key, start + segment.Position(i));
      place += __popc(winners);
    }
  });
}

// A key and its position, which compare as one number: the larger, the better.
template <typename K>
struct alignas(2 * sizeof(K)) Entry {
  uint32_t tag;
  K key;

  __device__ static Entry Of(K key, int position) { return {~uint32_t(position), key}; }
  __device__ int position() const { return ~tag; }
  __device__ bool Beats(const Entry& other) const {
    if constexpr (sizeof(K) == 4) {
      return (uint64_t{key} << 32 | tag) > (uint64_t{other.key} << 32 | other.tag);
    }
    return key > other.key || (key == other.key && tag > other.tag);
  }
};

// How many of the entries beat this one.
template <typename K>
__device__ int Rank(const Entry<K>& entry, const Entry<K>* entries, int count) {
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) rank += entries[i].Beats(entry);
  return rank;
}

// A key that at least `wanted` entries reach, and on most data few more: every full warp vouches
// for its share of them, from the maxima of its lanes. It is 0 if the shares are too large.
template <typename Bits>
__device__ Key<Bits> LowerBound(const Segment<Bits>& segment, int wanted) {
  const int vouching = (segment.length() + (kItems - 1) * kWarp) / (kItems * kWarp);
  if (wanted > vouching * kWarp / 2) return 0;
  Key<Bits> best = 0, bound = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) best = Max(best, segment.key(i));
  for (int vouched = 0; vouched * vouching < wanted;) {
    bound = WarpMax(best);
    vouched += __popc(Ballot(best == bound));
    if (best == bound) best = 0;
  }
  const Key<Bits> by_warp = ExchangeBetweenWarps<Key<Bits>>(~bound, 0);
  return ~WarpMax(Lane() < vouching ? by_warp : 0);
}

// Lists the entries that reach `bound`, in any order, and counts them even if they do not fit.
template <typename Bits>
__device__ int Gather(const Segment<Bits>& segment, Key<Bits> bound, Entry<Key<Bits>>* entries) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  int mine = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) mine += segment.key(i) >= bound;
  int place = mine ? atomicAdd(&count, mine) : 0;
  if (mine && place + mine <= kMaxCandidates) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (segment.key(i) >= bound) {
        entries[place++] = Entry<Key<Bits>>::Of(segment.key(i), segment.Position(i));
      }
    }
  }
  __syncthreads();
  return count;
}

template <typename Bits>
__global__ void __launch_bounds__(kMaxThreads) SelectInBlock(Step<Bits> step) {
  using K = Key<Bits>;
  const int row = blockIdx.x / step.segments, part = blockIdx.x % step.segments;
  const int row_length = RowLength(step.lengths, row, step.in.width);
  if (step.next_lengths && part == 0 && threadIdx.x == 0) {
    step.next_lengths[row] = step.Winners(row_length);
  }
  const int start = part * step.segment, length = Clamp(row_length - start, 0, step.segment);
  const int wanted = Min(step.k, length);
  const List<Bits> in = step.in.From(row, start), out = step.out.From(row, part * step.k);
  if (step.segments == 1) {
    for (int i = wanted + threadIdx.x; i < step.k; i += blockDim.x) out.Store(i, 0, -1);
  }
  if (wanted == 0) return;

  const auto emit = [&](int place, K key, int position) {
    out.Store(place, key, in.indices ? in.indices[position] : start + position);
  };
  Segment<Bits> segment(in, length);
  __shared__ Entry<K> candidates[kMaxCandidates];
  const bool ranks = step.k <= kMaxRanked;
  int count = INT_MAX;
  if (ranks && segment.resident()) {
    if (const K bound = LowerBound(segment, wanted)) count = Gather(segment, bound, candidates);
  }
  if (count > kMaxCandidates) {
    count = ranks ? wanted : 0;
    Compact(segment, FindCut(segment, wanted), [&](int place, K key, int position) {
      if (ranks) {
        candidates[place] = Entry<K>::Of(key, position);
      } else {
        emit(place, key, position);
      }
    });
    __syncthreads();
  }
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const Entry<K> entry = candidates[i];
    const int place = Rank(entry, candidates, count);
    if (place < wanted) emit(place, entry.key, entry.position());
  }
}

}  // namespace jaxops::gpu::top_k
