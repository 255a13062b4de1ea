// What the two products share. A warp multiplies a few rows of the weight by a tile of tokens, in
// steps along the rows, with its lanes side by side.
#pragma once

#include "common/ops/weights.h"
#include "gpu/divisor.h"
#include "gpu/floats.h"
#include "gpu/kernel.h"

namespace jaxops::gpu::weights {

constexpr int kProductWarps = 4, kProductThreads = kProductWarps * kWarp;

struct Product {
  LinearArgs args;
  uint32_t tokens, steps;  // x is laid out as [steps, tokens].
  // The tokens are cut into runs that use the same matrix, and those into tiles.
  uint32_t run;
  Divisor tiles_per_run, tiles;
};

template <int kTokens, int kRows>
class Job {
 public:
  // Cuts up the tokens, and returns the number of blocks.
  static int64_t Plan(Product& product) {
    const int64_t tokens = product.tokens;
    const Weight& weight = product.args.weight;
    product.run = product.args.experts ? 1 : weight.rows.SharedRun(tokens);
    if (weight.scale) product.run = Min<int64_t>(product.run, weight.scale.SharedRun(tokens));
    product.tiles_per_run = CeilDiv(product.run, kTokens);
    product.tiles = tokens / product.run * product.tiles_per_run.value();
    return product.tiles.value() * CeilDiv(weight.rows.dims[1], kProductWarps * kRows);
  }

  // Tiles vary fastest, so that those after the first find the weights in the cache.
  __device__ explicit Job(const Product& product) : args_(product.args) {
    const auto [row_tile, tile] = product.tiles.Divide(blockIdx.x);
    const auto [run, tile_in_run] = product.tiles_per_run.Divide(tile);
    first_token = int(run) * product.run + int(tile_in_run) * kTokens;
    tokens = Min<int>(kTokens, product.run - int(tile_in_run) * kTokens);
    first_row_ = (row_tile * kProductWarps + Warp()) * kRows;
    matrix_ = args_.experts ? reinterpret_cast<int32_t*>(args_.experts.data)[first_token] : 0;
    entry_ = args_.weight.rows.map(first_token);
  }

  __device__ bool HasWeights() const {
    return first_row_ < outputs() && matrix_ >= 0 && matrix_ < args_.weight.rows.dims[0];
  }

  // Rows past the end repeat the last.
  __device__ const uint8_t* Row(int i) const {
    const Weight& weight = args_.weight;
    const int64_t matrix = entry_ * weight.rows.dims[0] + matrix_;
    const int64_t row = matrix * outputs() + Min(first_row_ + i, outputs() - 1);
    return reinterpret_cast<const uint8_t*>(weight.rows.data) + row * weight.row_bytes;
  }

  // Adds up the lanes' sums, and writes them.
  __device__ void Finish() const {
    const int token = Lane() / kRows;
    const int64_t row = first_row_ + Lane() % kRows;
    float mine = 0;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t == tokens) break;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float sum = WarpSum(sums[t][r]);
        if (Lane() == t * kRows + r) mine = sum;
      }
    }
    if (token >= tokens || row >= outputs()) return;
    const Tensor& scale = args_.weight.scale;
    if (scale && HasWeights()) mine *= *ScaleOf(scale, first_token, matrix_, row);
    if (args_.bias) mine += *args_.bias.Row<float>(first_token + token, row);
    Floats{args_.out.data, args_.out.dtype}.Set((first_token + token) * outputs() + row, mine);
  }

  int64_t first_token;
  int tokens;
  float sums[kTokens][kRows] = {};

 private:
  static_assert(kTokens * kRows <= kWarp);
  __device__ int64_t outputs() const { return args_.out.row_size; }

  const LinearArgs& args_;
  int64_t first_row_;
  int entry_, matrix_;  // Which of the weights that `vmap` has stacked, and which expert.
};

// A value of x, for threads that cover its rows padded with zeros to whole steps.
template <int kStep>
__device__ float PaddedX(const Product& product) {
  const uint32_t token = blockIdx.x % product.tokens;
  const int64_t column = int64_t{blockIdx.x / product.tokens} * kStep + threadIdx.x;
  return column < product.args.weight.width ? FloatsOf(product.args.x, token)[column] : 0;
}

}  // namespace jaxops::gpu::weights
