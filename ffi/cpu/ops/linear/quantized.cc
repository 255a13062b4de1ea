// Products with quantised weights. Tokens are rounded to int8 in chunks of 32, each run of codes
// is multiplied as integers, and only its sum is scaled.
#include <numeric>

#include "cpu/ops/linear/chunk_products.h"
#include "cpu/ops/linear/row_groups.h"

namespace jaxops {
namespace {

constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
constexpr int kTileTokens = kVectorBytes > 16 ? 6 : 4;
constexpr int kStreamedTokens = kVectorBytes == 32 ? 7 : 16;
constexpr int64_t kStreamAhead = 4096;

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
  // A run of kBlocks blocks, and a slice of runs, start on a word: all offsets are then constants.
  constexpr int kBytes = Format::kBlockBytes, kChunks = Format::kBlockSize / kChunk;
  constexpr int kBlocks = 4 / std::gcd(kBytes, 4), kSliceBytes = 16 / kChunks * kBytes;
  static_assert(kSliceBytes % (kBlocks * kBytes) == 0);
  const int64_t row_bytes = part.weight->row_bytes;
  const uint8_t* const grid = part.weight->grid;
  const bool interleaved = part.weight->interleaved;
  Prefetcher next(part.rows + first_row * row_bytes,
                  (interleaved ? kGroupRows - kLanes : kLanes) * row_bytes + kStreamAhead);
  alignas(64) uint8_t words[RoundUp(kSliceBytes, kWindow) * kGroupRows];
  for (int64_t first = 0; first < row_bytes; first += kSliceBytes) {
    const int64_t count = std::min<int64_t>(kSliceBytes, row_bytes - first);
    if (!interleaved) TransposeRows(part, first_row, first, count, words, next);
    const uint8_t* blocks =
        interleaved ? InterleavedRows(part, first_row) + first * kGroupRows : words;
    for (int64_t left = count; left > 0;
         left -= kBlocks * kBytes, blocks += kBlocks * kBytes * kGroupRows) {
      JAXOPS_UNROLL
      for (int i = 0; i < kBlocks * kChunks; ++i) {
        if (i / kChunks * kBytes >= left) break;
        next.Advance<kLanes * kBytes / kChunks / 2>();
        if (interleaved) next.Advance<kLanes * kBytes / kChunks / 2>();
        Unpacked<ShapeOf<Format>> unpacked;
        Unpack<Format>(blocks, i / kChunks, i % kChunks, grid, unpacked);
        use(unpacked);
      }
    }
  }
}

// A chunk of weights stays in registers while each token passes it. With room for only one, its
// sum stays in a register too, and what the chunks of a block share is decoded once.
template <typename Format, int kRoom>
[[gnu::noinline]] void StreamUpTo(const Part& part) {
  using S = ShapeOf<Format>;
  const int64_t chunks = part.token_bytes / sizeof(ChunkOf<S>);
  const int64_t tokens = kRoom == 1 ? 1 : part.token_count;
  constexpr int64_t kRun = kRoom == 1 ? 16 * kLanes : kLanes;  // The rows that are put together.
  for (int64_t first = 0; first < part.row_count; first += kRun) {
    const int64_t rows = std::min(kRun, part.row_count - first);
    alignas(Floats) float out[kRoom * kRun];  // A copy, or the sums could not leave memory.
    for (int64_t row = 0; row < rows; row += kLanes) {
      Floats sums[kRoom][1][1];
      for (int64_t t = 0; t < tokens; ++t) sums[t][0][0] = Floats{};
      const auto* x = reinterpret_cast<const ChunkOf<S>*>(part.tokens);
      ForEachChunk<Format>(part, first + row,
                           [&](const auto& unpacked) __attribute__((always_inline)) {
                             for (int64_t t = 0; t < tokens; ++t)
                               AddChunk(&unpacked, x + t * chunks, 0, sums[t]);
                             ++x;
                           });
      for (int64_t t = 0; t < tokens; ++t) Store(sums[t][0][0], out + t * kRun + row);
    }
    part.sink.Put(0, tokens, first, rows, out, kRun);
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
[[gnu::noinline]] void Tile(const Packed<S>* panel, const ChunkOf<S>* x, int64_t chunks, float* out,
                            Prefetcher& next, const Prefetcher& end) {
  Floats sums[kTokens][kPanelVectors] = {};
  for (const auto* const last = x + chunks; x < last; ++x, panel += kPanelVectors) {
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
  const int64_t chunks = part.token_bytes / sizeof(ChunkOf<S>);
  const int64_t panel_bytes = kPanelRows * part.weight->row_bytes;
  const auto* const x = reinterpret_cast<const ChunkOf<S>*>(part.tokens);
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
      part.sink.Prefetch(token, tokens, row);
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
    constexpr int64_t kChunkBytes = sizeof(ChunkOf<ShapeOf<Format>>);
    return {
        .token_bytes = ChunksOf<Format>(width) * kChunkBytes,
        .streamed_tokens = kStreamedTokens,
        .panel_rows = kPanelRows,
        .prepare = Prepare<Format>,
        .arrange = nullptr,
        .stream = Stream<Format>,
        .panels = [](const Part& part) { MultiplyPanels<ShapeOf<Format>>(part, Pack<Format>); }};
  });
}

}  // namespace jaxops
