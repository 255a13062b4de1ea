// Products of few tokens with quantised weights, which are unpacked as they stream from memory.
#pragma once

#include "cpu/ops/linear/chunk_loops.h"

namespace jaxops {
namespace {

// AVX2 takes both halves of a group at once, and so reads each line of memory once.
template <typename Format>
constexpr int kStreamVectors = kVectorBytes == 32 && !Format::kGridEntries ? 2 : 1;

// Each shape of StreamTile is compiled apart, so only the most common formats have several.
template <typename Format>
constexpr bool kHasManyTiles =
    kVectorBytes >= 32 &&
    (std::is_same_v<Format, Q4_0> || std::is_same_v<Format, Q8_0> || std::is_same_v<Format, Q4_K>);
template <typename Format>
constexpr int kTiledTokens = kHasManyTiles<Format> ? 4 : 1;

// A core reads several long streams of memory at once up to a third faster than one, provided that
// they are left to the hardware's prefetcher. That holds for a Zen 3; a Zen 5, with AVX-512, loses.
constexpr int kMaxStreams = kVectorBytes == 32 ? 4 : 1;
constexpr int64_t kMinStreamBytes = 16 << 10;

// The most tokens that are not given to panels. x86 packs those quickly, unless it widens them.
template <typename Format>
constexpr int kStreamedTokens = kVectorBytes == 16         ? 16
                                : kVectorBytes == 64       ? 4
                                : kWidens<ShapeOf<Format>> ? 7
                                                           : kTiledTokens<Format>;

// Each vector of codes is multiplied by all tokens as soon as it is unpacked. It takes kStreams
// streams of `length` rows side by side, from row `begin`.
template <typename Format, int kTokens, int kStreams>
JAXOPS_INLINE void MultiplyRows(const Part& part, int64_t begin, int64_t length) {
  using Chunk = ChunkOf<ShapeOf<Format>>;
  constexpr int kVectors = kStreamVectors<Format>;
  constexpr int64_t kPut = 16 * kLanes;  // The rows that are put together.
  const Chunks all = {0, ChunksOf<Format>(part.weight->width)};
  const int64_t stride = part.token_bytes / sizeof(Chunk);
  for (int64_t first = begin; first < begin + length; first += kPut) {
    const int64_t rows = std::min(kPut, begin + length - first);
    alignas(
        Floats) float out[kStreams][kTokens][kPut];  // A copy, or the sums could not leave memory.
    for (int64_t row = 0; row < rows; row += kVectors * kLanes) {
      Floats sums[kStreams][kTokens][kVectors] = {};
      const auto* x = reinterpret_cast<const Chunk*>(part.tokens);
      const auto add = [&](const auto* weights) __attribute__((always_inline)) {
        JAXOPS_UNROLL
        for (int s = 0; s < kStreams; ++s) AddChunk(weights + s * kVectors, x, stride, sums[s]);
#if defined(__AVX512F__)
        // Or GCC issues all of a long block's prefetches before most of its products.
        asm volatile("" : "+v"(sums[0][0][0]));
#endif
        ++x;
      };
      const Rows<kStreams * kVectors> these = {first + row, length};
      Prefetcher next = PrefetcherAfter<Format>(part, these, all);
      ForEachChunk<Format, kStreams == 1 ? 2 : 0>(part, these, all, next, 1, add);
      JAXOPS_UNROLL
      for (int i = 0; i < kStreams * kTokens; ++i) {
        JAXOPS_UNROLL
        for (int v = 0; v < kVectors; ++v)
          Store(sums[i / kTokens][i % kTokens][v],
                out[i / kTokens][i % kTokens] + row + v * kLanes);
      }
    }
    for (int s = 0; s < kStreams; ++s)
      part.sink.Put(0, kTokens, first + s * length, rows, &out[s][0][0], kPut);
  }
}

template <typename Format, int kTokens, int kStreams>
[[gnu::noinline]] void StreamTile(const Part& part, int64_t begin, int64_t length) {
  MultiplyRows<Format, kTokens, kStreams>(part, begin, length);
}

// With two vectors GCC's usual allocator spills the integer sums, which can halve the speed. Before
// GCC 12 the attribute would drop the other options.
#if __GNUC__ >= 12 && !defined(__clang__)
template <typename Format, int kTokens, int kStreams>
  requires(kStreamVectors<Format> > 1)
[[gnu::noinline, gnu::optimize("ira-algorithm=priority")]] void StreamTile(const Part& part,
                                                                           int64_t begin,
                                                                           int64_t length) {
  MultiplyRows<Format, kTokens, kStreams>(part, begin, length);
}
#endif

// A chunk of weights stays in registers while each token passes it.
template <typename Format>
[[gnu::noinline]] void StreamInTurn(const Part& part) {
  using S = ShapeOf<Format>;
  const Chunks all = {0, ChunksOf<Format>(part.weight->width)};
  const int64_t stride = part.token_bytes / sizeof(ChunkOf<S>), tokens = part.token_count;
  for (int64_t row = 0; row < part.row_count; row += kLanes) {
    Floats sums[kStreamedTokens<Format>][1][1];
    for (int64_t t = 0; t < tokens; ++t) sums[t][0][0] = Floats{};
    const auto* x = reinterpret_cast<const ChunkOf<S>*>(part.tokens);
    const auto add = [&](const auto* weights) __attribute__((always_inline)) {
      Unpacked<S> unpacked = *weights;
      for (int64_t t = 0; t < tokens; ++t) AddChunk(&unpacked, x + t * stride, 0, sums[t]);
      ++x;
    };
    Prefetcher next = PrefetcherAfter<Format>(part, Rows<1>{row}, all);
    ForEachChunk<Format, 2>(part, Rows<1>{row}, all, next, 1, add);
    alignas(Floats) float out[kStreamedTokens<Format> * kLanes];
    for (int64_t t = 0; t < tokens; ++t) Store(sums[t][0][0], out + t * kLanes);
    part.sink.Put(0, tokens, row, std::min<int64_t>(kLanes, part.row_count - row), out, kLanes);
  }
}

template <typename Format>
void Stream(const Part& part) {
  if constexpr (kStreamedTokens<Format> > kTiledTokens<Format>) {
    if (part.token_count > kTiledTokens<Format>) return StreamInTurn<Format>(part);
  }
  int64_t done = 0;
  if constexpr (kHasManyTiles<Format> && kMaxStreams > 1) {
    const int64_t length = part.row_count / (kMaxStreams * kGroupRows) * kGroupRows;
    if (part.token_count == 1 && part.weight->interleaved &&
        length * part.weight->row_bytes >= kMinStreamBytes) {
      StreamTile<Format, 1, kMaxStreams>(part, 0, length);
      done = kMaxStreams * length;
    }
  }
  WithConstant<kTiledTokens<Format>>(part.token_count, [&](auto tokens) {
    StreamTile<Format, tokens, 1>(part, done, part.row_count - done);
  });
}

}  // namespace
}  // namespace jaxops
