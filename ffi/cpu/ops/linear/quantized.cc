// Products with quantised weights. Tokens are rounded to int8 in chunks of 32, each run of codes
// is multiplied as integers, and only its sum is scaled.
#include <numeric>

#include "cpu/ops/linear/chunk_products.h"
#include "cpu/ops/linear/row_groups.h"
#include "cpu/ops/linear/unpack.h"

namespace jaxops {
namespace {

constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
constexpr int kTileTokens = kVectorBytes > 16 ? 6 : 4;
constexpr int kStreamedTokens = kVectorBytes == 32 ? 7 : 16;
constexpr int64_t kStreamAhead = 4096;
// A *slice* of a panel stays in L1. That repays its shorter loops only if few tokens pass it.
constexpr int64_t kSliceChunks = 16, kSlicedTokens = 64;

// Chunks of a row, from the start of a slice.
struct Chunks {
  int64_t first, count;
};

// Calls `use(unpacked)` for some chunks of kLanes rows in turn. The rows that follow are prefetched
// meanwhile, half while transposing, if that is needed, and the rest while unpacking, so that
// memory is never idle. Interleaved rows are packed too quickly for that, so there tiles prefetch.
template <typename Format, bool kPacks, typename Use>
JAXOPS_INLINE void ForEachChunk(const Part& part, int64_t first_row, Chunks chunks, Use use) {
  // A run of kBlocks blocks, and a slice of runs, start on a word: all offsets are then constants.
  constexpr int kBytes = Format::kBlockBytes, kChunks = Format::kBlockSize / kChunk;
  constexpr int kBlocks = 4 / std::gcd(kBytes, 4), kSliceBytes = kSliceChunks / kChunks * kBytes;
  static_assert(kSliceBytes % (kBlocks * kBytes) == 0);
  const int64_t row_bytes = part.weight->row_bytes;
  const uint8_t* const grid = part.weight->grid;
  const bool interleaved = part.weight->interleaved;
  const int64_t begin = chunks.first / kChunks * kBytes,
                end = begin + chunks.count / kChunks * kBytes;
  Prefetcher next(part.rows + first_row * row_bytes + begin * kLanes,
                  (interleaved ? kGroupRows - kLanes : kLanes) * row_bytes + kStreamAhead);
  alignas(64) uint8_t words[RoundUp(kSliceBytes, kWindow) * kGroupRows];
  for (int64_t first = begin; first < end; first += kSliceBytes) {
    const int64_t count = std::min<int64_t>(kSliceBytes, end - first);
    if (!interleaved) TransposeRows(part, first_row, first, count, words, next);
    const uint8_t* blocks =
        interleaved ? InterleavedRows(part, first_row) + first * kGroupRows : words;
    const auto prefetch = [&]() __attribute__((always_inline)) {
      if (!kPacks || !interleaved) next.Advance<kLanes * kBytes / kChunks / 2>();
      if (!kPacks && interleaved) next.Advance<kLanes * kBytes / kChunks / 2>();
    };
    if constexpr (Format::kGridEntries) {
      GridChunk<Format> slice[kSliceChunks];
      const int64_t size = count / kBytes * kChunks;
      ReadGridChunks(blocks, size, slice);
      for (int64_t i = 0; i < size; ++i) {
        prefetch();
        Unpacked<ShapeOf<Format>> unpacked;
        LookUp(slice[i], grid, unpacked);
        use(unpacked);
      }
    } else {
      for (int64_t left = count; left > 0;
           left -= kBlocks * kBytes, blocks += kBlocks * kBytes * kGroupRows) {
        JAXOPS_UNROLL
        for (int i = 0; i < kBlocks * kChunks; ++i) {
          if (i / kChunks * kBytes >= left) break;
          prefetch();
          Unpacked<ShapeOf<Format>> unpacked;
          Unpack<Format>(blocks, i / kChunks, i % kChunks, unpacked);
          use(unpacked);
        }
      }
    }
  }
}

// A chunk of weights stays in registers while each token passes it. With room for only one, its
// sum stays in a register too, and what the chunks of a block share is decoded once.
template <typename Format, int kRoom>
[[gnu::noinline]] void StreamUpTo(const Part& part) {
  using S = ShapeOf<Format>;
  const Chunks all = {0, ChunksOf<Format>(part.weight->width)};
  const int64_t stride = part.token_bytes / sizeof(ChunkOf<S>);
  const int64_t tokens = kRoom == 1 ? 1 : part.token_count;
  constexpr int64_t kRun = kRoom == 1 ? 16 * kLanes : kLanes;  // The rows that are put together.
  for (int64_t first = 0; first < part.row_count; first += kRun) {
    const int64_t rows = std::min(kRun, part.row_count - first);
    alignas(Floats) float out[kRoom * kRun];  // A copy, or the sums could not leave memory.
    for (int64_t row = 0; row < rows; row += kLanes) {
      Floats sums[kRoom][1][1];
      for (int64_t t = 0; t < tokens; ++t) sums[t][0][0] = Floats{};
      const auto* x = reinterpret_cast<const ChunkOf<S>*>(part.tokens);
      ForEachChunk<Format, false>(part, first + row, all,
                                  [&](const auto& unpacked) __attribute__((always_inline)) {
                                    for (int64_t t = 0; t < tokens; ++t)
                                      AddChunk(&unpacked, x + t * stride, 0, sums[t]);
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
void Pack(const Part& part, int64_t first_row, Chunks chunks, Packed<ShapeOf<Format>>* panel) {
  const auto pack = [&](const auto& unpacked) __attribute__((always_inline)) {
    *panel = unpacked;
    panel += kPanelVectors;
  };
  ForEachChunk<Format, true>(part, first_row, chunks, pack);
}

// Adds to out[token * kPanelRows + row]. Tokens are `stride` chunks apart.
template <typename S, int kTokens>
[[gnu::noinline]] void Tile(const Packed<S>* panel, const ChunkOf<S>* x, int64_t stride,
                            int64_t chunks, float* out, Prefetcher& next, const Prefetcher& end) {
  Floats sums[kTokens][kPanelVectors];
  JAXOPS_UNROLL
  for (int i = 0; i < kTokens * kPanelVectors; ++i) {
    sums[i / kPanelVectors][i % kPanelVectors] = Load(out + i * kLanes);
  }
  for (const auto* const last = x + chunks; x < last; ++x, panel += kPanelVectors) {
    next.AdvanceTowards<6 * kVectorBytes>(end);
    AddChunk(panel, x, stride, sums);
  }
  JAXOPS_UNROLL
  for (int i = 0; i < kTokens * kPanelVectors; ++i) {
    Store(sums[i / kPanelVectors][i % kPanelVectors], out + i * kLanes);
  }
}

// Three sizes of tile make up any number of tokens from six on, and none is short enough to be
// slow.
template <typename S>
auto NextTile(int64_t left) {
  static_assert(kStreamedTokens >= 5);
  if (left % 2) return std::pair(3, &Tile<S, 3>);
  if (left % kTileTokens) return std::pair(kTileTokens - 2, &Tile<S, kTileTokens - 2>);
  return std::pair(kTileTokens, &Tile<S, kTileTokens>);
}

template <typename S>
[[gnu::noinline]] void MultiplyPanels(const Part& part, int64_t chunks,
                                      void (*pack)(const Part&, int64_t, Chunks, Packed<S>*)) {
  const int64_t stride = part.token_bytes / sizeof(ChunkOf<S>);
  const int64_t step = part.token_count <= kSlicedTokens ? kSliceChunks : chunks;
  const int64_t panel_bytes = kPanelRows * part.weight->row_bytes;
  const int64_t chunk_bytes = panel_bytes / std::max<int64_t>(chunks, 1);
  // The next slice is fetched meanwhile, or if it is not one run of memory, the next panel.
  const bool is_run = part.weight->interleaved && kPanelRows == kGroupRows;
  const int64_t lead = is_run ? step * chunk_bytes : panel_bytes;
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
        pack(part, row + v * kLanes, {first, count}, panel + v);
      for (int64_t token = 0; token < part.token_count;) {
        const auto [tokens, tile] = NextTile<S>(part.token_count - token);
        float* const out = sums + token * kPanelRows;
        if (is_last) part.sink.Prefetch(token, tokens, row);
        tile(panel, x + token * stride + first, stride, count, out, next, end);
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
      MultiplyPanels<ShapeOf<Format>>(part, ChunksOf<Format>(part.weight->width), Pack<Format>);
    };
    // An odd number of chunks, so that tokens do not share a cache set.
    return {.token_bytes = (ChunksOf<Format>(width) | 1) * kChunkBytes,
            .streamed_tokens = kStreamedTokens,
            .panel_rows = kPanelRows,
            .prepare = Prepare<Format>,
            .arrange = nullptr,
            .stream = Stream<Format>,
            .panels = panels};
  });
}

}  // namespace jaxops
