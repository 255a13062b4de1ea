// Attention of 8 query heads to 16-bit or int8 keys, on tensor cores.
//
// A sum does not mind the order of its terms, so channels are dealt to lanes in whatever order lets
// keys and values go from global memory straight into operand registers, 8 neighbours at a time.
// Queries and weights enter as a high and a low part, which keeps nearly float32's precision.
#pragma once

#include "gpu/mma.h"
#include "gpu/ops/attention/softmax.h"

namespace jaxops::gpu::attention {

constexpr int kTileQueries = 8, kTileKeys = 16, kTileWarps = 4, kTileBlocksEach = 3;

// Eight neighbouring channels of a key or value.
template <typename T>
struct Octet {
  Pack<uint32_t, 2 * sizeof(T)> words = {};

  __device__ void Load(const T* from) { words = *reinterpret_cast<const decltype(words)*>(from); }

  __device__ uint32_t Pair(int i) const {
    if constexpr (sizeof(T) == 2) {
      return words.items[i];
    } else {
      // A byte in the mantissa of 1024 needs only a subtraction to be a float16.
      constexpr uint32_t kOffsets = 0x64806480;
      uint32_t pair = __byte_perm(words.items[i / 2] ^ 0x80808080, 0x64, i % 2 ? 0x4342 : 0x4140);
      asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(kOffsets));
      return pair;
    }
  }
};

__device__ inline float QuadMax(float x) {
  return WarpReduce<4>(x, [](float a, float b) { return fmaxf(a, b); });
}

// The power of two that is at most `magnitude`, within limits that keep its reciprocal normal.
__device__ inline float PowerBelow(float magnitude) {
  return __uint_as_float(__float_as_uint(fminf(fmaxf(magnitude, 0x1p-100f), 0x1p120f)) &
                         0x7f800000);
}

// One warp's softmax. A quad of lanes follows each query, and each lane 4 of a tile's 16 keys.
template <typename T, int kDim>
class TileWarp {
 public:
  static constexpr bool kScaled = sizeof(T) == 1;
  static constexpr int kTiles = 128 * 2 / (kDim * sizeof(T)) > 1 ? 2 : 1;  // In flight at a time.
  static constexpr int kStep = kTiles * kTileKeys;
  using Operand = std::conditional_t<kScaled, Half, T>;

  __device__ TileWarp(const AttentionArgs& args, Query query, KeyRange visible)
      : args_(args), query_(query), low_(visible.low), high_(visible.high) {
    const int64_t head = args.VectorIndex(query.head / int(args.group), 0);
    keys_ = args.key.Row<T>(query.row, head * args.key_dim + 8 * InQuad());
    values_ = args.value.Row<T>(query.row, head * args.value_dim + 8 * Quad());
    if constexpr (kScaled) {
      key_scales_ = args.key_scale.Row<float>(query.row, head);
      value_scales_ = args.value_scale.Row<float>(query.row, head);
    }
    LoadQuery();
  }

  __device__ void Step(const Candidates& candidates, uint32_t start) {
    Octet<T> keys[2 * kTiles][kDim / 32], values[4 * kTiles][kDim / 64];
    int positions[4 * kTiles];
    float key_scales[4 * kTiles], value_scales[4 * kTiles];
#pragma unroll
    for (int j = 0; j < 2 * kTiles; ++j) {
      const int key = candidates.Key(start + 8 * j + Quad());
      LoadVector<32>(keys_, key, args_.key_dim, 8 * InQuad(), keys[j]);
    }
#pragma unroll
    for (int j = 0; j < 4 * kTiles; ++j) {
      positions[j] = candidates.Key(start + j / 2 * 8 + 2 * InQuad() + j % 2);
      LoadVector<64>(values_, positions[j], args_.value_dim, 8 * Quad(), values[j]);
      key_scales[j] = kScaled && positions[j] >= 0 ? key_scales_[positions[j]] : 1;
      value_scales[j] = kScaled && positions[j] >= 0 ? value_scales_[positions[j]] : 0;
    }

    float weights[4 * kTiles];
#pragma unroll
    for (int j = 0; j < 2 * kTiles; ++j) {
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        const Octet<T>& octet = keys[j][i / 2];
        Mma<Operand>(dots, query_parts_[i], octet.Pair(i % 2 * 2), octet.Pair(i % 2 * 2 + 1));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // An infinite key times the low part, which may be 0 or of the other sign, would give NaN.
        const float dot = isinf(dots[i]) ? dots[i] : dots[i] + dots[2 + i];
        weights[2 * j + i] = dot * (scale_ * key_scales[2 * j + i]);
      }
    }
    Weigh(positions, value_scales, weights);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) AddValues(weights + 4 * tile, values + 4 * tile);
  }

  __device__ void Finish(Softmax* softmaxes, float (*sums)[kDim + 4]) const {
    const float total = WarpSum<4>(softmax_.total);
    if (InQuad() == 0) softmaxes[Quad()] = {softmax_.peak, total};
    float units[2] = {1, 1};
    if constexpr (kScaled) OfSummedQueries(Unit(), units);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int dim = i / 4 * 64 + 8 * Quad() + i % 4 * 2 + e / 2;
        sums[2 * InQuad() + e % 2][dim] = sums_[i][e] * (units[e % 2] / kHeadroom);
      }
    }
  }

 private:
  // Moves numbers near 1 up, clear of float16's subnormals.
  static constexpr float kHeadroom = std::is_same_v<Operand, Half> ? 4096 : 1;

  // A query's high parts are row Quad() of the left operand, and its low parts 8 rows further on.
  __device__ void LoadQuery() {
    float items[kDim / 32][8] = {}, largest = 0;
    (Floats{args_.query.data, args_.query.dtype} + query_.Number(args_) * args_.key_dim)
        .Typed([&](auto* q) {
#pragma unroll
          for (int i = 0; i < kDim / 32; ++i) {
            const int dim = 32 * i + 8 * InQuad();
            if (dim < args_.key_dim) LoadFloats<8>(q + dim, items[i]);
          }
        });
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) largest = fmaxf(largest, fabsf(items[i / 8][i % 8]));
    const float unit = PowerBelow(QuadMax(largest)) / kHeadroom, inverse = 1 / unit;
    scale_ = args_.scale * unit;
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const float* pair = &items[i / 4][i % 4 * 2];
      uint32_t* parts = &query_parts_[i / 2][i % 2 * 2];
      SplitPair<Operand>(pair[0] * inverse, pair[1] * inverse, parts[0], parts[1]);
    }
  }

  template <int kSpacing>
  __device__ void LoadVector(const T* first, int key, int size, int dim, Octet<T>* octets) const {
    const T* vector = first + int64_t{key} * int(args_.token_stride() * size);
#pragma unroll
    for (int i = 0; i < kDim / kSpacing; ++i) {
      if (key >= 0 && dim + i * kSpacing < size) octets[i].Load(vector + i * kSpacing);
    }
  }

  // Turns scaled dot products into weights, and rescales the sums so far to match.
  __device__ void Weigh(const int* positions, const float* value_scales, float* weights) {
    constexpr int kCount = 4 * kTiles;
    const auto sees = [&](int j) { return positions[j] >= low_ && positions[j] < high_; };
    if (args_.softcap > 0 || args_.bias || args_.mask) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        if (sees(j)) weights[j] = query_.Score(args_, positions[j], weights[j]);
      }
    }
    float peak = softmax_.peak;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      weights[j] = sees(j) ? weights[j] : -INFINITY;
      peak = fmaxf(peak, weights[j]);
    }
    peak = QuadMax(peak);
    float decay = __expf(softmax_.peak - Origin(peak)), factor = kHeadroom;
    softmax_ = {peak, softmax_.total * decay};
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      weights[j] = __expf(weights[j] - Origin(peak));
      softmax_.total += weights[j];
      if constexpr (kScaled) weights[j] *= value_scales[j];
    }
    if constexpr (kScaled) {
      // Weights times scales must fit float16, so a query's sums are in units of its largest.
      const float decayed_unit = decay * Unit();
      largest_ *= decay;
#pragma unroll
      for (int j = 0; j < kCount; ++j) largest_ = fmaxf(largest_, weights[j]);
      largest_ = QuadMax(largest_);
      const float inverse = __frcp_rn(Unit());
      decay = decayed_unit * inverse;
      factor *= inverse;
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) weights[j] *= factor;
    OfSummedQueries(decay, decays_);
  }

  __device__ float Unit() const { return kScaled ? PowerBelow(largest_) : 1; }

  // A lane's sums are of two other queries than the one that its quad follows.
  __device__ static void OfSummedQueries(float of_own_query, float* both) {
    both[0] = Shuffle(of_own_query, 8 * InQuad());
    both[1] = Shuffle(of_own_query, 8 * InQuad() + 4);
  }

  // sums^T = values^T * weights^T, for which the weights are already in the right lanes.
  __device__ void AddValues(const float* weights, const Octet<T> (*values)[kDim / 64]) {
    uint32_t high[2], low[2];
    SplitPair<Operand>(weights[0], weights[1], high[0], low[0]);
    SplitPair<Operand>(weights[2], weights[3], high[1], low[1]);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      uint32_t channels[4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t even = values[2 * half][i / 4].Pair(i % 4);
        const uint32_t odd = values[2 * half + 1][i / 4].Pair(i % 4);
        channels[2 * half] = __byte_perm(even, odd, 0x5410);
        channels[2 * half + 1] = __byte_perm(even, odd, 0x7632);
      }
      float added[4] = {};  // Tensor cores truncate their sums, so long ones are kept outside.
      Mma<Operand>(added, channels, low[0], low[1]);
      Mma<Operand>(added, channels, high[0], high[1]);
#pragma unroll
      for (int e = 0; e < 4; ++e) sums_[i][e] = fmaf(sums_[i][e], decays_[e % 2], added[e]);
    }
    decays_[0] = decays_[1] = 1;
  }

  const AttentionArgs& args_;
  const Query query_;
  const int low_, high_;
  const T *keys_, *values_;
  const float *key_scales_ = nullptr, *value_scales_ = nullptr;
  uint32_t query_parts_[kDim / 16][4];
  float scale_, largest_ = 0, decays_[2];
  Softmax softmax_ = {-INFINITY, 0};
  float sums_[kDim / 16][4] = {};
};

// The queries of one KV head, counted by token and then by head, are cut into runs that read the
// same keys, and those into tiles.
struct Tiling {
  uint32_t run, tiles_per_run, tiles;

  explicit Tiling(const AttentionArgs& args)
      : run(args.indices ? args.group : args.group * args.queries),
        tiles_per_run(CeilDiv(run, kTileQueries)),
        tiles(tiles_per_run * (args.indices ? args.queries : 1)) {}
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kTileWarps* kWarp, kTileBlocksEach)
    AttendTiles(const __grid_constant__ AttentionArgs args, Partials partials, Tiling tiling) {
  __shared__ Softmax softmaxes[kTileWarps][kTileQueries];
  __shared__ float sums[kTileWarps][kTileQueries][kDim + 4];
  // KV heads vary fastest, since their tokens may be interleaved in memory.
  const uint32_t kv_heads = args.kv_heads, group = args.group;
  const uint32_t kv_head = blockIdx.x % kv_heads, block = blockIdx.x / kv_heads;
  const uint32_t split = block % partials.splits, tile = block / partials.splits % tiling.tiles;
  const uint32_t row = block / partials.splits / tiling.tiles;
  const uint32_t in_run = tile % tiling.tiles_per_run * kTileQueries;
  const int count = Min<int>(kTileQueries, tiling.run - in_run);
  const auto query_at = [&](int i) {
    const uint32_t place = tile / tiling.tiles_per_run * tiling.run + in_run + Min(i, count - 1);
    return Query{row, int(place / group), int(kv_head * group + place % group)};
  };

  const Query query = query_at(Quad());
  const KeyRange visible = args.Visible(args.Lengths(row), query.token);
  const bool blind = visible.low >= visible.high;
  const int low = -WarpMax(blind ? -INT_MAX : -int(visible.low));
  const int high = WarpMax(blind ? 0 : int(visible.high));
  TileWarp<T, kDim> warp(args, query, visible);
  const Candidates candidates(args, query, low, high, split, partials.splits, warp.kStep);
  for (uint32_t start = candidates.begin + Warp() * warp.kStep; start < candidates.end;
       start += kTileWarps * warp.kStep) {
    warp.Step(candidates, start);
  }
  warp.Finish(softmaxes[Warp()], sums[Warp()]);
  __syncthreads();

  for (int i = Warp(); i < count; i += kTileWarps) {
    Softmax all = {-INFINITY, 0};
    float weights[kTileWarps];
#pragma unroll
    for (int w = 0; w < kTileWarps; ++w) all.peak = fmaxf(all.peak, softmaxes[w][i].peak);
#pragma unroll
    for (int w = 0; w < kTileWarps; ++w) {
      weights[w] = __expf(softmaxes[w][i].peak - Origin(all.peak));
      all.total += weights[w] * softmaxes[w][i].total;
    }
    const int64_t number = query_at(i).Number(args);
    for (int dim = Lane(); dim < kDim; dim += kWarp) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kTileWarps; ++w) sum += weights[w] * sums[w][i][dim];
      partials.Store(args, number, split, dim, all, sum);
    }
  }
}

}  // namespace jaxops::gpu::attention
