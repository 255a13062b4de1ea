// Gives a quantised weight's bytes in the order that LaneReader reads: as a band.
#pragma once

#include "cpu/ops/linear/product.h"
#include "cpu/quant/lane_reader.h"

namespace jaxops {

// The bytes of a row that are transposed at a time. Half a vector saves a round of shuffles.
constexpr int kWindow = std::max(kVectorBytes / 2, 16), kWindowWords = kWindow / 4;

JAXOPS_INLINE void TransposeWindow(const uint8_t* const (&rows)[kLanes], int64_t at,
                                   uint8_t* words) {
  Uints square[kWindowWords];
  JAXOPS_UNROLL
  for (int r = 0; r < kWindowWords; ++r) {
#if JAXOPS_VECTOR_BYTES > 16
    square[r] = LoadHalves(rows[r] + at, rows[r + kWindowWords] + at);
#else
    square[r] = LoadBits<Uints>(rows[r] + at);
#endif
  }
  Transpose(square);
  JAXOPS_UNROLL
  for (int i = 0; i < kWindowWords; ++i) StoreBits(square[i], words + i * kTurnBytes);
}

// Gives `words` the bytes [first, first + count) of kLanes rows, as LaneReader reads them. Rows
// past the part's last repeat it.
[[gnu::noinline]] static void TransposeRows(const Part& part, int64_t first_row, int64_t first,
                                            int64_t count, uint8_t* words, Prefetcher& prefetcher) {
  const int64_t row_bytes = part.weight->row_bytes;
  const uint8_t* const last = part.rows + (part.row_count - 1) * row_bytes + first;
  const uint8_t* rows[kLanes];
  JAXOPS_UNROLL
  for (int r = 0; r < kLanes; ++r)
    rows[r] = part.rows + std::min(first_row + r, part.row_count - 1) * row_bytes + first;
  // A window may reach into the next row, but not past the last.
  const int64_t readable = last - rows[kLanes - 1] + row_bytes - first;
  Prefetcher next = prefetcher;
  int64_t at = 0;
  for (const int64_t end = std::min(count, readable - kWindow + 1); at < end; at += kWindow) {
    next.Advance<kLanes * kWindow / 2>();
    TransposeWindow(rows, at, words + at * kBandRows);
  }
  prefetcher = next;
  if (at >= count) return;
  uint8_t padded[kLanes][kWindow] = {};
  const uint8_t* copies[kLanes];
  for (int r = 0; r < kLanes; ++r) {
    std::memcpy(padded[r], rows[r] + at, count - at);
    copies[r] = padded[r];
  }
  TransposeWindow(copies, 0, words + at * kBandRows);
}

// Bytes [first, first + count) of kLanes rows of a banded weight: where they lie or, if they start
// in the middle of a word, moved to `words`. The part must be whole bands; rows past its last are
// those of its last band.
JAXOPS_INLINE const uint8_t* BandedRows(const Part& part, int64_t first_row, int64_t first,
                                        int64_t count, uint8_t* words) {
  const int64_t place = first_row % kBandRows;
  const int64_t band = std::min(first_row - place, part.row_count - kBandRows);
  const uint8_t* const from =
      part.rows + band * part.weight->row_bytes + first / 4 * kTurnBytes + place * 4;
  if (first % 4 == 0) return from;
  const LaneReader reader(from, 2, 0, nullptr);
  for (int at = 0; at < count; at += 4) {
    StoreBits(reader.Uint(at, at + 4 <= count ? 4 : 2), words + at * kBandRows);
  }
  return words;
}

}  // namespace jaxops
