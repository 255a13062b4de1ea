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
  // For each run: what the format's zero code takes from its integer sum (for a ShortDot, from each
  // half), or else the sum of its scaled values, which the weight's offset multiplies.
  union {
    int32_t bias[2];
    float sum[2];
  };
};

// All that the multiplication, once the weights are unpacked, needs to know of a format.
template <typename Dot_, int kRun, int kOffsets_, bool kMultiples>
struct Shape {
  using Dot = Dot_;
  static constexpr int kRuns = kChunk / kRun, kOffsets = kOffsets_;
  static constexpr bool kHasOffset = kOffsets > 0;
  // Widening a run's sum then multiplies it for nothing, and only the chunk's sum is scaled.
  static constexpr bool kHasMultiples = kMultiples;
  static constexpr int kScales = kHasMultiples ? 1 : kRuns;
};

#if defined(JAXOPS_HAS_SHORT_DOT)
// Whether half of a run's products, less the zero code's, always fit in 16 bits.
template <typename Format, int kRun = Format::kRun>
constexpr bool kSumsInShorts =
    std::max(Format::kZero, Format::kMaxCode - Format::kZero) * 127 * kRun / 2 <= INT16_MAX;

template <typename Format>
using DotOf = std::conditional_t<kSumsInShorts<Format>, ShortDot, ByteDotFor<Format::kMaxCode>>;
#else
template <typename Format, int kRun = 0>
constexpr bool kSumsInShorts = false;

template <typename Format>
using DotOf = ByteDotFor<Format::kMaxCode>;
#endif

template <typename Format>
concept HasMultiples = requires(LaneReader reader) { Format::Multiples(reader, 0); };

// Where codes of any size cost the same, panels *fold* each run's multiple into its codes, if the
// products fit in a byte. A chunk is then one run, whose zero code is kFoldedZero.
#if defined(JAXOPS_HAS_BYTE_DOT)
template <typename Format>
constexpr bool kFolds = HasMultiples<Format> && Format::kMaxCode < 8;
#else
template <typename Format>
constexpr bool kFolds = false;
#endif
template <typename Format>
constexpr int kFoldedZero = Format::kZero ? 127 : 0;  // Q3_K's products lie in [-124, 128].

template <typename Format, int kRun, bool kMultiples>
using ShapeWith =
    Shape<DotOf<Format>, kRun, Format::kHasOffset ? kChunk / Format::kRun : 0, kMultiples>;

template <typename Format>
using ShapeOf = ShapeWith<Format, Format::kRun,
                          kFolds<Format> || (kSumsInShorts<Format> && HasMultiples<Format>)>;

// Panels *merge* a chunk's two runs if they can: the low half of each lane sums the first and the
// high half the second, so that one instruction widens both, each with its multiple.
template <typename Format>
constexpr bool kMerges =
    HasMultiples<Format> && !Format::kHasOffset && kSumsInShorts<Format, kChunk>;

template <typename Format>
using PanelShapeOf =
    std::conditional_t<kMerges<Format> || kFolds<Format>,
                       ShapeWith<Format, kChunk, kMerges<Format>>, ShapeOf<Format>>;

// AVX2 multiplies codes of eight bits sooner in 16 bits, once a panel has widened them.
template <typename S>
constexpr bool kWidens = kVectorBytes == 32 && S::Dot::kCentre != 0;

struct WideChunk : Chunk {
  int16_t wide[kChunk];  // The even values, and then the odd ones.
};

template <typename S>
using ChunkOf = std::conditional_t<kWidens<S>, WideChunk, Chunk>;

template <typename AnyChunk>
void RoundToBytes(const float* x, int64_t width, int64_t chunks, AnyChunk* out) {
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
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v)
      StoreLowBytes(Round(values[v] * inverse), out[c].values + v * kLanes);
  }
}

// Sets each run's bias or sum, once the values are in their order.
template <typename Format>
JAXOPS_INLINE void SumRuns(Chunk& chunk) {
  using Pairs = Vector<int16_t, 16>;
  JAXOPS_UNROLL
  for (int run = 0; run < kChunk / Format::kRun; ++run) {
    Pairs sums = {};
    JAXOPS_UNROLL
    for (int i = 0; i < Format::kRun; i += 16) {
      const auto pairs = LoadBits<Pairs>(chunk.values + run * Format::kRun + i);
      sums += ((Pairs)((Vector<uint16_t, 16>)pairs << 8) >> 8) + (pairs >> 8);
    }
    sums += Shuffle<[](int i) { return i ^ 4; }>(sums, sums);
    sums += Shuffle<[](int i) { return i ^ 2; }>(sums, sums);
    if constexpr (Format::kHasOffset) {
      chunk.sum[run] = (sums[0] + sums[1]) * chunk.scale;
    } else if constexpr (kSumsInShorts<Format>) {
      chunk.bias[run] = ((Vector<int32_t, 16>)(sums * int16_t{-Format::kZero}))[0];
    } else {
      chunk.bias[run] = (sums[0] + sums[1]) * -Format::kZero;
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
  RoundToBytes(x, width, count, chunks);
  for (int64_t c = 0; c < count; ++c) {
    if (const int skew = SkewOf<Format>(c * kChunk / Format::kBlockSize)) Rotate(chunks[c], skew);
    if constexpr (Format::kGridEntries) Zip(chunks[c]);
    if constexpr (!S::Dot::kCentre) SumRuns<Format>(chunks[c]);
    if constexpr (kWidens<S>) {
      StoreBits(EvenBytes(LoadBits<Uints>(chunks[c].values)), chunks[c].wide);
      StoreBits(OddBytes(LoadBits<Uints>(chunks[c].values)), chunks[c].wide + kChunk / 2);
    }
  }
}

// Puts a prepared token in the order of merged runs.
template <typename Format>
void MergeRuns(void* token, int64_t width) {
  using Pairs = Vector<uint16_t, 16>;
  Chunk* const chunks = static_cast<Chunk*>(token);
  for (Chunk* chunk = chunks; chunk < chunks + ChunksOf<Format>(width); ++chunk) {
    const auto first = LoadBits<Pairs>(chunk->values), second = LoadBits<Pairs>(chunk->values + 16);
    StoreBits(Shuffle<[](int i) { return i / 2 + i % 2 * 8; }>(first, second), chunk->values);
    StoreBits(Shuffle<[](int i) { return i / 2 + i % 2 * 8 + 4; }>(first, second),
              chunk->values + 16);
    const auto whole = [](uint32_t halves) { return (halves + (halves >> 16)) & 0xFFFF; };
    chunk->bias[0] = whole(chunk->bias[0]) | whole(chunk->bias[1]) << 16;
  }
}

// Gives a prepared token the bias of folded codes.
template <typename Format>
void FoldBiases(void* token, int64_t width) {
  Chunk* const chunks = static_cast<Chunk*>(token);
  for (Chunk* chunk = chunks; chunk < chunks + ChunksOf<Format>(width); ++chunk) {
    chunk->bias[0] = (chunk->bias[0] + chunk->bias[1]) / Format::kZero * kFoldedZero<Format>;
  }
}

}  // namespace
}  // namespace jaxops
