// Tokens as the quantised products take them: rounded to int8, in chunks that share a scale.
#pragma once

#include "cpu/quant/lane_reader.h"
#include "cpu/simd/int8.h"

namespace jaxops {
namespace {

constexpr int kChunk = 32;

struct alignas(16) Chunk {
  int8_t values[kChunk];
  float scale;
  // For each run: what the format's zero code takes from its integer sum, or else the sum of its
  // scaled values, which the weight's offset multiplies.
  union {
    int32_t bias[2];
    float sum[2];
  };
};

// All that the multiplication, once the weights are unpacked, needs to know of a format.
template <typename Dot_, int kRun, bool kOffset>
struct Shape {
  using Dot = Dot_;
  static constexpr int kRuns = kChunk / kRun;
  static constexpr bool kHasOffset = kOffset;
};

template <typename Format>
using ShapeOf = Shape<ByteDotFor<Format::kMaxCode>, Format::kRun, Format::kHasOffset>;

// AVX2 multiplies codes of eight bits sooner in 16 bits, once a panel has widened them.
template <typename S>
constexpr bool kWidens = kVectorBytes == 32 && S::Dot::kCentre != 0;

struct WideChunk : Chunk {
  int16_t wide[kChunk];  // The even values, and then the odd ones.
};

template <typename S>
using ChunkOf = std::conditional_t<kWidens<S>, WideChunk, Chunk>;

template <int kRuns, typename AnyChunk>
void RoundToBytes(const float* x, int64_t width, int64_t chunks, int zero, AnyChunk* out) {
  constexpr int kVectors = kChunk / kLanes;
  for (int64_t c = 0; c < chunks; ++c, x += kChunk, width -= kChunk) {
    Floats values[kVectors];
    Ints largest = {};  // As bits, so that NaN wins and reaches the result.
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int count = Clamp(width - v * kLanes, 0, kLanes);
      values[v] = count == kLanes ? Load(x + v * kLanes)
                  : count         ? Load(x + v * kLanes, FirstLanes{count})
                                  : Floats{};
      largest = Max(largest, (Ints)Abs(values[v]));
    }
    const Floats limit = (Floats)Reduce(largest, [](Ints a, Ints b) { return Max(a, b); });
    const float inverse = limit[0] > 0x1p-120f ? 127 / limit[0] : 0;
    out[c].scale = limit[0] * (1.0f / 127);
    Ints sums[kRuns] = {};
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints rounded = Round(values[v] * inverse);
      StoreLowBytes(rounded, out[c].values + v * kLanes);
      sums[v * kRuns / kVectors] += rounded;
    }
    JAXOPS_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      if (zero) {
        out[c].bias[run] = -zero * static_cast<uint32_t>(Sum(sums[run]));
      } else {
        out[c].sum[run] = Sum(sums[run]) * out[c].scale;
      }
    }
  }
}

// Puts a chunk's values in the order in which LaneReader gives codes of this skew.
JAXOPS_INLINE void Rotate(Chunk& chunk, int skew) {
  using Piece = Vector<uint64_t, 16>;
  for (int8_t* values : {chunk.values, chunk.values + 16}) {
    const Piece x = LoadBits<Piece>(values);
    StoreBits(x << 8 * skew | Piece{x[1], x[0]} >> (64 - 8 * skew), values);
  }
}

// Puts a chunk's values in the order of a format's ZippedCodes.
JAXOPS_INLINE void Zip(Chunk& chunk) {
  for (int8_t* values : {chunk.values, chunk.values + 16}) {
    const auto pairs = LoadBits<Vector<int16_t, 16>>(values);
    StoreBits(Shuffle<[](int i) { return i / 2 + i % 2 * 4; }>(pairs, pairs), values);
  }
}

template <typename Format>
int64_t ChunksOf(int64_t width) {
  return RoundUp(width, Format::kBlockSize) / kChunk;
}

template <typename Format>
void Prepare(const float* x, int64_t width, void* out) {
  using S = ShapeOf<Format>;
  auto* const chunks = static_cast<ChunkOf<S>*>(out);
  const int64_t count = ChunksOf<Format>(width);
  RoundToBytes<S::kRuns>(x, width, count, Format::kZero, chunks);
  for (int64_t c = 0; c < count; ++c) {
    if (const int skew = SkewOf<Format>(c * kChunk / Format::kBlockSize)) Rotate(chunks[c], skew);
    if constexpr (Format::kGridEntries) Zip(chunks[c]);
    if constexpr (kWidens<S>) {
      StoreBits(EvenBytes(LoadBits<Uints>(chunks[c].values)), chunks[c].wide);
      StoreBits(OddBytes(LoadBits<Uints>(chunks[c].values)), chunks[c].wide + kChunk / 2);
    }
  }
}

}  // namespace
}  // namespace jaxops
