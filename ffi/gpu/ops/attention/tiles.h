// Attention of 8 query heads to 16-bit or int8 keys, on tensor cores.
//
// A sum does not mind the order of its terms, so channels are dealt to lanes in whatever order lets
// keys and values go from global memory straight into operand registers, 8 neighbours at a time.
// Queries and weights enter as a high and a low part, which keeps nearly float32's precision.
#pragma once

#include "gpu/mma.h"
#include "gpu/ops/attention/softmax.h"
#include "gpu/ops/attention/tiling.h"

namespace jaxops::gpu::attention {

constexpr int kTileKeys = 16, kTileWarps = 4, kTileBlocksEach = 3;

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

  __device__ TileWarp(const AttentionArgs& args, Query query, Span visible, float scale,
                      const Scoring& scoring)
      : args_(args), scoring_(scoring), visible_(visible) {
    const int64_t head = args.VectorIndex(query.head / int(args.group), 0);
    keys_ = args.key.Row<T>(query.row, head * args.key_dim + 8 * InQuad());
    values_ = args.value.Row<T>(query.row, head * args.value_dim + 8 * Quad());
    if constexpr (kScaled) {
      key_scales_ = args.key_scale.Row<float>(query.row, head);
      value_scales_ = args.value_scale.Row<float>(query.row, head);
    }
    LoadQuery(query, scale);
  }

  // A lane's part of a step's keys and values.
  struct Tokens {
    Octet<T> keys[2 * kTiles][kDim / 32], values[4 * kTiles][kDim / 64];
    float key_scales[4 * kTiles], value_scales[4 * kTiles];
  };

  // Lane i gives the slot of the step's key i, and to `Add` its position.
  __device__ Tokens Load(int own_slot) const {
    // Shuffles among the loads would make each load wait for the one before.
    int key_slots[2 * kTiles], slots[4 * kTiles];
#pragma unroll
    for (int j = 0; j < 2 * kTiles; ++j) key_slots[j] = Shuffle(own_slot, 8 * j + Quad());
#pragma unroll
    for (int j = 0; j < 4 * kTiles; ++j) slots[j] = Shuffle(own_slot, KeyOfLane(j));
    Tokens tokens;
#pragma unroll
    for (int j = 0; j < 2 * kTiles; ++j) {
      LoadVector<32>(keys_, key_slots[j], args_.key_dim, 8 * InQuad(), tokens.keys[j]);
    }
#pragma unroll
    for (int j = 0; j < 4 * kTiles; ++j) {
      LoadVector<64>(values_, slots[j], args_.value_dim, 8 * Quad(), tokens.values[j]);
      tokens.key_scales[j] = kScaled && slots[j] >= 0 ? key_scales_[slots[j]] : 1;
      tokens.value_scales[j] = kScaled && slots[j] >= 0 ? value_scales_[slots[j]] : 0;
    }
    return tokens;
  }

  __device__ void Add(const Tokens& tokens, int own_position) {
    const auto& [keys, values, key_scales, value_scales] = tokens;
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
    Weigh(own_position, value_scales, weights);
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

  __device__ static int KeyOfLane(int j) { return j / 2 * 8 + 2 * InQuad() + j % 2; }

  // A query's high parts are row Quad() of the left operand, and its low parts 8 rows further on.
  __device__ void LoadQuery(const Query& query, float scale) {
    float items[kDim / 32][8] = {}, largest = 0;
    (Floats{args_.query.data, args_.query.dtype} + query.Number(args_) * args_.key_dim)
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
    scale_ = scale * unit;
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const float* pair = &items[i / 4][i % 4 * 2];
      uint32_t* parts = &query_parts_[i / 2][i % 2 * 2];
      SplitPair<Operand>(pair[0] * inverse, pair[1] * inverse, parts[0], parts[1]);
    }
  }

  template <int kSpacing>
  __device__ void LoadVector(const T* first, int slot, int size, int dim, Octet<T>* octets) const {
    const T* vector = first + uint64_t{uint32_t(slot)} * (uint32_t(args_.slot_stride) * size);
#pragma unroll
    for (int i = 0; i < kDim / kSpacing; ++i) {
      if (slot >= 0 && dim + i * kSpacing < size) octets[i].Load(vector + i * kSpacing);
    }
  }

  // Turns scaled dot products into weights, and rescales the sums so far to match.
  __device__ void Weigh(int own_position, const float* value_scales, float* weights) {
    constexpr int kCount = 4 * kTiles;
    int positions[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) positions[j] = Shuffle(own_position, KeyOfLane(j));
    const auto sees = [&](int j) { return visible_.Has(positions[j]); };
    if (scoring_.ChangesScores(args_)) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        if (sees(j)) weights[j] = scoring_.Score(args_, positions[j], weights[j]);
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
  const Scoring& scoring_;
  const Span visible_;
  const T *keys_, *values_;
  const float *key_scales_ = nullptr, *value_scales_ = nullptr;
  uint32_t query_parts_[kDim / 16][4];
  float scale_, largest_ = 0, decays_[2];
  Softmax softmax_ = {-INFINITY, 0};
  float sums_[kDim / 16][4] = {};
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kTileWarps* kWarp, kTileBlocksEach)
    AttendTiles(const __grid_constant__ AttentionArgs args, Partials partials, Tiling tiling) {
  constexpr int kStep = TileWarp<T, kDim>::kStep;
  __shared__ Softmax softmaxes[kTileWarps][kTileQueries];
  __shared__ float sums[kTileWarps][kTileQueries][kDim + 4];
  // These spare registers.
  __shared__ Query queries[kTileQueries];
  __shared__ Scoring scorings[kTileWarps][kTileQueries];
  __shared__ Candidates shares[kTileWarps];
  // KV heads vary fastest, since their tokens may be interleaved in memory.
  const uint32_t kv_heads = args.kv_heads, group = args.group;
  const uint32_t kv_head = blockIdx.x % kv_heads, block = blockIdx.x / kv_heads;
  const uint32_t split = block % partials.splits, row = block / partials.splits / tiling.tiles;
  const Tile tile = tiling.At(args, row, block / partials.splits % tiling.tiles);
  if (tile.count <= 0) return;
  const uint32_t place = tile.first + Min(Quad(), tile.count - 1);
  const Query query = {row, int(place / group), int(kv_head * group + place % group),
                       !tile.sequence.Has(place / group)};
  if (Warp() == 0 && InQuad() == 0) queries[Quad()] = query;
  const Scoring& scoring =
      Shared(Scoring::Of(args, tile.sequence, query), scorings[Warp()][Quad()], InQuad() == 0);
  const Span visible = Span::Of(tile.sequence.Visible(query.token));
  Span span = visible.OfWarp();
  if (args.key_segments && !args.indices) {
    span = scoring.segments.Narrow(span, threadIdx.x, kTileWarps * kWarp).OfBlock();
  }
  TileWarp<T, kDim> warp(args, query, visible, tile.sequence.scale, scoring);
  const Candidates& candidates =
      Shared(Candidates(args, tile.sequence, query, span, split, partials.splits, kStep),
             shares[Warp()], Lane() == 0);

  // A lane looks up one key of each step, a step ahead. That comes between `Load` and `Add`, since
  // within one stretch of code ptxas waits for the keys before it asks for the values.
  uint32_t start = candidates.begin + Warp() * kStep;
  const auto own = [&] { return start + Lane() % kStep; };
  for (int entry = candidates.Entry(args, own()); start < candidates.end;) {
    const int slot = candidates.Slot(args, scoring.segments, own(), entry);
    const int position = candidates.Position(args, own(), slot);
    const auto tokens = warp.Load(slot);
    start += kTileWarps * kStep;
    entry = candidates.Entry(args, own());
    if (Ballot(slot >= 0)) warp.Add(tokens, position);
  }
  warp.Finish(softmaxes[Warp()], sums[Warp()]);
  __syncthreads();

  for (int i = Warp(); i < tile.count; i += kTileWarps) {
    Softmax all = {-INFINITY, 0};
    float weights[kTileWarps];
#pragma unroll
    for (int w = 0; w < kTileWarps; ++w) all.peak = fmaxf(all.peak, softmaxes[w][i].peak);
#pragma unroll
    for (int w = 0; w < kTileWarps; ++w) {
      weights[w] = __expf(softmaxes[w][i].peak - Origin(all.peak));
      all.total += weights[w] * softmaxes[w][i].total;
    }
    float merged[kDim / kWarp] = {};
#pragma unroll
    for (int j = 0; j < kDim / kWarp; ++j) {
#pragma unroll
      for (int w = 0; w < kTileWarps; ++w) merged[j] += weights[w] * sums[w][i][j * kWarp + Lane()];
    }
    partials.Store(args, queries[i], split, Lane(), all, merged);
  }
}

}  // namespace jaxops::gpu::attention
