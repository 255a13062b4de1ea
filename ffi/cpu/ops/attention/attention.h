// The two attention kernels, and how both read their operands.
#pragma once

#include "common/ops/attention.h"
#include "cpu/kernel.h"
#include "cpu/simd/int8.h"

namespace jaxops::attention {

// For many queries, which fill the lanes of a vector. Bound by arithmetic.
void Prefill(const AttentionArgs& args, Threads& threads);
// For one query at a time, whose channels fill the lanes. Bound by memory.
void Decode(const AttentionArgs& args, Threads& threads);

constexpr int64_t Padded(int64_t count) { return RoundUp(count, kLanes); }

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
  const float* scales;  // One per token, or null.

  const char* operator[](int64_t token) const { return data + token * stride; }
};

Tokens KeysOf(const AttentionArgs& args, int64_t row, int64_t kv_head);
Tokens ValuesOf(const AttentionArgs& args, int64_t row, int64_t kv_head);

// Writes `factor` times `count` elements as float32, and zeros up to the end of their last vector.
void WidenPadded(const void* from, DType dtype, int64_t count, float factor, float* to);

// One head of one query.
struct QueryHead {
  int64_t row, query, head;
};

// The query times the scale, padded.
void LoadQuery(const AttentionArgs& args, QueryHead at, float* to);

// What the bias and the mask add to the scores of some keys: -inf where the mask hides one.
// The keys are a run from `first`, or those listed. The rest of the last vector becomes -inf.
void LoadTerms(const AttentionArgs& args, QueryHead at, int64_t first, int64_t count, float* to);
void GatherTerms(const AttentionArgs& args, QueryHead at, const int32_t* keys, int64_t count,
                 float* to);

// Stores the output and the residual of a finished softmax. Overwrites `weighted`, which is padded.
void StoreResult(const AttentionArgs& args, QueryHead at, float peak, float total, float* weighted);

JAXOPS_INLINE Floats Capped(Floats scores, float cap) { return cap * Tanh(scores * (1 / cap)); }

// A hidden key stays hidden even if its score is NaN.
JAXOPS_INLINE Floats WithTerms(Floats scores, Floats terms) {
  return terms == -kInfinity ? terms : scores + terms;
}

// What to subtract from scores before the exponential: their peak, unless there is none yet.
JAXOPS_INLINE Floats Origin(Floats peak) { return peak == -kInfinity ? Floats{} : peak; }

}  // namespace jaxops::attention
