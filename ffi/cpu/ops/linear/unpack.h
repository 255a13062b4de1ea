// From the bytes of kLanes rows, as LaneReader reads them, to unpacked chunks.
#pragma once

#include "cpu/ops/linear/chunk_products.h"

namespace jaxops {
namespace {

template <typename Format>
JAXOPS_INLINE void Unpack(const uint8_t* words, int block, int chunk,
                          Unpacked<ShapeOf<Format>>& out) {
  using S = ShapeOf<Format>;
  const int start = block * Format::kBlockBytes, skew = SkewOf<Format>(block);
  JAXOPS_UNROLL
  for (int k = 0; k < kChunk / 4; ++k) {
    const LaneReader reader(words, start, skew, k % 4);
    out.codes[k] = Format::Codes(reader, 2 * chunk + k / 4) ^ (S::Dot::kCentre * kEachByte);
  }
  const LaneReader reader(words, start, skew, 0);
  JAXOPS_UNROLL
  for (int run = 0; run < S::kRuns; ++run) {
    out.scales[run] = Format::Scale(reader, chunk * S::kRuns + run);
    if constexpr (S::kHasOffset)
      out.scales[S::kRuns + run] = Format::Offset(reader, chunk * S::kRuns + run);
  }
}

// A format with a code book takes two passes. The first leaves the indices in memory, from where
// the second loads them one by one. Only the first is unrolled, and all products share it.
template <typename Format>
struct GridChunk {
  Uints indices[2][Format::kLookups], signs[2];  // For each piece.
  Floats scales[ShapeOf<Format>::kRuns];
};

// The first `count` chunks from `words`, which are whole blocks.
template <typename Format, int kRoom>
[[gnu::noinline]] void ReadGridChunks(const uint8_t* __restrict words, int64_t count,
                                      GridChunk<Format> (&__restrict out)[kRoom]) {
  constexpr int kChunks = Format::kBlockSize / kChunk, kRuns = ShapeOf<Format>::kRuns;
  JAXOPS_UNROLL
  for (int c = 0; c < kRoom; ++c) {
    if (c % kChunks == 0 && c == count) break;
    const LaneReader reader(words, c / kChunks * Format::kBlockBytes, 0, 0);
    JAXOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int piece = c % kChunks * 2 + half;
      JAXOPS_UNROLL
      for (int i = 0; i < Format::kLookups; ++i)
        out[c].indices[half][i] = Format::Indices(reader, piece, i);
      out[c].signs[half] = Format::Signs(reader, piece);
      if (half < kRuns) out[c].scales[half] = Format::Scale(reader, c % kChunks * kRuns + half);
    }
  }
}

// The codes stay zipped, since Prepare zips the tokens to match.
template <typename Format>
JAXOPS_INLINE void LookUp(const GridChunk<Format>& chunk, const uint8_t* grid,
                          Unpacked<ShapeOf<Format>>& out) {
  static_assert(ShapeOf<Format>::Dot::kCentre == 0);
  JAXOPS_UNROLL
  for (int piece = 0; piece < 2; ++piece) {
    const Uints* const indices = chunk.indices[piece];
    const Uints first = LookUpShorts<Format::kGridEntries>(grid, indices[0]);
    Uints last = first;
    if constexpr (Format::kLookups == 2)
      last = LookUpShorts<Format::kGridEntries>(grid, indices[1]);
    JAXOPS_UNROLL
    for (int k = 0; k < 4; ++k) {
      const LaneReader reader(nullptr, 0, 0, k);
      out.codes[4 * piece + k] = Format::ZippedCodes(reader, first, last, chunk.signs[piece]);
    }
    if (piece < ShapeOf<Format>::kRuns) out.scales[piece] = chunk.scales[piece];
  }
}

}  // namespace
}  // namespace jaxops
