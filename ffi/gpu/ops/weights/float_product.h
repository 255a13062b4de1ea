// The product in float32, for dense weights and for exact calls.
#pragma once

#include "gpu/ops/weights/product.h"
#include "gpu/ops/weights/values.h"

namespace jaxops::gpu::weights {

// One step of one token. A lane takes a piece, in four loads that are each coalesced.
struct FloatStep {
  static constexpr int kWidth = kPiece * kWarp;
  using Job = weights::Job<4, 1>;

  alignas(16) float values[kPiece / 4][kWarp][4];
};

__global__ void __launch_bounds__(FloatStep::kWidth) PrepareX(Product product, FloatStep* x) {
  const int i = threadIdx.x;
  x[blockIdx.x].values[i / 4 % 4][i / kPiece][i % 4] = PaddedX<FloatStep::kWidth>(product);
}

template <typename Format>
__global__ void __launch_bounds__(kProductThreads)
    MultiplyFloats(const __grid_constant__ Product product, const FloatStep* __restrict__ x) {
  FloatStep::Job job(product);
  const Weight& weight = product.args.weight;
  const uint8_t* row = job.Row(0);
  const int64_t pieces = job.HasWeights() ? CeilDiv(weight.width, kPiece) : 0;
  x += job.first_token;
#pragma unroll 1
  for (int64_t piece = Lane(); piece < pieces; piece += kWarp, x += product.tokens) {
    float values[kPiece];
    LoadValues<Format>(weight, row, piece, values);
#pragma unroll
    for (int t = 0; t < std::size(job.sums); ++t) {
      if (t == job.tokens) break;
      float factors[kPiece], sum = 0;
#pragma unroll
      for (int i = 0; i < kPiece; i += 4) {
        LoadFloats<4>(x[t].values[i / 4][Lane()], factors + i);
      }
#pragma unroll
      for (int i = 0; i < kPiece; ++i) sum = fmaf(values[i], factors[i], sum);
      job.sums[t][0] += sum;
    }
  }
  job.Finish();
}

}  // namespace jaxops::gpu::weights
