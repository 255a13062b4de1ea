// What the attention kernels share about one query: which keys it reads, and how it scores them.
#pragma once

#include <cmath>

#include "common/ops/attention.h"
#include "gpu/floats.h"
#include "gpu/kernel.h"

namespace jaxops::gpu::attention {

// Moves a value to shared memory, to spare registers. Every lane of the warp takes part.
template <typename T>
__device__ const T& Shared(const T& value, T& place, bool writes) {
  if (writes) place = value;
  __syncwarp();
  return place;
}

// One head of one query.
struct Query {
  int64_t row;
  int token, head;
  bool is_padding;

  template <typename Int>
  __device__ static Query At(const AttentionArgs& args, Int number) {
    const Int heads = args.heads, queries = args.queries;
    return {number / heads / queries, int(number / heads % queries), int(number % heads)};
  }

  __device__ int64_t Number(const AttentionArgs& args) const {
    return (row * args.queries + token) * args.heads + head;
  }
};

// The keys [low, high) that some of a group of queries may see.
struct Span {
  int low, high;

  static constexpr __device__ Span Empty() { return {INT_MAX, 0}; }

  __device__ static Span Of(KeyRange range) {
    return range.low < range.high ? Span{int(range.low), int(range.high)} : Empty();
  }

  __device__ bool Has(int key) const { return key >= low && key < high; }
  __device__ Span OfWarp() const { return {-WarpMax(-low), WarpMax(high)}; }
  __device__ Span OfBlock() const { return {-BlockMax(-low), BlockMax(high)}; }
};

// The keys' segment ids, and the range of those that the queries of a warp have.
struct Segments {
  const int32_t* ids;
  int least, most;

  __device__ bool MayMatch(int key) const { return ids[key] >= least && ids[key] <= most; }

  // What is left of `span` by every `stride`th key from its `first`th, without ends that mismatch.
  __device__ Span Narrow(Span span, int first, int stride) const {
    Span found = Span::Empty();
#pragma unroll 4
    for (uint32_t key = uint32_t(span.low) + first; key < uint32_t(span.high); key += stride) {
      if (MayMatch(key)) found = {Min<int>(found.low, key), int(key) + 1};
    }
    return found;
  }
};

// How a query's scaled dot products become scores. A member is set only if its operand is there.
struct Scoring {
  Segments segments;
  char* biases;
  const uint8_t* mask;
  int segment, position;
  float slope;

  // Every lane of the warp takes part.
  __device__ static Scoring Of(const AttentionArgs& args, const AttentionSequence& sequence,
                               const Query& query) {
    Scoring scoring = {};
    scoring.position = sequence.Position(query.token);
    if (args.bias) scoring.biases = args.bias.Keys<char>(query.row, query.head, query.token);
    if (args.mask) scoring.mask = args.mask.Keys<uint8_t>(query.row, query.head, query.token);
    if (args.slopes) scoring.slope = *args.slopes.Row<float>(query.row, query.head);
    if (args.key_segments) {
      const int own = scoring.segment = *args.query_segments.Row<int32_t>(query.row, query.token);
      scoring.segments = {args.key_segments.Row<int32_t>(query.row), ~WarpMax(~own), WarpMax(own)};
    }
    return scoring;
  }

  // Where a warp's queries have one id, `MayMatch` has already dropped the other keys.
  __device__ bool HasSeveralIds(const AttentionArgs& args) const {
    return args.key_segments && segments.least != segments.most;
  }

  __device__ bool ChangesScores(const AttentionArgs& args) const {
    return args.softcap > 0 || args.bias || args.mask || args.slopes || HasSeveralIds(args);
  }

  // For a visible key.
  __device__ float Score(const AttentionArgs& args, int key, float score) const {
    if (args.softcap > 0) score = args.softcap * tanhf(score / args.softcap);
    if (args.slopes) score -= slope * abs(position - key);
    if (args.bias) {
      const float bias = Floats{biases, args.bias.dtype}[key * args.bias.key_stride()];
      score = bias == -INFINITY ? bias : score + bias;  // It hides even a NaN.
    }
    if (args.mask && !mask[key * args.mask.key_stride()]) return -INFINITY;
    return HasSeveralIds(args) && segments.ids[key] != segment ? -INFINITY : score;
  }
};

// One split's share of the candidates, which are positions, or places in `kv_indices`. The number
// of splits is fixed by the shapes, but they divide only what is visible.
class Candidates {
 public:
  Candidates() = default;
  __device__ Candidates(const AttentionArgs& args, const AttentionSequence& sequence,
                        const Query& query, Span span, int split, int splits, int granule)
      : list_(args.indices
                  ? args.indices.Row<int32_t>(query.row, query.token * args.indices.dims[1])
                  : sequence.pages),
        span_(span) {
    const uint32_t first = args.indices ? 0 : span.low;
    const uint32_t count = span.low >= span.high ? 0
                           : args.indices        ? args.indices.dims[1]
                                                 : span.high - span.low;
    const uint32_t share = ((count + splits - 1) / splits + granule - 1) / granule * granule;
    begin = first + Min(split * share, count);
    end = first + Min((split + 1) * share, count);
  }

  // A candidate's page, or else its position. It is apart from `Slot` so that it can load early.
  __device__ int Entry(const AttentionArgs& args, uint32_t candidate) const {
    if (candidate >= end) return -1;
    if (args.table) return list_[candidate / uint32_t(args.table.page_size)];
    return args.indices ? list_[candidate] : candidate;
  }

  // Where its key lies, or -1 if there is none to read.
  __device__ int Slot(const AttentionArgs& args, const Segments& segments, uint32_t candidate,
                      int entry) const {
    if (args.table) {
      const int first = args.table.FirstSlot(entry);
      return first < 0 ? -1 : first + int(candidate % uint32_t(args.table.page_size));
    }
    if (entry < 0 || (args.indices && !span_.Has(entry))) return -1;
    return !args.key_segments || segments.MayMatch(entry) ? entry : -1;
  }

  // Its key's position, or -1.
  __device__ static int Position(const AttentionArgs& args, uint32_t candidate, int slot) {
    return args.table && slot >= 0 ? candidate : slot;
  }

  uint32_t begin, end;

 private:
  const int32_t* list_;
  Span span_;
};

}  // namespace jaxops::gpu::attention
