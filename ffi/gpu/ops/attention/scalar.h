// Attention for any dtypes and sizes, in float32: a warp for each head of a query, with its lanes
// across the channels. The heads of a group are neighbours, so they share the L1 cache.
#pragma once

#include "gpu/ops/attention/softmax.h"

namespace jaxops::gpu::attention {

constexpr int kScalarWarps = 4, kScalarBlocksEach = 4;
constexpr int kScalarKeys = 8;          // At a time, so that their loads overlap.
constexpr int kScalarSlab = 4 * kWarp;  // The channels of the values that a warp sums.

__device__ inline float Widen(int8_t x) { return x; }
using gpu::Widen;

// Calls `visit` with a typed pointer to one element.
template <typename Visit>
__device__ void WithElement(const Tensor& tensor, int64_t row, int64_t index, Visit visit) {
  if (tensor.dtype == DType::kS8) return visit(tensor.Row<int8_t>(row, index));
  FloatsOf(tensor, row, index).Typed(visit);
}

__global__ void __launch_bounds__(kScalarWarps* kWarp, kScalarBlocksEach)
    AttendScalar(const __grid_constant__ AttentionArgs args, Partials partials, uint32_t slabs) {
  __shared__ Scoring scorings[kScalarWarps];  // Registers are scarce.
  const int split = blockIdx.x % partials.splits, slab = blockIdx.x / partials.splits % slabs;
  const int64_t number = int64_t{blockIdx.x / partials.splits / slabs} * kScalarWarps + Warp();
  Query query = Query::At(args, number);
  if (query.row >= args.rows) return;
  const AttentionSequence sequence = args.Owner(query.row, query.token);
  query.is_padding = !sequence.Has(query.token);
  const Scoring& scoring =
      Shared(Scoring::Of(args, sequence, query), scorings[Warp()], Lane() == 0);
  Span span = Span::Of(sequence.Visible(query.token));
  if (args.key_segments && !args.indices) {
    span = scoring.segments.Narrow(span, Lane(), kWarp).OfWarp();
  }
  const Candidates candidates(args, sequence, query, span, split, partials.splits, kScalarKeys);
  const Floats q = Floats{args.query.data, args.query.dtype} + number * args.key_dim;
  const int64_t head = args.VectorIndex(query.head / args.group, 0);
  const int first_dim = slab * kScalarSlab + Lane();

  Softmax softmax = {-INFINITY, 0};
  float sums[kScalarSlab / kWarp] = {};
  for (uint32_t start = candidates.begin; start < candidates.end; start += kScalarKeys) {
    // Lane j works out the weight of key j.
    const uint32_t candidate = start + Lane() % kScalarKeys;
    const int slot =
        candidates.Slot(args, scoring.segments, candidate, candidates.Entry(args, candidate));
    if (!Ballot(slot >= 0)) continue;
    int slots[kScalarKeys];
    float dots[kScalarKeys] = {};
#pragma unroll
    for (int j = 0; j < kScalarKeys; ++j) slots[j] = Shuffle(slot, j);
    WithElement(args.key, query.row, head * args.key_dim, [&](auto* stored) {
      const int64_t stride = args.slot_stride * args.key_dim;
#pragma unroll 2
      for (int dim = Lane(); dim < args.key_dim; dim += kWarp) {
        const float factor = q[dim];
#pragma unroll
        for (int j = 0; j < kScalarKeys; ++j) {
          dots[j] += factor * Widen(stored[Max(slots[j], 0) * stride + dim]);
        }
      }
    });
    float score = 0;
#pragma unroll
    for (int j = 0; j < kScalarKeys; ++j) {
      const float dot = WarpSum(dots[j]);
      if (Lane() % kScalarKeys == j) score = dot * sequence.scale;
    }
    if (args.key_scale && slot >= 0) score *= *args.key_scale.Row<float>(query.row, head + slot);
    score = slot < 0 ? -INFINITY
                     : scoring.Score(args, candidates.Position(args, candidate, slot), score);

    const float peak = fmaxf(
        softmax.peak, WarpReduce<kScalarKeys>(score, [](float a, float b) { return fmaxf(a, b); }));
    const float decay = __expf(softmax.peak - Origin(peak));
    float weight = __expf(score - Origin(peak));
    softmax = {peak, softmax.total * decay + WarpSum<kScalarKeys>(weight)};
    if (args.value_scale && slot >= 0)
      weight *= *args.value_scale.Row<float>(query.row, head + slot);
#pragma unroll
    for (float& sum : sums) sum *= decay;
    WithElement(args.value, query.row, head * args.value_dim, [&](auto* stored) {
      const int64_t stride = args.slot_stride * args.value_dim;
#pragma unroll
      for (int j = 0; j < kScalarKeys; ++j) {
        const float factor = Shuffle(weight, j);
#pragma unroll
        for (int i = 0; i < kScalarSlab / kWarp; ++i) {
          const int dim = first_dim + i * kWarp;
          const bool reads = slots[j] >= 0 && dim < args.value_dim;
          sums[i] += factor * (reads ? Widen(stored[slots[j] * stride + dim]) : 0);
        }
      }
    });
  }
  partials.Store(args, query, split, first_dim, softmax, sums);
}

}  // namespace jaxops::gpu::attention
