// Goes along some rows of a quantised weight chunk by chunk, and keeps memory busy meanwhile.
#pragma once

#include <numeric>

#include "cpu/ops/linear/row_groups.h"
#include "cpu/ops/linear/unpack.h"

namespace jaxops {
namespace {

// A *slice* of a row is transposed at a time, and that of a panel stays in L1.
constexpr int64_t kSliceChunks = 16;

// Chunks of a row, from the start of a slice.
struct Chunks {
  int64_t first, count;
};

// Vectors of rows. Those past the first group are interleaved, in groups `gap` rows apart.
template <int kVectors>
struct Rows {
  static constexpr int kInGroup = kGroupRows / kLanes;
  int64_t first, gap = 0;

  JAXOPS_INLINE int64_t Offset(int vector, const Weight& weight) const {
    return vector / kInGroup * gap * weight.row_bytes + vector % kInGroup * kVectorBytes;
  }
};

// Starts past all that is read together with these rows.
template <typename Format, int kVectors>
JAXOPS_INLINE Prefetcher PrefetcherAfter(const Part& part, Rows<kVectors> rows, Chunks chunks) {
  // Whole lines want it nearer, but past the block, which is read out of order.
  constexpr int kFar = kVectorBytes == 64 ? 6144 : 4096;
  constexpr int kAhead = kVectors > 1 ? 1024 + kGroupRows * Format::kBlockBytes : kFar;
  constexpr int kRows = kVectors * kLanes;
  const int64_t row = rows.first + (part.weight->interleaved ? kGroupRows - kRows : kRows);
  const int64_t byte = chunks.first * kChunk / Format::kBlockSize * Format::kBlockBytes;
  return {part.rows, row * part.weight->row_bytes + byte * kRows + kAhead};
}

// The pairs of chunks in a block of Q4_K all lie alike, so a loop can take them. Unrolled for
// several tokens or groups, the block would not fit the processor's cache of decoded instructions.
template <int kVectors>
JAXOPS_INLINE void ForEachChunkInPairs(const uint8_t* block, const int64_t (&offsets)[kVectors],
                                       auto use) {
  constexpr int kChunks = Q4_K::kBlockSize / kChunk, kPairBytes = kChunk * kGroupRows;
  Floats numbers[kChunks][kVectors][2];
  JAXOPS_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    JAXOPS_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      StoredChunk<Q4_K> chunk(block + offsets[v], 0, c);
      numbers[c][v][0] = chunk.Scale(0);
      numbers[c][v][1] = chunk.Offset(0);
    }
  }
  for (int first = 0; first < kChunks; first += 2, block += kPairBytes) {
    JAXOPS_UNROLL
    for (int c = 0; c < 2; ++c) {
      ScaledChunk<Q4_K> chunks[kVectors];
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v)
        chunks[v] = {{block + offsets[v], 0, c}, numbers[first + c][v]};
      use(chunks);
    }
  }
}

// Calls `use(chunks)` for some chunks in turn, with one for each vector of rows. Meanwhile
// `prefetcher` advances by a `share` of their bytes, of at most kHalves halves. Rows that must
// be transposed advance it by one half then, and by the other as they are unpacked.
template <typename Format, int kHalves, int kVectors>
JAXOPS_INLINE void ForEachChunk(const Part& part, Rows<kVectors> rows, Chunks chunks,
                                Prefetcher& prefetcher, float share, auto use) {
  // A run of kBlocks blocks, and a slice of runs, start on a word: all offsets are then constants.
  constexpr int kBytes = Format::kBlockBytes, kChunks = Format::kBlockSize / kChunk;
  constexpr int kBlocks = 4 / std::gcd(kBytes, 4), kSliceBytes = kSliceChunks / kChunks * kBytes;
  constexpr int kHalfChunk = kVectors * kLanes * kBytes / kChunks / 2;
  static_assert(kSliceBytes % (kBlocks * kBytes) == 0);
  const uint8_t* const grid = part.weight->grid;
  const bool interleaved = kVectors > rows.kInGroup || part.weight->interleaved;
  const int64_t begin = chunks.first / kChunks * kBytes,
                end = begin + chunks.count / kChunks * kBytes;
  const int64_t advance = interleaved ? 2 * share * kHalfChunk : kHalfChunk;
  int64_t offsets[kVectors];
  JAXOPS_UNROLL
  for (int v = 0; v < kVectors; ++v) offsets[v] = rows.Offset(v, *part.weight);
  alignas(64) uint8_t words[RoundUp(kSliceBytes, kWindow) * kGroupRows];
  for (int64_t first = begin; first < end; first += kSliceBytes) {
    const int64_t count = std::min<int64_t>(kSliceBytes, end - first);
    for (int v = 0; !interleaved && v < kVectors; ++v) {
      TransposeRows(part, rows.first + v * kLanes, first, count, words + v * kVectorBytes,
                    prefetcher);
    }
    const uint8_t* blocks =
        interleaved ? InterleavedRows(part, rows.first) + first * kGroupRows : words;
    Prefetcher next = prefetcher;
    [[maybe_unused]] const auto take = [&](const auto* weights) __attribute__((always_inline)) {
      next.Advance<kHalves * kHalfChunk>(advance);
      use(weights);
    };
    if constexpr (Format::kGridEntries) {
      GridChunk<Format> slice[kSliceChunks];
      const int64_t size = count / kBytes * kChunks;
      ReadGridChunks(blocks, size, slice);
      for (int64_t i = 0; i < size; ++i) {
        next.Advance<kHalves * kHalfChunk>(advance);
        Unpacked<ShapeOf<Format>> unpacked;
        LookUp(slice[i], grid, unpacked);
        use(&unpacked);
      }
    } else if constexpr (std::is_same_v<Format, Q4_K> && kVectors > 1) {
      for (int64_t at = 0; at < count; at += kBytes)
        ForEachChunkInPairs(blocks + at * kGroupRows, offsets, take);
    } else {
      for (int64_t left = count; left > 0;
           left -= kBlocks * kBytes, blocks += kBlocks * kBytes * kGroupRows) {
        JAXOPS_UNROLL
        for (int i = 0; i < kBlocks * kChunks; ++i) {
          if (i / kChunks * kBytes >= left) break;
          StoredChunk<Format> stored[kVectors];
          JAXOPS_UNROLL
          for (int v = 0; v < kVectors; ++v)
            stored[v] = {blocks + offsets[v], i / kChunks, i % kChunks};
          take(stored);
        }
      }
    }
    prefetcher = next;
  }
}

}  // namespace
}  // namespace jaxops
