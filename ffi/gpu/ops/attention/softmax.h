// What the attention kernels share: the scores, and softmaxes over parts of the keys.
#pragma once

#include <cmath>

#include "common/ops/attention.h"
#include "gpu/floats.h"
#include "gpu/kernel.h"

namespace jaxops::gpu::attention {

// One head of one query.
struct Query {
  int64_t row;
  int token, head;

  __device__ int64_t Number(const AttentionArgs& args) const {
    return (row * args.queries + token) * args.heads + head;
  }

  // The score of a visible key, from its scaled dot product.
  __device__ float Score(const AttentionArgs& args, int key, float score) const {
    if (args.softcap > 0) score = args.softcap * tanhf(score / args.softcap);
    if (args.bias) {
      const Floats biases = {args.bias.Keys<char>(row, head, token), args.bias.dtype};
      const float bias = biases[key * args.bias.key_stride()];
      score = bias == -INFINITY ? bias : score + bias;  // It hides even a NaN.
    }
    if (args.mask && !args.mask.Keys<uint8_t>(row, head, token)[key * args.mask.key_stride()]) {
      return -INFINITY;
    }
    return score;
  }
};

// One split's share of the candidates, which are positions, or places in `kv_indices`. The number
// of splits is fixed by the shapes, but they divide only what is visible.
class Candidates {
 public:
  __device__ Candidates(const AttentionArgs& args, const Query& query, int low, int high, int split,
                        int splits, int granule)
      : indices_(args.indices
                     ? args.indices.Row<int32_t>(query.row, query.token * args.indices.dims[1])
                     : nullptr),
        low_(low),
        high_(high) {
    const uint32_t first = args.indices ? 0 : low;
    const uint32_t count = low >= high ? 0 : args.indices ? args.indices.dims[1] : high - low;
    const uint32_t share = ((count + splits - 1) / splits + granule - 1) / granule * granule;
    begin = first + Min(split * share, count);
    end = first + Min((split + 1) * share, count);
  }

  // The key's position, or -1 if there is none to read.
  __device__ int Key(uint32_t candidate) const {
    if (candidate >= end) return -1;
    if (!indices_) return candidate;
    const int key = indices_[candidate];
    return key >= low_ && key < high_ ? key : -1;
  }

  uint32_t begin, end;

 private:
  const int32_t* indices_;
  int low_, high_;
};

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

  __device__ void Store(const AttentionArgs& args, int64_t query, int split, int dim,
                        Softmax softmax, float sum) const {
    if (splits == 1) return Finish(args, query, dim, softmax, sum);
    if (dim == 0) softmaxes[query * splits + split] = softmax;
    if (dim < args.value_dim) weighted[(query * splits + split) * args.value_dim + dim] = sum;
  }

  __device__ static void Finish(const AttentionArgs& args, int64_t query, int dim, Softmax softmax,
                                float sum) {
    if (args.overflowed && args.Overflowed(query / (args.queries * args.heads)))
      softmax.total = NAN;
    if (dim < args.value_dim) {
      const Floats out = {args.out.data, args.out.dtype};
      out.Set(query * args.value_dim + dim, softmax.total == 0 ? 0 : sum / softmax.total);
    }
    if (dim == 0 && args.residual) {
      reinterpret_cast<float*>(args.residual.data)[query] = softmax.peak + logf(softmax.total);
    }
  }
};

constexpr int kMergeWarps = 8;

// A block merges 32 channels of one query; its warps share the splits.
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    MergeSplits(AttentionArgs args, Partials partials, uint32_t slabs) {
  __shared__ float sums[kMergeWarps][kWarp];
  const int64_t query = blockIdx.x / slabs;
  const int dim = blockIdx.x % slabs * kWarp + Lane();
  const Softmax* softmaxes = partials.softmaxes + query * partials.splits;
  const float* weighted = partials.weighted + query * partials.splits * args.value_dim + dim;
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
  Partials::Finish(args, query, dim, all, sum);
}

}  // namespace jaxops::gpu::attention
