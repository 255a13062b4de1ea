#include "cpu/quant/decode.h"

#include "cpu/quant/quad_reader.h"
#include "cpu/simd/int8.h"

namespace jaxops {
namespace {

// Blocks that lie evenly apart, as do the places for their values.
struct Series {
  int64_t count, bytes, floats;
};

template <typename Format>
void DecodeSeries(const uint8_t* from, Series blocks, const uint8_t* grid, float* out) {
  constexpr int kPieces = Format::kRun / 16;
  for (int64_t first = 0; first < blocks.count; first += kQuads) {
    const int64_t count = std::min<int64_t>(kQuads, blocks.count - first);
    const QuadReader<Format> reader(from + first * blocks.bytes, blocks.bytes, count, grid);
    for (int run = 0; run < Format::kBlockSize / Format::kRun; ++run) {
      float scales[kLanes], offsets[kLanes];
      int8_t codes[kPieces][kQuads][16];
      Store(Format::Scale(reader, run), scales);
      if constexpr (Format::kHasOffset) Store(Format::Offset(reader, run), offsets);
      JAXOPS_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        const Bytes stored = (Bytes)Format::Codes(reader, run * kPieces + piece);
        StoreBits(stored - uint8_t{Format::kZero}, codes[piece]);
      }
      for (int64_t q = 0; q < count; ++q) {
        float* const to = out + (first + q) * blocks.floats + run * Format::kRun;
        JAXOPS_UNROLL
        for (int i = 0; i < Format::kRun; i += kLanes) {
          Floats values = scales[4 * q] * Load(codes[i / 16][q] + i % 16);
          if constexpr (Format::kHasOffset) values += offsets[4 * q];
          Store(values, to + i);
        }
      }
    }
  }
}

template <typename Format>
void DecodeRows(const Weight& weight, StoredRows rows, const Matrix& out) {
  Series outer = {out.rows, rows.stride, out.pitch};
  Series inner = {CeilDiv(out.columns, Format::kBlockSize), Format::kBlockBytes,
                  Format::kBlockSize};
  // Short rows would leave quads idle, so they are decoded side by side.
  if (inner.count % kQuads && outer.count > inner.count) std::swap(inner, outer);
  for (int64_t i = 0; i < outer.count; ++i) {
    DecodeSeries<Format>(rows.first + i * outer.bytes, inner, weight.grid,
                         out.data + i * outer.floats);
  }
}

}  // namespace

RowDecoder DecoderOf(std::string_view format) {
  return WithFormat(format,
                    []<typename Format>(Format) -> RowDecoder { return DecodeRows<Format>; });
}

StoredRows PartsOfRows(const Weight& weight, int64_t row, int64_t matrix, int64_t first,
                       int64_t count, int64_t begin, int64_t end, uint8_t* spare) {
  if (!weight.interleaved) {
    return {RowOf(weight.rows, row, matrix, first) + begin, weight.row_bytes};
  }
  const int64_t start = begin / 4 * 4, stride = RoundUp(end, 4) - start;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t place = (first + i) % kGroupRows;
    const uint8_t* const words =
        RowOf(weight.rows, row, matrix, first + i - place) + start * kGroupRows + place * 4;
#pragma GCC unroll 4
    for (int64_t at = 0; at < stride; at += 4) {
      std::memcpy(spare + i * stride + at, words + at * kGroupRows, 4);
    }
  }
  return {spare + (begin - start), stride};
}

}  // namespace jaxops
