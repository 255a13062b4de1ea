// Products with quantised weights. Tokens are rounded to int8 in chunks of 32, each run of codes
// is multiplied as integers, and only its sum is scaled.
#include "cpu/ops/linear/product.h"
#include "cpu/quant/reader.h"

namespace jaxops {
namespace {

constexpr int kChunk = 32;
constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
constexpr int kTileTokens = kRegisters == 32 ? 6 : 4;
constexpr int64_t kStreamAhead = 2048;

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

template <typename Format>
JAXOPS_INLINE Uints CodesOf(const QuadReader<Format>& reader, int piece) {
  return Format::Codes(reader, piece) ^ (ShapeOf<Format>::Dot::kCentre * kEachByte);
}

// `share` is how many lanes will each add the bias or the sum. Every zero code divides by it.
template <int kRuns>
void RoundToBytes(const float* x, int64_t width, int64_t chunks, int zero, int share, Chunk* out) {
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
      StoreBits(__builtin_convertvector(rounded, Vector<int8_t, kLanes>),
                out[c].values + v * kLanes);
      sums[v * kRuns / kVectors] += rounded;
    }
    JAXOPS_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      if (zero) {
        out[c].bias[run] = -(zero / share) * static_cast<uint32_t>(Sum(sums[run]));
      } else {
        out[c].sum[run] = Sum(sums[run]) * out[c].scale * (1.0f / share);
      }
    }
  }
}

template <typename Format>
int64_t ChunksOf(int64_t width) {
  return RoundUp(width, Format::kBlockSize) / kChunk;
}

template <typename Format>
void Prepare(const float* x, int64_t width, bool streamed, void* out) {
  static_assert(Format::kZero % 4 == 0);
  RoundToBytes<ShapeOf<Format>::kRuns>(x, width, ChunksOf<Format>(width), Format::kZero,
                                       streamed ? 4 : 1, static_cast<Chunk*>(out));
}

// One token times kQuads rows, whose sums are left spread over their quads.
template <typename Format>
JAXOPS_INLINE Floats StreamRows(const Part& part, int64_t row) {
  using S = ShapeOf<Format>;
  constexpr int kPieces = Format::kRun / 16;
  const int64_t row_bytes = part.weight->row_bytes;
  const uint8_t* const first = part.rows + row * row_bytes;
  QuadReader<Format> reader(first, row_bytes, part.row_count - row, part.weight->grid);
  Prefetcher ahead(first, kQuads * row_bytes + kStreamAhead);
  const Chunk* x = reinterpret_cast<const Chunk*>(part.tokens);
  const Chunk* const end = x + ChunksOf<Format>(part.weight->width);
  Floats sums = {}, offsets = {};
  for (; x < end; x += Format::kBlockSize / kChunk, reader.NextBlock()) {
    ahead.Advance<kQuads * Format::kBlockBytes>();
    JAXOPS_UNROLL
    for (int run = 0; run < Format::kBlockSize / Format::kRun; ++run) {
      const Chunk& chunk = x[run / S::kRuns];
      const Ints bias = S::kHasOffset ? Ints{} : Splat(chunk.bias[run % S::kRuns]);
      typename S::Dot dot;
      dot.Start(bias);
      JAXOPS_UNROLL
      for (int step = 0; step < kPieces; ++step) {
        const int piece = run * kPieces + step;
        dot.Add(step, CodesOf(reader, piece), BroadcastQuad(chunk.values + piece % 2 * 16));
      }
      sums = MulAdd(ToFloats(dot.Total(kPieces, bias)), Format::Scale(reader, run) * chunk.scale,
                    sums);
      if constexpr (S::kHasOffset) {
        offsets = MulAdd(Format::Offset(reader, run), Splat(chunk.sum[run % S::kRuns]), offsets);
      }
    }
  }
  return S::kHasOffset ? sums + offsets : sums;
}

template <typename Format>
void Stream(const Part& part) {
  for (int64_t first = 0; first < part.row_count; first += kStreamRows) {
    const int64_t rows = std::min(kStreamRows, part.row_count - first);
    float sums[kStreamRows];
    for (int64_t row = 0; row < rows; row += kQuads) {
      const Floats quads = Reduce<4>(StreamRows<Format>(part, first + row),
                                     [](Floats a, Floats b) { return a + b; });
      JAXOPS_UNROLL
      for (int q = 0; q < kQuads; ++q) sums[row + q] = quads[4 * q];
    }
    part.sink.Put(0, 1, first, rows, sums, kStreamRows);
  }
}

// A chunk of kLanes rows, one in each lane: its codes four at a time, and each run's numbers.
template <typename S>
struct Packed {
  Uints codes[kChunk / 4];
  Floats scales[S::kRuns * (S::kHasOffset ? 2 : 1)];  // The offsets follow the scales.
};

// Fills every kPanelVectors-th entry of `panel`.
template <typename Format>
void Pack(const Part& part, int64_t first_row, Packed<ShapeOf<Format>>* panel, Prefetcher& next) {
  using S = ShapeOf<Format>;
  constexpr int kChunks = Format::kBlockSize / kChunk;
  const int64_t row_bytes = part.weight->row_bytes;
  // Quad q of reader r has row 4q + r, which a transpose within quads brings to its own lane.
  const auto reader_of = [&](int64_t r) {
    const int64_t row = std::min(first_row + r, part.row_count - 1);
    return QuadReader<Format>(part.rows + row * row_bytes, 4 * row_bytes,
                              CeilDiv(part.row_count - row, 4), part.weight->grid);
  };
  QuadReader<Format> readers[] = {reader_of(0), reader_of(1), reader_of(2), reader_of(3)};
  const Ints lane = Iota() & 3;
  for (int64_t blocks = row_bytes / Format::kBlockBytes; blocks > 0; --blocks) {
    next.Advance<kLanes * Format::kBlockBytes * 2 / 3>();
    Packed<S> unpacked[kChunks] = {};
    for (int r = 0; r < 4; ++r) {
      JAXOPS_UNROLL
      for (int c = 0; c < kChunks; ++c) {
        unpacked[c].codes[r] = CodesOf(readers[r], 2 * c);
        unpacked[c].codes[4 + r] = CodesOf(readers[r], 2 * c + 1);
        JAXOPS_UNROLL
        for (int run = 0; run < S::kRuns; ++run) {
          Floats* scale = unpacked[c].scales + run;
          *scale = lane == r ? Format::Scale(readers[r], c * S::kRuns + run) : *scale;
          if constexpr (S::kHasOffset) {
            Floats* offset = scale + S::kRuns;
            *offset = lane == r ? Format::Offset(readers[r], c * S::kRuns + run) : *offset;
          }
        }
      }
      readers[r].NextBlock();
    }
    for (Packed<S>& chunk : unpacked) {
      TransposeQuads(chunk.codes[0], chunk.codes[1], chunk.codes[2], chunk.codes[3]);
      TransposeQuads(chunk.codes[4], chunk.codes[5], chunk.codes[6], chunk.codes[7]);
      *panel = chunk;
      panel += kPanelVectors;
    }
  }
}

// Sets out[token * kPanelRows + row].
template <typename S, int kTokens>
[[gnu::noinline]] void Tile(const Packed<S>* panel, const Chunk* x, int64_t chunks, float* out,
                            Prefetcher& next, const Prefetcher& end) {
  constexpr int kSteps = kChunk / 4 / S::kRuns;
  Floats sums[kTokens][kPanelVectors] = {};
  for (const Chunk* const last = x + chunks; x < last; ++x, panel += kPanelVectors) {
    next.AdvanceTowards<384>(end);
    JAXOPS_UNROLL
    for (int run = 0; run < S::kRuns; ++run) {
      const auto bias = [&](int t) {
        return S::kHasOffset ? Ints{} : Splat(x[t * chunks].bias[run]);
      };
      typename S::Dot dots[kTokens][kPanelVectors];
      JAXOPS_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        JAXOPS_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) dots[t][v].Start(bias(t));
      }
      JAXOPS_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int k = run * kSteps + step;
        JAXOPS_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const Uints values = BroadcastLane(x[t * chunks].values + 4 * k);
          JAXOPS_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) dots[t][v].Add(step, panel[v].codes[k], values);
        }
      }
      JAXOPS_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Chunk& chunk = x[t * chunks];
        JAXOPS_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const Floats total = ToFloats(dots[t][v].Total(kSteps, bias(t)));
          sums[t][v] = MulAdd(total, panel[v].scales[run] * chunk.scale, sums[t][v]);
          if constexpr (S::kHasOffset) {
            sums[t][v] = MulAdd(panel[v].scales[S::kRuns + run], Splat(chunk.sum[run]), sums[t][v]);
          }
        }
      }
    }
  }
  JAXOPS_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    JAXOPS_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) Store(sums[t][v], out + t * kPanelRows + v * kLanes);
  }
}

template <typename S>
[[gnu::noinline]] void MultiplyPanels(const Part& part,
                                      void (*pack)(const Part&, int64_t, Packed<S>*, Prefetcher&)) {
  const int64_t chunks = part.token_bytes / sizeof(Chunk);
  const int64_t panel_bytes = kPanelRows * part.weight->row_bytes;
  const Chunk* const x = reinterpret_cast<const Chunk*>(part.tokens);
  const Scratch<Packed<S>> panel(chunks * kPanelVectors);
  for (int64_t row = 0; row < part.row_count; row += kPanelRows) {
    const uint8_t* const rows = part.rows + row * part.weight->row_bytes;
    Prefetcher next(rows, panel_bytes), end(rows, 2 * panel_bytes);
    for (int v = 0; v < kPanelVectors; ++v) pack(part, row + v * kLanes, panel + v, next);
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
            .streamed_tokens = 1,
            .panel_rows = kPanelRows,
            .prepare = Prepare<Format>,
            .stream = Stream<Format>,
            .panels = [](const Part& part) { MultiplyPanels(part, Pack<Format>); }};
  });
}

}  // namespace jaxops
