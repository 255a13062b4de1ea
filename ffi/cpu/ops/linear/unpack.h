// From the bytes of kLanes rows, as LaneReader reads them, to unpacked chunks.
#pragma once

#include "cpu/ops/linear/chunk_products.h"

namespace jaxops {
namespace {

// Flips bits of a table and of what it gives, so that flipping the latter again costs nothing.
template <uint32_t kBits>
struct FlippingReader : LaneReader {
  JAXOPS_INLINE static Uints Lookup(Constant table, Uints nibbles) {
    JAXOPS_UNROLL
    for (uint32_t& word : table.words) word ^= kBits;
    return LaneReader::Lookup(table, nibbles) ^ kBits;
  }
};

// A chunk that is unpacked only as it is asked for, so that little of it needs a register at a
// time.
template <typename Format>
class StoredChunk {
 public:
  using S = ShapeOf<Format>;

  StoredChunk() = default;
  JAXOPS_INLINE StoredChunk(const uint8_t* words, int block, int chunk)
      : words_(words), codes_(words), block_(block), chunk_(chunk) {
    // Or the compiler keeps words of codes for later chunks, and spills them.
    if constexpr (kRegisters <= 16 && Format::kBlockSize > kChunk) asm volatile("" : "+r"(codes_));
  }

  JAXOPS_INLINE Uints Codes(int k) const {
    constexpr uint32_t kCentres = S::Dot::kCentre * kEachByte;
    const FlippingReader<kCentres> reader{Reader(codes_, k % 4)};
    return Format::Codes(reader, 2 * chunk_ + k / 4) ^ kCentres;
  }
  JAXOPS_INLINE Floats Scale(int run) const {
    if constexpr (S::kHasMultiples) return Reader(words_).Half(Format::kD);
    return Format::Scale(Reader(words_), Run(run));
  }
  JAXOPS_INLINE Floats Offset(int run) const { return Format::Offset(Reader(words_), Run(run)); }
  // In both halves of each lane.
  JAXOPS_INLINE Shorts Multiple(int run) const {
    const int byte = Run(run) % 4;
    const Uints four = Format::Multiples(Reader(words_), Run(run) - byte);
    if constexpr (kQuads == 1) {
      const Uints top = four >> 8 * byte << 24;
      return (Shorts)(top | top >> 16) >> 8;
    } else {
      return (Shorts)ShuffleBytes(four, ((Uints)Iota() % 4 * 4 + byte) * kEachByte) >> 8;
    }
  }

  JAXOPS_INLINE operator Unpacked<S>() const {
    Unpacked<S> out;
    JAXOPS_UNROLL
    for (int k = 0; k < kChunk / 4; ++k) out.codes[k] = Codes(k);
    JAXOPS_UNROLL
    for (int run = 0; run < S::kRuns; ++run) {
      if (run < S::kScales) out.numbers[run] = Scale(run);
      if constexpr (S::kHasOffset) out.numbers[out.kOffsets + run] = Offset(run);
      if constexpr (S::kHasMultiples) out.numbers[out.kMultiples + run] = (Floats)Multiple(run);
    }
    return out;
  }

 private:
  JAXOPS_INLINE int Run(int run) const { return chunk_ * S::kRuns + run; }
  JAXOPS_INLINE LaneReader Reader(const uint8_t* words, int word = 0) const {
    return {words, block_ * Format::kBlockBytes, SkewOf<Format>(block_), word};
  }

  const uint8_t *words_, *codes_;
  int block_, chunk_;
};

// A chunk whose scale and offset have been worked out already.
template <typename Format>
struct ScaledChunk : StoredChunk<Format> {
  const Floats* numbers;

  JAXOPS_INLINE Floats Scale(int) const { return numbers[0]; }
  JAXOPS_INLINE Floats Offset(int) const { return numbers[1]; }
};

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
    if (piece < ShapeOf<Format>::kRuns) out.numbers[piece] = chunk.scales[piece];
  }
}

}  // namespace
}  // namespace jaxops
