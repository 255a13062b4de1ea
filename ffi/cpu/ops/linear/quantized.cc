// Products with quantised weights. Tokens are rounded to int8 in chunks of 32, each run of codes
// is multiplied as integers, and only its sum is scaled.
#include <numeric>

#include "cpu/ops/linear/bands.h"
#include "cpu/simd/int8.h"

namespace jaxops {
namespace {

constexpr int kChunk = 32;
constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
constexpr int kTileTokens = kVectorBytes == 64 ? 6 : 4;
constexpr int kStreamedTokens = 16;
constexpr int64_t kStreamAhead = 4096;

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

template <int kRuns>
void RoundToBytes(const float* x, int64_t width, int64_t chunks, int zero, Chunk* out) {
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

template <typename Format>
int64_t ChunksOf(int64_t width) {
  return RoundUp(width, Format::kBlockSize) / kChunk;
}

template <typename Format>
void Prepare(const float* x, int64_t width, void* out) {
  Chunk* const chunks = static_cast<Chunk*>(out);
  const int64_t count = ChunksOf<Format>(width);
  RoundToBytes<ShapeOf<Format>::kRuns>(x, width, count, Format::kZero, chunks);
  for (int64_t c = 0; c < count; ++c) {
    if (const int skew = SkewOf<Format>(c * kChunk / Format::kBlockSize)) Rotate(chunks[c], skew);
  }
}

// A chunk of kLanes rows, one in each lane: its codes four at a time, and each run's numbers.
template <typename S>
struct Unpacked {
  Uints codes[kChunk / 4];
  Floats scales[S::kRuns * (S::kHasOffset ? 2 : 1)];  // The offsets follow the scales.
};

template <typename Format>
JAXOPS_INLINE void Unpack(const uint8_t* words, int block, int chunk, const uint8_t* grid,
                          Unpacked<ShapeOf<Format>>& out) {
  using S = ShapeOf<Format>;
  const int start = block * Format::kBlockBytes, skew = SkewOf<Format>(block);
  JAXOPS_UNROLL
  for (int k = 0; k < kChunk / 4; ++k) {
    const LaneReader reader(words, start, skew, k % 4, grid);
    out.codes[k] = Format::Codes(reader, 2 * chunk + k / 4) ^ (S::Dot::kCentre * kEachByte);
  }
  const LaneReader reader(words, start, skew, 0, grid);
  JAXOPS_UNROLL
  for (int run = 0; run < S::kRuns; ++run) {
    out.scales[run] = Format::Scale(reader, chunk * S::kRuns + run);
    if constexpr (S::kHasOffset)
      out.scales[S::kRuns + run] = Format::Offset(reader, chunk * S::kRuns + run);
  }
}

// Calls `use(unpacked)` for each chunk of kLanes rows in turn. The rows that follow are prefetched
// meanwhile, half while transposing, if that is needed, and the rest while unpacking, so that
// memory is never idle.
template <typename Format, typename Use>
JAXOPS_INLINE void ForEachChunk(const Part& part, int64_t first_row, Use use) {
  // A group of blocks, and a slice of groups, start on a word: all offsets are then constants.
  constexpr int kBytes = Format::kBlockBytes, kChunks = Format::kBlockSize / kChunk;
  constexpr int kGroup = 4 / std::gcd(kBytes, 4), kSliceBytes = 16 / kChunks * kBytes;
  static_assert(kSliceBytes % (kGroup * kBytes) == 0);
  const int64_t row_bytes = part.weight->row_bytes;
  const uint8_t* const grid = part.weight->grid;
  const bool banded = part.weight->banded;
  Prefetcher next(part.rows + first_row * row_bytes,
                  (banded ? kBandRows - kLanes : kLanes) * row_bytes + kStreamAhead);
  alignas(64) uint8_t words[RoundUp(kSliceBytes, kWindow) * kBandRows];
  for (int64_t first = 0; first < row_bytes; first += kSliceBytes) {
    const int64_t count = std::min<int64_t>(kSliceBytes, row_bytes - first);
    if (!banded) TransposeRows(part, first_row, first, count, words, next);
    const uint8_t* group = banded ? BandedRows(part, first_row) + first * kBandRows : words;
    for (int64_t left = count; left > 0;
         left -= kGroup * kBytes, group += kGroup * kBytes * kBandRows) {
      JAXOPS_UNROLL
      for (int i = 0; i < kGroup * kChunks; ++i) {
        if (i / kChunks * kBytes >= left) break;
        next.Advance<kLanes * kBytes / kChunks / 2>();
        if (banded) next.Advance<kLanes * kBytes / kChunks / 2>();
        Unpacked<ShapeOf<Format>> unpacked;
        Unpack<Format>(group, i / kChunks, i % kChunks, grid, unpacked);
        use(unpacked);
      }
    }
  }
}

// Scales the integer products of one run, and adds them to `sum`.
template <typename S>
JAXOPS_INLINE void AddRun(Ints products, const Unpacked<S>& weights, const Chunk& x, int run,
                          Floats& sum) {
  sum = MulAdd(ToFloats(products), weights.scales[run] * x.scale, sum);
  if constexpr (S::kHasOffset) sum = MulAdd(weights.scales[S::kRuns + run], Splat(x.sum[run]), sum);
}

// Adds one chunk's products to the sums of tokens whose chunks are `stride` apart.
template <typename S, int kTokens, int kVectors>
JAXOPS_INLINE void AddChunk(const Unpacked<S>* weights, const Chunk* x, int64_t stride,
                            Floats (&sums)[kTokens][kVectors]) {
  constexpr int kSteps = kChunk / 4 / S::kRuns;
  JAXOPS_UNROLL
  for (int run = 0; run < S::kRuns; ++run) {
    const auto bias = [&](int t) {
      return S::kHasOffset ? Ints{} : Splat(x[t * stride].bias[run]);
    };
    typename S::Dot dots[kTokens][kVectors];
    JAXOPS_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) dots[t][v].Start(bias(t));
    }
    JAXOPS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int k = run * kSteps + step;
      JAXOPS_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const int8_t* const values = x[t * stride].values + run * kChunk / S::kRuns;
        JAXOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) dots[t][v].Add(step, weights[v].codes[k], values);
      }
    }
    JAXOPS_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        AddRun(dots[t][v].Total(kSteps, bias(t)), weights[v], x[t * stride], run, sums[t][v]);
      }
    }
  }
}

#if defined(JAXOPS_HAS_BYTE_MATRICES)
// A chunk as a panel holds it. Rearranging its codes pays only if many tokens pass it.
template <typename S>
struct Packed : Unpacked<S> {
  JAXOPS_INLINE Packed(const Unpacked<S>& chunk) : Unpacked<S>(chunk) {
    JAXOPS_UNROLL
    for (int k = 0; k < kChunk / 4; k += 2) ToByteMatrices(this->codes[k], this->codes[k + 1]);
  }
};

// Takes tokens in pairs. An odd one is paired with itself.
template <typename S, int kTokens, int kVectors>
JAXOPS_INLINE void AddChunk(const Packed<S>* weights, const Chunk* x, int64_t stride,
                            Floats (&sums)[kTokens][kVectors]) {
  constexpr int kSteps = kChunk / 4 / S::kRuns;
  JAXOPS_UNROLL
  for (int run = 0; run < S::kRuns; ++run) {
    const auto bias = [&](const Chunk& chunk) {
      return S::kHasOffset || S::Dot::kCentre ? Ints{} : Splat(chunk.bias[run]);
    };
    JAXOPS_UNROLL
    for (int t = 0; t < kTokens; t += 2) {
      const Chunk &first = x[t * stride], &second = x[std::min(t + 1, kTokens - 1) * stride];
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        ByteMatrixDot dot;
        dot.Start(bias(first), bias(second));
        JAXOPS_UNROLL
        for (int k = run * kSteps; k < (run + 1) * kSteps; k += 2) {
          dot.Add(k, weights[v].codes + k, first.values, second.values);
        }
        AddRun(dot.Total(0), weights[v], first, run, sums[t][v]);
        if (t + 1 < kTokens) AddRun(dot.Total(1), weights[v], second, run, sums[t + 1][v]);
      }
    }
  }
}
#else
template <typename S>
using Packed = Unpacked<S>;
#endif

// A chunk of weights stays in registers while each token passes it. With room for only one, its
// sum stays in a register too, and what the chunks of a block share is decoded once.
template <typename Format, int kRoom>
[[gnu::noinline]] void StreamUpTo(const Part& part) {
  const int64_t chunks = part.token_bytes / sizeof(Chunk);
  const int64_t tokens = kRoom == 1 ? 1 : part.token_count;
  for (int64_t row = 0; row < part.row_count; row += kLanes) {
    Floats sums[kRoom][1][1];
    for (int64_t t = 0; t < tokens; ++t) sums[t][0][0] = Floats{};
    const Chunk* x = reinterpret_cast<const Chunk*>(part.tokens);
    ForEachChunk<Format>(part, row, [&](const auto& unpacked) __attribute__((always_inline)) {
      for (int64_t t = 0; t < tokens; ++t) AddChunk(&unpacked, x + t * chunks, 0, sums[t]);
      ++x;
    });
    alignas(Floats) float out[kRoom * kLanes];  // A copy, or the sums could not leave memory.
    for (int64_t t = 0; t < tokens; ++t) Store(sums[t][0][0], out + t * kLanes);
    part.sink.Put(0, tokens, row, std::min<int64_t>(kLanes, part.row_count - row), out, kLanes);
  }
}

template <typename Format>
void Stream(const Part& part) {
  (part.token_count == 1 ? StreamUpTo<Format, 1> : StreamUpTo<Format, kStreamedTokens>)(part);
}

// Fills every kPanelVectors-th entry of `panel`.
template <typename Format>
void Pack(const Part& part, int64_t first_row, Packed<ShapeOf<Format>>* panel) {
  ForEachChunk<Format>(part, first_row, [&](const auto& unpacked) __attribute__((always_inline)) {
    *panel = unpacked;
    panel += kPanelVectors;
  });
}

// Sets out[token * kPanelRows + row].
template <typename S, int kTokens>
[[gnu::noinline]] void Tile(const Packed<S>* panel, const Chunk* x, int64_t chunks, float* out,
                            Prefetcher& next, const Prefetcher& end) {
  Floats sums[kTokens][kPanelVectors] = {};
  for (const Chunk* const last = x + chunks; x < last; ++x, panel += kPanelVectors) {
    next.AdvanceTowards<384>(end);
    AddChunk(panel, x, chunks, sums);
  }
  JAXOPS_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    JAXOPS_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) Store(sums[t][v], out + t * kPanelRows + v * kLanes);
  }
}

template <typename S>
[[gnu::noinline]] void MultiplyPanels(const Part& part,
                                      void (*pack)(const Part&, int64_t, Packed<S>*)) {
  const int64_t chunks = part.token_bytes / sizeof(Chunk);
  const int64_t panel_bytes = kPanelRows * part.weight->row_bytes;
  const Chunk* const x = reinterpret_cast<const Chunk*>(part.tokens);
  const Scratch<Packed<S>> panel(chunks * kPanelVectors);
  for (int64_t row = 0; row < part.row_count; row += kPanelRows) {
    const uint8_t* const rows = part.rows + row * part.weight->row_bytes;
    Prefetcher next(rows, panel_bytes), end(rows, 2 * panel_bytes);
    for (int v = 0; v < kPanelVectors; ++v) pack(part, row + v * kLanes, panel + v);
    for (int64_t token = 0; token < part.token_count;) {
      // Of the short tiles only some are compiled.
      const int64_t left = part.token_count - token;
      const int64_t tokens = left >= kTileTokens ? kTileTokens : left >= 4 ? 4 : left >= 2 ? 2 : 1;
      const auto tile = tokens == kTileTokens ? Tile<S, kTileTokens>
                        : tokens == 4         ? Tile<S, 4>
                        : tokens == 2         ? Tile<S, 2>
                                              : Tile<S, 1>;
      alignas(Floats) float sums[kTileTokens * kPanelRows];
      tile(panel, x + token * chunks, chunks, sums, next, end);
      part.sink.Put(token, tokens, row, std::min<int64_t>(kPanelRows, part.row_count - row), sums,
                    kPanelRows);
      token += tokens;
    }
  }
}

}  // namespace

Product QuantizedProduct(std::string_view format, int64_t width) {
  return WithFormat(format, [&]<typename Format>(Format) -> Product {
    return {.token_bytes = ChunksOf<Format>(width) * static_cast<int64_t>(sizeof(Chunk)),
            .streamed_tokens = kStreamedTokens,
            .panel_rows = kPanelRows,
            .prepare = Prepare<Format>,
            .stream = Stream<Format>,
            .panels = [](const Part& part) { MultiplyPanels(part, Pack<Format>); }};
  });
}

}  // namespace jaxops
