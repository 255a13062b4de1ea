// Attention for any dtypes and sizes, in float32: a warp for each head of a query, with its lanes
// across the channels. The heads of a group are neighbours, so they share the L1 cache.
#pragma once

#include "gpu/ops/attention/softmax.h"

namespace jaxops::gpu::attention {

constexpr int kScalarWarps = 4;
constexpr int kScalarKeys = 8;          // At a time, so that their loads overlap.
constexpr int kScalarSlab = 4 * kWarp;  // The channels of the values that a warp sums.

__device__ inline float Widen(int8_t x) { return x; }
using gpu::Widen;

// Calls `visit` with a typed pointer to token 0 of one head.
template <typename Visit>
__device__ void WithHead(const Tensor& tensor, int64_t row, int64_t vector, Visit visit) {
  if (tensor.dtype == DType::kS8) return visit(tensor.Row<int8_t>(row, vector * tensor.dims[2]));
  FloatsOf(tensor, row, vector * tensor.dims[2]).Typed(visit);
}

__global__ void __launch_bounds__(kScalarWarps* kWarp)
    AttendScalar(AttentionArgs args, Partials partials, uint32_t slabs) {
  const int split = blockIdx.x % partials.splits, slab = blockIdx.x / partials.splits % slabs;
  const int64_t number = int64_t{blockIdx.x / partials.splits / slabs} * kScalarWarps + Warp();
  const Query query = {number / args.heads / args.queries, int(number / args.heads % args.queries),
                       int(number % args.heads)};
  if (query.row >= args.rows) return;
  const KeyRange visible = args.Visible(args.Lengths(query.row), query.token);
  const Candidates candidates(args, query, visible.low, visible.high, split, partials.splits,
                              kScalarKeys);
  const Floats q = Floats{args.query.data, args.query.dtype} + number * args.key_dim;
  const int64_t head = args.VectorIndex(query.head / args.group, 0);
  const int first_dim = slab * kScalarSlab + Lane();

  Softmax softmax = {-INFINITY, 0};
  float sums[kScalarSlab / kWarp] = {};
  for (uint32_t start = candidates.begin; start < candidates.end; start += kScalarKeys) {
    // Lane j works out the weight of key j.
    const int key = candidates.Key(start + Lane() % kScalarKeys);
    int keys[kScalarKeys];
    float dots[kScalarKeys] = {};
#pragma unroll
    for (int j = 0; j < kScalarKeys; ++j) keys[j] = Shuffle(key, j);
    WithHead(args.key, query.row, head, [&](auto* stored) {
      const int64_t stride = args.token_stride() * args.key_dim;
#pragma unroll 2
      for (int dim = Lane(); dim < args.key_dim; dim += kWarp) {
        const float factor = q[dim];
#pragma unroll
        for (int j = 0; j < kScalarKeys; ++j) {
          dots[j] += factor * Widen(stored[Max(keys[j], 0) * stride + dim]);
        }
      }
    });
    float score = 0;
#pragma unroll
    for (int j = 0; j < kScalarKeys; ++j) {
      const float dot = WarpSum(dots[j]);
      if (Lane() % kScalarKeys == j) score = dot * args.scale;
    }
    if (args.key_scale && key >= 0) score *= *args.key_scale.Row<float>(query.row, head + key);
    score = key < 0 ? -INFINITY : query.Score(args, key, score);

    const float peak = fmaxf(
        softmax.peak, WarpReduce<kScalarKeys>(score, [](float a, float b) { return fmaxf(a, b); }));
    const float decay = __expf(softmax.peak - Origin(peak));
    float weight = __expf(score - Origin(peak));
    softmax = {peak, softmax.total * decay + WarpSum<kScalarKeys>(weight)};
    if (args.value_scale && key >= 0) weight *= *args.value_scale.Row<float>(query.row, head + key);
#pragma unroll
    for (float& sum : sums) sum *= decay;
    WithHead(args.value, query.row, head, [&](auto* stored) {
      const int64_t stride = args.token_stride() * args.value_dim;
#pragma unroll
      for (int j = 0; j < kScalarKeys; ++j) {
        const float factor = Shuffle(weight, j);
#pragma unroll
        for (int i = 0; i < kScalarSlab / kWarp; ++i) {
          const int dim = first_dim + i * kWarp;
          const bool reads = keys[j] >= 0 && dim < args.value_dim;
          sums[i] += factor * (reads ? Widen(stored[keys[j] * stride + dim]) : 0);
        }
      }
    });
  }
#pragma unroll
  for (int i = 0; i < kScalarSlab / kWarp; ++i) {
    partials.Store(args, number, split, first_dim + i * kWarp, softmax, sums[i]);
  }
}

}  // namespace jaxops::gpu::attention
