// Gives a quantised weight's bytes in the order that LaneReader reads: as a group of interleaved
// rows.
#pragma once

#include "cpu/ops/linear/product.h"
#include "cpu/quant/lane_reader.h"

namespace jaxops {

// The bytes of a row that are transposed at a time. Half a vector saves a round of shuffles.
constexpr int kWindow = std::max(kVectorBytes / 2, 16), kWindowWords = kWindow / 4;

JAXOPS_INLINE void TransposeWindow(const uint8_t* row, int64_t stride, uint8_t* words) {
  Uints square[kWindowWords];
  JAXOPS_UNROLL
  for (int r = 0; r < kWindowWords; ++r, row += stride) {
    asm("" : "+r"(row));  // Or the compiler keeps a pointer for each row, and spills them.
#if JAXOPS_VECTOR_BYTES > 16
    square[r] = LoadHalves(row, row + kWindowWords * stride);
#else
    square[r] = LoadBits<Uints>(row);
#endif
  }
  Transpose(square);
  JAXOPS_UNROLL
  for (int i = 0; i < kWindowWords; ++i) StoreBits(square[i], words + i * kTurnBytes);
}

// Gives `words` the bytes [first, first + count) of kLanes rows, as LaneReader reads them. Rows
// past the part's last are zeros.
[[gnu::noinline]] static void TransposeRows(const Part& part, int64_t first_row, int64_t first,
                                            int64_t count, uint8_t* words, Prefetcher& prefetcher) {
  const int64_t row_bytes = part.weight->row_bytes, rows = part.row_count - first_row;
  const uint8_t* const from = part.rows + (rows > 0 ? first_row * row_bytes : 0) + first;
  // A window may reach into the next row, but not past the last.
  const int64_t readable = (rows - kLanes + 1) * row_bytes - first;
  Prefetcher next = prefetcher;
  int64_t at = 0;
  for (const int64_t end = std::min(count, readable - kWindow + 1); at < end; at += kWindow) {
    next.Advance<kLanes * kWindow / 2>();
    TransposeWindow(from + at, row_bytes, words + at * kGroupRows);
  }
  prefetcher = next;
  for (; at < count; at += kWindow) {
    uint8_t padded[kLanes][kWindow] = {};
    for (int r = 0; r < std::min<int64_t>(rows, kLanes); ++r) {
      std::memcpy(padded[r], from + r * row_bytes + at, std::min<int64_t>(count - at, kWindow));
    }
    TransposeWindow(padded[0], kWindow, words + at * kGroupRows);
  }
}

// Where kLanes interleaved rows begin. The part must be whole groups; rows past its last are those
// of its last group.
JAXOPS_INLINE const uint8_t* InterleavedRows(const Part& part, int64_t first_row) {
  const int64_t place = first_row % kGroupRows;
  const int64_t group = std::min(first_row - place, part.row_count - kGroupRows);
  return part.rows + group * part.weight->row_bytes + place * 4;
}

}  // namespace jaxops
