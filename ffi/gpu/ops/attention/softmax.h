// Softmaxes over parts of the keys, and how those are merged.
#pragma once

#include "gpu/ops/attention/keys.h"

namespace jaxops::gpu::attention {

// What a score is measured from, so that -inf less -inf never arises.
__device__ inline float Origin(float peak) { return peak == -INFINITY ? 0 : peak; }

struct Softmax {
  float peak, total;  // The total is of exp(score - peak).
};

// Takes each split's softmax and weighted values: into scratch, or with one split as the result.
struct Partials {
  int splits;
  Softmax* softmaxes;  // [query, split]
  float* weighted;     // [query, split, value_dim]
  bool* is_padding;    // [query]

  // A lane's `sums` are of channel `dim`, and of every 32nd after it.
  template <int kCount>
  __device__ void Store(const AttentionArgs& args, const Query& query, int split, int dim,
                        Softmax softmax, const float (&sums)[kCount]) const {
    if (splits == 1) return Finish(args, query, dim, softmax, sums);
    const int64_t part = query.Number(args) * splits + split;
    if (dim == 0) softmaxes[part] = softmax;
    if (dim == 0 && split == 0) is_padding[query.Number(args)] = query.is_padding;
#pragma unroll
    for (int i = 0; i < kCount; ++i, dim += kWarp) {
      if (dim < args.value_dim) weighted[part * args.value_dim + dim] = sums[i];
    }
  }

  template <int kCount>
  __device__ static void Finish(const AttentionArgs& args, const Query& query, int dim,
                                Softmax softmax, const float (&sums)[kCount]) {
    const int64_t number = query.Number(args);
    if (dim == 0 && args.residual) {
      reinterpret_cast<float*>(args.residual.data)[number] =
          args.Residual(query.row, query.head, softmax.peak, softmax.total, query.is_padding);
    }
    const float divisor = args.Divisor(query.row, query.head, softmax.peak, softmax.total);
    const Floats out = Floats{args.out.data, args.out.dtype} + number * args.value_dim;
#pragma unroll
    for (int i = 0; i < kCount; ++i, dim += kWarp) {
      if (dim < args.value_dim) out.Set(dim, divisor == 0 ? 0 : sums[i] / divisor);
    }
  }
};

constexpr int kMergeWarps = 8;

// A block merges 32 channels of one query; its warps share the splits.
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    MergeSplits(const __grid_constant__ AttentionArgs args, Partials partials, uint32_t slabs) {
  __shared__ float sums[kMergeWarps][kWarp];
  const uint32_t query = blockIdx.x / slabs;
  const int dim = blockIdx.x % slabs * kWarp + Lane();
  const Softmax* softmaxes = partials.softmaxes + int64_t{query} * partials.splits;
  const float* weighted =
      partials.weighted + int64_t{query} * partials.splits * args.value_dim + dim;
  Softmax all = {-INFINITY, 0};
  for (int i = Lane(); i < partials.splits; i += kWarp)
    all.peak = fmaxf(all.peak, softmaxes[i].peak);
  all.peak = WarpMax(all.peak);
  const auto weight = [&](int i) { return __expf(softmaxes[i].peak - Origin(all.peak)); };
  float sum = 0;
  if (dim < args.value_dim) {
#pragma unroll 8
    for (int i = Warp(); i < partials.splits; i += kMergeWarps) {
      sum += weight(i) * weighted[i * args.value_dim];
    }
  }
  sums[Warp()][Lane()] = sum;
  __syncthreads();
  if (Warp() > 0) return;
  for (int i = Lane(); i < partials.splits; i += kWarp) all.total += weight(i) * softmaxes[i].total;
  all.total = WarpSum(all.total);
  for (int warp = 1; warp < kMergeWarps; ++warp) sum += sums[warp][Lane()];
  Query merged = Query::At(args, query);
  merged.is_padding = partials.is_padding[query];
  Partials::Finish(args, merged, dim, all, {sum});
}

}  // namespace jaxops::gpu::attention
