// Products with float32, bfloat16 and float16 weights.
//
// Streaming and panels add in one order, so a token's bits do not depend on how many come with it.
// A row is cut into blocks. In a block, each *strand* (every kLanes-th lane) is summed by itself,
// and the strands then as `Sum` adds lanes. The blocks' sums are added in turn.
#include <bit>

#include "cpu/ops/linear/product.h"
#include "cpu/simd/bytes.h"

namespace jaxops {
namespace {

constexpr int kRuns = 4;  // Of memory, that are streamed side by side.
constexpr int kStreamedTokens = kRegisters == 32 ? 6 : 3;
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2, kPanelRows = kPanelVectors * kLanes;
constexpr int kTileTokens = 6;
constexpr int64_t kBlockLanes = 1024;  // At most. A panel packs one block at a time.
constexpr int64_t kStreamAhead = 2048;

// The even blocks of a row of `lanes`.
struct Blocks {
  int64_t lanes, count, step;

  explicit Blocks(int64_t lanes)
      : lanes(lanes),
        count(std::max<int64_t>(CeilDiv(lanes, kBlockLanes), 1)),
        step(RoundUp(CeilDiv(lanes, count), kLanes)) {}

  int64_t SizeOf(int64_t block) const { return Clamp(lanes - block * step, 0, step); }
  // From one strand to the next in a token that is arranged for panels.
  int64_t pitch() const { return step / kLanes; }
  int64_t arranged_lanes() const { return count * step + kLanes; }  // The last store runs over.
};

// A lane holds one value, widened to float32.
struct Singles {
  static constexpr int kPerLane = 1;
  JAXOPS_INLINE static Floats Add(Floats sum, Floats w, Floats x) { return MulAdd(w, x, sum); }
  static void Prepare(const float* x, int64_t width, void* out) {
    Convert(x, width, static_cast<float*>(out));
  }
};

#if defined(JAXOPS_HAS_BF16_DOT)
// A lane holds two bfloat16 values, which are moved about as if they were one float32.
struct Pairs {
  static constexpr int kPerLane = 2;
  JAXOPS_INLINE static Floats Add(Floats sum, Floats w, Floats x) {
    return AddBFloat16Products(sum, w, x);
  }
  static void Prepare(const float* x, int64_t width, void* out) {
    Convert(x, width, static_cast<BFloat16*>(out));
  }
};
#endif

const float* Token(const Part& part, int64_t token) {
  return reinterpret_cast<const float*>(part.tokens + token * part.token_bytes);
}

// Rows past the part's last repeat it; their sums are dropped.
template <typename W>
const W* Row(const Part& part, int64_t row) {
  return reinterpret_cast<const W*>(part.rows +
                                    std::min(row, part.row_count - 1) * part.weight->row_bytes);
}

// Sets out[(token * kRuns + r) * kStreamRows] to the sum for row `first_row + r * spacing`.
template <typename W, typename Lane, int kTokens>
void StreamRows(const Part& part, const Blocks& blocks, int64_t first_row, int64_t spacing,
                int64_t first_token, float* out) {
  const W* rows[kRuns];
  const float* tokens[kTokens];
  JAXOPS_UNROLL
  for (int r = 0; r < kRuns; ++r) rows[r] = Row<W>(part, first_row + r * spacing);
  JAXOPS_UNROLL
  for (int t = 0; t < kTokens; ++t) tokens[t] = Token(part, first_token + t);
  for (int64_t block = 0; block < blocks.count; ++block) {
    Floats sums[kTokens][kRuns] = {};
    const auto add = [&](int64_t offset, auto lanes) __attribute__((always_inline)) {
      const int64_t i = block * blocks.step + offset;
      JAXOPS_UNROLL
      for (int r = 0; r < kRuns; ++r) {
        if (i * sizeof(W) % 64 == 0) Prefetcher(rows[r] + i, kStreamAhead).Advance<64>();
        const Floats w = Load(rows[r] + i, lanes);
        JAXOPS_UNROLL
        for (int t = 0; t < kTokens; ++t)
          sums[t][r] = Lane::Add(sums[t][r], w, Load(tokens[t] + i, lanes));
      }
    };
    ForEachVector(blocks.SizeOf(block), add);
    JAXOPS_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      JAXOPS_UNROLL
      for (int r = 0; r < kRuns; ++r) {
        float& total = out[(t * kRuns + r) * kStreamRows];
        total = (block ? total : 0) + Sum(sums[t][r]);
      }
    }
  }
}

// The rows that are summed together come from far apart, so that each continues its own run of
// memory. Neighbouring rows, read side by side, defeat the CPU's prefetcher.
template <typename W, typename Lane>
void Stream(const Part& part) {
  constexpr int64_t kTokenSums = kRuns * kStreamRows;
  const int64_t spacing = CeilDiv(part.row_count, kRuns);
  const Blocks blocks(part.weight->width / Lane::kPerLane);
  for (int64_t first = 0; first < spacing; first += kStreamRows) {
    const int64_t rows = std::min(kStreamRows, spacing - first);
    float sums[2 * kStreamedTokens * kTokenSums];
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t token = 0; token < part.token_count; token += kStreamedTokens) {
        WithConstant<kStreamedTokens>(part.token_count - token, [&](auto tokens) {
          StreamRows<W, Lane, tokens>(part, blocks, first + row, spacing, token,
                                      sums + token * kTokenSums + row);
        });
      }
    }
    for (int r = 0; r < kRuns; ++r) {
      const int64_t start = first + r * spacing;
      part.sink.Put(0, part.token_count, start, Clamp(part.row_count - start, 0, rows),
                    sums + r * kStreamRows, kTokenSums);
    }
  }
}

// Panels take the strands in the order that has `Sum` add neighbours: 0, 8, 4, 12, ... of 16.
JAXOPS_INLINE int PlaceOf(int strand) {
  constexpr int kReversedBits[] = {0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15};
  return kReversedBits[strand] * kLanes / 16;
}

// Puts each strand of a token in a run of its own, with zeros at the end.
template <typename Lane>
void Arrange(void* token, int64_t width) {
  const Blocks blocks(width / Lane::kPerLane);
  const int64_t pitch = blocks.pitch();
  alignas(Floats) float copy[kBlockLanes];
  float* const lanes = static_cast<float*>(token);
  for (int64_t block = 0; block < blocks.count; ++block) {
    float* const first = lanes + block * blocks.step;
    const int64_t size = blocks.SizeOf(block);
    ForEachVector(size, [&](int64_t i, auto lanes) { Store(Load(first + i, lanes), copy + i); });
    const Floats next = Load(first + blocks.step);
    // A strand's last store runs into the next strand, so the ends go first, and in order.
    for (int64_t k = RoundUp(pitch, kLanes) - kLanes; k >= 0; k -= kLanes) {
      Floats square[kLanes];
      JAXOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = (k + i) * kLanes < size ? Load(copy + (k + i) * kLanes) : Floats{};
      }
      Transpose(square);
      JAXOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) Store(square[PlaceOf(i)], first + i * pitch + k);
    }
    Store(next, first + blocks.step);
  }
}

// One block of kPanelRows rows, each in a lane of its own.
struct Panel {
  Floats* vectors;
  int64_t depth;  // The length of a strand.

  // A strand's length is made odd, so that those being packed do not share a cache set.
  static int64_t VectorsFor(int64_t depth) { return kLanes * (depth | 1) * kPanelVectors; }
  Floats* Strand(int place) const { return vectors + place * (depth | 1) * kPanelVectors; }
};

template <typename W>
void Pack(const Part& part, int64_t first_row, int64_t first_lane, int64_t size, Panel panel) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const W* rows[kLanes];
    for (int r = 0; r < kLanes; ++r)
      rows[r] = Row<W>(part, first_row + v * kLanes + r) + first_lane;
    ForEachVector(size, [&](uint64_t k, auto lanes) {
      Floats square[kLanes];
      JAXOPS_UNROLL
      for (int r = 0; r < kLanes; ++r) square[r] = Load(rows[r] + k, lanes);
      Transpose(square);
      JAXOPS_UNROLL
      for (int i = 0; i < kLanes; ++i)
        panel.Strand(PlaceOf(i))[k / kLanes * kPanelVectors + v] = square[i];
    });
  }
}

// Sets, or adds to, out[token * kPanelRows + row]. Tokens are `stride` apart, and strands `pitch`.
template <typename Lane, int kTokens>
[[gnu::noinline]] void Tile(Panel panel, const float* tokens, int64_t stride, int64_t pitch,
                            bool add, float* out, Prefetcher& next, const Prefetcher& end,
                            int64_t lines) {
  constexpr int kSums = kTokens * kPanelVectors, kLevels = std::countr_zero(unsigned{kLanes});
  Floats waiting[kLevels][kSums];  // The sums of 1, 2, 4, ... strands, each for as many more.
  for (int place = 0;; ++place) {
    next.AdvanceTowards(end, lines);
    Floats sums[kSums] = {};
    const Floats* w = panel.Strand(place);
    const float *x = tokens + place * pitch, *const last = x + panel.depth;
    _Pragma("GCC unroll 4") for (; x < last; ++x, w += kPanelVectors) {
      JAXOPS_UNROLL
      for (int i = 0; i < kSums; ++i) {
        const Floats value = (Floats)BroadcastLane(x + i / kPanelVectors * stride);
        sums[i] = Lane::Add(sums[i], w[i % kPanelVectors], value);
      }
    }
    int level = 0;
    for (; place >> level & 1; ++level) {
      JAXOPS_UNROLL
      for (int i = 0; i < kSums; ++i) sums[i] += waiting[level][i];
    }
    if (level == kLevels) {
      JAXOPS_UNROLL
      for (int i = 0; i < kSums; ++i) {
        Store((add ? Load(out + i * kLanes) : Floats{}) + sums[i], out + i * kLanes);
      }
      return;
    }
    JAXOPS_UNROLL
    for (int i = 0; i < kSums; ++i) waiting[level][i] = sums[i];
  }
}

template <typename W, typename Lane>
void Panels(const Part& part) {
  const Blocks blocks(part.weight->width / Lane::kPerLane);
  const int64_t pitch = blocks.pitch(), panel_bytes = kPanelRows * part.weight->row_bytes;
  // The next panel is fetched at an even pace: so many lines of memory for each strand.
  const int64_t lines =
      CeilDiv(panel_bytes / 64, blocks.count * CeilDiv(part.token_count, kTileTokens) * kLanes);
  const Scratch<Floats> vectors(Panel::VectorsFor(blocks.step / kLanes));
  const Scratch<float> sums(part.token_count * kPanelRows);
  for (int64_t row = 0; row < part.row_count; row += kPanelRows) {
    Prefetcher next(Row<W>(part, row), panel_bytes), end(Row<W>(part, row), 2 * panel_bytes);
    for (int64_t block = 0; block < blocks.count; ++block) {
      const Panel panel = {vectors, CeilDiv(blocks.SizeOf(block), kLanes)};
      Pack<W>(part, row, block * blocks.step, blocks.SizeOf(block), panel);
      for (int64_t token = 0; token < part.token_count; token += kTileTokens) {
        WithConstant<kTileTokens>(part.token_count - token, [&](auto tokens) {
          float* out = sums + token * kPanelRows;
          if (block + 1 == blocks.count) part.sink.Prefetch(token, tokens, row);
          Tile<Lane, tokens>(panel, Token(part, token) + block * blocks.step, part.token_bytes / 4,
                             pitch, block > 0, out, next, end, std::min<int64_t>(lines, 16));
          if (block + 1 < blocks.count) return;
          part.sink.Put(token, tokens, row, std::min<int64_t>(kPanelRows, part.row_count - row),
                        out, kPanelRows);
        });
      }
    }
  }
}

template <typename W, typename Lane>
Product ProductOf(int64_t width) {
  // An odd number of cache lines, so that a tile's tokens do not share a cache set.
  const int64_t lines = CeilDiv(Blocks(width / Lane::kPerLane).arranged_lanes() * 4, 64) | 1;
  return {.token_bytes = lines * 64,
          .streamed_tokens = 2 * kStreamedTokens,
          .panel_rows = kPanelRows,
          .prepare = Lane::Prepare,
          .arrange = Arrange<Lane>,
          .stream = Stream<W, Lane>,
          .panels = Panels<W, Lane>};
}

}  // namespace

Product DenseProduct(DType dtype, int64_t width, [[maybe_unused]] bool exact) {
#if defined(JAXOPS_HAS_BF16_DOT)
  if (dtype == DType::kBF16 && !exact && width % 2 == 0) return ProductOf<float, Pairs>(width);
#endif
  return WithFloat(dtype, [&]<typename W>(W*) { return ProductOf<W, Singles>(width); });
}

}  // namespace jaxops
