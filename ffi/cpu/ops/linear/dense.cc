// Products with float32, bfloat16 and float16 weights.
#include "cpu/ops/linear/product.h"
#include "cpu/simd/bytes.h"

namespace jaxops {
namespace {

constexpr int kRuns = 4;  // Of memory, that are streamed side by side.
constexpr int kStreamedTokens = kRegisters == 32 ? 6 : 3;
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2, kPanelRows = kPanelVectors * kLanes;
constexpr int kTileTokens = 6;
constexpr int64_t kPanelDepth = 1024;  // Lanes of a row that are packed at a time.
constexpr int64_t kStreamAhead = 2048;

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
void StreamRows(const Part& part, int64_t first_row, int64_t spacing, int64_t first_token,
                float* out) {
  const W* rows[kRuns];
  const float* tokens[kTokens];
  JAXOPS_UNROLL
  for (int r = 0; r < kRuns; ++r) rows[r] = Row<W>(part, first_row + r * spacing);
  JAXOPS_UNROLL
  for (int t = 0; t < kTokens; ++t) tokens[t] = Token(part, first_token + t);
  Floats sums[kTokens][kRuns] = {};
  ForEachVector(part.weight->width / Lane::kPerLane,
                [&](int64_t i, auto lanes) __attribute__((always_inline)) {
                  JAXOPS_UNROLL
                  for (int r = 0; r < kRuns; ++r) {
                    if (i * sizeof(W) % 64 == 0)
                      Prefetcher(rows[r] + i, kStreamAhead).Advance<64>();
                    const Floats w = Load(rows[r] + i, lanes);
                    JAXOPS_UNROLL
                    for (int t = 0; t < kTokens; ++t)
                      sums[t][r] = Lane::Add(sums[t][r], w, Load(tokens[t] + i, lanes));
                  }
                });
  JAXOPS_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    JAXOPS_UNROLL
    for (int r = 0; r < kRuns; ++r) {
      out[(t * kRuns + r) * kStreamRows] = Sum(sums[t][r]);
    }
  }
}

// The rows that are summed together come from far apart, so that each continues its own run of
// memory. Neighbouring rows, read side by side, defeat the CPU's prefetcher.
template <typename W, typename Lane>
void Stream(const Part& part) {
  constexpr int64_t kTokenSums = kRuns * kStreamRows;
  const int64_t spacing = CeilDiv(part.row_count, kRuns);
  for (int64_t first = 0; first < spacing; first += kStreamRows) {
    const int64_t rows = std::min(kStreamRows, spacing - first);
    float sums[2 * kStreamedTokens * kTokenSums];
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t token = 0; token < part.token_count; token += kStreamedTokens) {
        WithConstant<kStreamedTokens>(part.token_count - token, [&](auto tokens) {
          StreamRows<W, Lane, tokens>(part, first + row, spacing, token,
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

// panel[k * kPanelVectors + v] has lane `first_lane + k` of the rows of vector v.
template <typename W>
void Pack(const Part& part, int64_t first_row, int64_t first_lane, int64_t depth, Floats* panel) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const W* rows[kLanes];
    for (int r = 0; r < kLanes; ++r)
      rows[r] = Row<W>(part, first_row + v * kLanes + r) + first_lane;
    ForEachVector(depth, [&](int64_t k, auto lanes) {
      Floats square[kLanes];
      JAXOPS_UNROLL
      for (int r = 0; r < kLanes; ++r) square[r] = Load(rows[r] + k, lanes);
      Transpose(square);
      JAXOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) panel[(k + i) * kPanelVectors + v] = square[i];
    });
  }
}

// Sets, or adds to, out[token * kPanelRows + row].
template <typename Lane, int kTokens>
[[gnu::noinline]] void Tile(const Floats* panel, int64_t depth, const float* x, int64_t stride,
                            bool add, float* out, Prefetcher& next, const Prefetcher& end) {
  Floats sums[kTokens][kPanelVectors];
  JAXOPS_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    JAXOPS_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      sums[t][v] = add ? Load(out + t * kPanelRows + v * kLanes) : Floats{};
    }
  }
  for (int64_t first = 0; first < depth; first += 16) {
    next.AdvanceTowards<256>(end);
    const float* const last = x + std::min<int64_t>(16, depth - first);
    for (; x < last; ++x, panel += kPanelVectors) {
      JAXOPS_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Floats value = (Floats)BroadcastLane(x + t * stride);
        JAXOPS_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[t][v] = Lane::Add(sums[t][v], panel[v], value);
      }
    }
  }
  JAXOPS_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    JAXOPS_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) Store(sums[t][v], out + t * kPanelRows + v * kLanes);
  }
}

template <typename W, typename Lane>
void Panels(const Part& part) {
  const int64_t lanes = part.weight->width / Lane::kPerLane;
  const int64_t passes = std::max<int64_t>(CeilDiv(lanes, kPanelDepth), 1);
  const int64_t step = RoundUp(CeilDiv(lanes, passes), kLanes);
  const int64_t panel_bytes = kPanelRows * part.weight->row_bytes;
  const Scratch<Floats> panel(step * kPanelVectors);
  const Scratch<float> sums(part.token_count * kPanelRows);
  for (int64_t row = 0; row < part.row_count; row += kPanelRows) {
    Prefetcher next(Row<W>(part, row), panel_bytes), end(Row<W>(part, row), 2 * panel_bytes);
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t first = pass * step, depth = Clamp(lanes - first, 0, step);
      Pack<W>(part, row, first, depth, panel);
      for (int64_t token = 0; token < part.token_count; token += kTileTokens) {
        WithConstant<kTileTokens>(part.token_count - token, [&](auto tokens) {
          float* out = sums + token * kPanelRows;
          Tile<Lane, tokens>(panel, depth, Token(part, token) + first, part.token_bytes / 4,
                             pass > 0, out, next, end);
          if (pass + 1 < passes) return;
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
  const int64_t lines = CeilDiv(width / Lane::kPerLane * 4, 64) | 1;
  return {.token_bytes = lines * 64,
          .streamed_tokens = 2 * kStreamedTokens,
          .panel_rows = kPanelRows,
          .prepare = Lane::Prepare,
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
