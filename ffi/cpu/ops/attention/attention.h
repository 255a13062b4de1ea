// The two attention kernels, and how both read their operands.
#pragma once

#include <cmath>
#include <span>

#include "common/ops/attention.h"
#include "cpu/kernel.h"
#include "cpu/simd/int8.h"

namespace jaxops::attention {

// Up to this many queries are computed one by one, so that each has the bits of a decoding step
// and checking a draft cannot change a reply.
constexpr int64_t kMaxLoneQueries = 16;

constexpr int64_t kCacheLine = 64;

constexpr int64_t Padded(int64_t count) { return RoundUp(count, kLanes); }

inline KeyRange Intersection(KeyRange a, KeyRange b) {
  return {std::max(a.low, b.low), std::min(a.high, b.high)};
}

// Where both are empty, the result is too.
inline KeyRange Hull(KeyRange a, KeyRange b) {
  if (a.low >= a.high || b.low >= b.high) return a.low >= a.high ? b : a;
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

// From the first to the last key with some segment id.
struct Segment {
  int32_t low, high;
  bool is_mixed;  // Other ids lie between.
};

struct Sequence : AttentionSequence {
  const Segment* segments;  // One for each query, or null.

  KeyRange Visible(int64_t query) const {
    const KeyRange keys = AttentionSequence::Visible(query);
    return segments ? Intersection(keys, {segments[query].low, segments[query].high}) : keys;
  }
  bool SeesOtherIds(int64_t query) const { return segments && segments[query].is_mixed; }
};

// A column is one head of one query. Those of a KV head are numbered query by query.
// Both kernels leave padding alone, and need a query in every sequence.
// For many columns, which fill the lanes of a vector. Bound by arithmetic.
void Prefill(const AttentionArgs& args, std::span<const Sequence> sequences, Threads& threads);
// For one query at a time. Bound by memory, if its columns are very few.
void Decode(const AttentionArgs& args, std::span<const Sequence> sequences, Threads& threads);

// Writes `first`, `first + 1`... to whole vectors.
JAXOPS_INLINE void ListRun(int64_t first, int64_t count, int32_t* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    StoreBits((Uints)Iota() + static_cast<uint32_t>(first + i), to + i);
  }
}

// Lists the slots of some keys, and may write a vector past them. Returns whether any is kNowhere.
bool ListSlots(const AttentionArgs& args, const Sequence& sequence, KeyRange keys, int32_t* to);

// WithFloat, and int8 too.
template <typename F>
void WithElement(DType dtype, F&& f) {
  dtype == DType::kS8 ? f(static_cast<int8_t*>(nullptr)) : WithFloat(dtype, f);
}

// The keys or the values of one row's KV head.
struct Tokens {
  const char* data;
  int64_t stride;  // In bytes.
  int64_t width;
  DType dtype;
  const float* scales;  // One per slot, or null.

  template <typename T = char>
  const T* At(int64_t slot) const {
    return reinterpret_cast<const T*>(data + slot * stride);
  }
};

Tokens KeysOf(const AttentionArgs& args, int64_t row, int64_t kv_head);
Tokens ValuesOf(const AttentionArgs& args, int64_t row, int64_t kv_head);

// Writes `factor` times `count` elements as float32, and zeros up to the end of their last vector.
template <typename T>
JAXOPS_INLINE void WidenPadded(const T* from, int64_t count, float factor, float* to) {
  ForEachVector(count,
                [=](int64_t i, auto lanes) { Store(Load(from + i, lanes) * factor, to + i); });
}

// One head of one query.
struct QueryHead {
  int64_t row, query, head;

  // Which vector of its row of the query, the output or the residual it is.
  int64_t Index(const AttentionArgs& args) const { return query * args.heads + head; }
};

// Lists `count` columns of a KV head, from column `first` of its row.
void ListColumns(const AttentionArgs& args, int64_t row, int64_t kv_head, int64_t first,
                 int64_t count, QueryHead* to);

// What the bias and the mask add to the scores of some keys: -inf where the mask hides one.
// The keys are a run from `first`, or those listed. The rest of the last vector becomes -inf.
void LoadTerms(const AttentionArgs& args, QueryHead at, int64_t first, int64_t count, float* to);
void GatherTerms(const AttentionArgs& args, QueryHead at, const int32_t* keys, int64_t count,
                 float* to);

// Stores a query's residual, and returns what divides its weighted values.
inline float FinishSoftmax(const AttentionArgs& args, QueryHead at, float peak, float total) {
  if (args.residual) {
    *args.residual.Row<float>(at.row, at.Index(args)) =
        args.Residual(at.row, at.head, peak, total, false);
  }
  return args.Divisor(at.row, at.head, peak, total);
}

// A query without keys gives zeros, even where a hidden value was NaN.
JAXOPS_INLINE Floats Normalised(Floats weighted, Floats total) {
  return total == 0 ? Floats{} : weighted * (1 / total);
}

JAXOPS_INLINE Floats Capped(Floats scores, float cap) { return cap * Tanh(scores * (1 / cap)); }

// The positions wrap if the query sees no key.
JAXOPS_INLINE Floats WithAlibi(Floats scores, Floats slopes, Ints positions, Ints keys) {
  return MulAdd(-slopes, Abs(ToFloats((Ints)((Uints)positions - (Uints)keys))), scores);
}

// A hidden key stays hidden even if its score is NaN.
JAXOPS_INLINE Floats WithTerms(Floats scores, Floats terms) {
  return terms == -kInfinity ? terms : scores + terms;
}

// What to subtract from scores before the exponential: their peak, unless there is none yet.
JAXOPS_INLINE Floats Origin(Floats peak) { return peak == -kInfinity ? Floats{} : peak; }

}  // namespace jaxops::attention
