// Products with quantised weights. Tokens are rounded to int8 in chunks of 32, each run of codes
// is multiplied as integers, and only its sum is scaled.
#include "cpu/ops/linear/streams.h"

namespace jaxops {
namespace {

constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
constexpr int kTileTokens = kVectorBytes > 16 ? 6 : 4;
// Taking a panel slice by slice repays its shorter loops only if few tokens pass it.
constexpr int64_t kSlicedTokens = 64;

// The next weights are fetched at an even pace, by the packing and the tiles in turn.
float ShareOfPacking(int64_t tokens) {
  constexpr float kTokensAsLong = 3;
  return std::min(kTokensAsLong / (kTokensAsLong + tokens), 0.5f);
}

// Fills every kPanelVectors-th entry of `panel`.
template <typename Format>
void Pack(const Part& part, int64_t first_row, Chunks chunks, Packed<PanelShapeOf<Format>>* panel,
          Prefetcher& next) {
  const auto pack = [&](const auto* chunk) __attribute__((always_inline)) {
    if constexpr (kMerges<Format>) {
      *panel = MergedRuns<PanelShapeOf<Format>, ShapeOf<Format>>(*chunk);
    } else if constexpr (kFolds<Format>) {
      *panel = FoldedRuns<Format>(*chunk);
    } else {
      *panel = Unpacked<ShapeOf<Format>>(*chunk);
    }
    panel += kPanelVectors;
  };
  const Rows<1> rows = {first_row};
  Prefetcher own = PrefetcherAfter<Format>(part, rows, chunks);
  ForEachChunk<Format, 1>(part, rows, chunks, part.weight->interleaved ? next : own,
                          ShareOfPacking(part.token_count), pack);
}

// Adds to out[token * kPanelRows + row]. Tokens are `stride` chunks apart.
template <typename S, int kTokens>
[[gnu::noinline]] void Tile(const Packed<S>* panel, const ChunkOf<S>* x, int64_t stride,
                            int64_t chunks, float* out, Prefetcher& next, const Prefetcher end,
                            int64_t lines) {
  Prefetcher ahead = next;
  Floats sums[kTokens][kPanelVectors];
  JAXOPS_UNROLL
  for (int i = 0; i < kTokens * kPanelVectors; ++i) {
    sums[i / kPanelVectors][i % kPanelVectors] = Load(out + i * kLanes);
  }
  for (const auto* const last = x + chunks; x < last; ++x, panel += kPanelVectors) {
    ahead.AdvanceTowards(end, lines);
    AddChunk(panel, x, stride, sums);
  }
  next = ahead;
  JAXOPS_UNROLL
  for (int i = 0; i < kTokens * kPanelVectors; ++i) {
    Store(sums[i / kPanelVectors][i % kPanelVectors], out + i * kLanes);
  }
}

// Three sizes of tile make up any number of tokens but two and five. A tile of two is slow.
template <typename S>
auto NextTile(int64_t left) {
  if (left == 2) return std::pair(2, &Tile<S, 2>);
  if (left % 2) return std::pair(3, &Tile<S, 3>);
  if (left % kTileTokens) return std::pair(kTileTokens - 2, &Tile<S, kTileTokens - 2>);
  return std::pair(kTileTokens, &Tile<S, kTileTokens>);
}

template <typename S>
using Packer = void (*)(const Part&, int64_t, Chunks, Packed<S>*, Prefetcher&);

template <typename S>
[[gnu::noinline]] void MultiplyPanels(const Part& part, int64_t chunks, Packer<S> pack) {
  const int64_t stride = part.token_bytes / sizeof(ChunkOf<S>);
  const int64_t step = part.token_count <= kSlicedTokens ? kSliceChunks : chunks;
  const int64_t panel_bytes = kPanelRows * part.weight->row_bytes;
  const int64_t chunk_bytes = panel_bytes / std::max<int64_t>(chunks, 1);
  // The next slice is fetched meanwhile, or if it is not one run of memory, the next panel.
  const bool is_run = part.weight->interleaved && kPanelRows == kGroupRows;
  const int64_t lead = is_run ? step * chunk_bytes : panel_bytes;
  const float lines_per_token =
      (1 - ShareOfPacking(part.token_count)) * chunk_bytes / 64 / part.token_count;
  const auto* const x = reinterpret_cast<const ChunkOf<S>*>(part.tokens);
  const Scratch<Packed<S>> panel(step * kPanelVectors);
  const Scratch<float> sums(part.token_count * kPanelRows);
  for (int64_t row = 0; row < part.row_count; row += kPanelRows) {
    const uint8_t* const rows = part.rows + row * part.weight->row_bytes;
    const int64_t height = std::min<int64_t>(kPanelRows, part.row_count - row);
    std::fill_n(sums.data(), part.token_count * kPanelRows, 0.0f);
    int64_t first = 0;
    do {  // Rows of no width have results too.
      const int64_t count = std::min(step, chunks - first);
      const bool is_last = first + count == chunks;
      Prefetcher next(rows, lead + first * chunk_bytes),
          end(rows, lead + (first + count) * chunk_bytes);
      for (int v = 0; v < kPanelVectors; ++v)
        pack(part, row + v * kLanes, {first, count}, panel + v, next);
      for (int64_t token = 0; token < part.token_count;) {
        const auto [tokens, tile] = NextTile<S>(part.token_count - token);
        float* const out = sums + token * kPanelRows;
        if (is_last) part.sink.Prefetch(token, tokens, row);
        tile(panel, x + token * stride + first, stride, count, out, next, end,
             tokens * lines_per_token + 1);
        if (is_last) part.sink.Put(token, tokens, row, height, out, kPanelRows);
        token += tokens;
      }
    } while ((first += step) < chunks);
  }
}

}  // namespace

Product QuantizedProduct(std::string_view format, int64_t width) {
  return WithFormat(format, [&]<typename Format>(Format) -> Product {
    constexpr int64_t kChunkBytes = sizeof(ChunkOf<ShapeOf<Format>>);
    const auto panels = [](const Part& part) {
      MultiplyPanels<PanelShapeOf<Format>>(part, ChunksOf<Format>(part.weight->width),
                                           Pack<Format>);
    };
    decltype(Product::arrange) arrange = nullptr;
    if constexpr (kMerges<Format>) arrange = MergeRuns<Format>;
    if constexpr (kFolds<Format> && Format::kZero) arrange = FoldBiases<Format>;
    // An odd number of chunks, so that tokens do not share a cache set.
    return {.token_bytes = (ChunksOf<Format>(width) | 1) * kChunkBytes,
            .streamed_tokens = kStreamedTokens<Format>,
            .panel_rows = kPanelRows,
            .prepare = Prepare<Format>,
            .arrange = arrange,
            .stream = Stream<Format>,
            .panels = panels};
  });
}

}  // namespace jaxops
