#include "cpu/quant/decode.h"

#include "cpu/quant/quad_reader.h"

namespace jaxops {
namespace {

template <typename Format>
void DecodeRow(const Weight& weight, const uint8_t* row, float* out) {
  const int64_t blocks = CeilDiv(weight.width, Format::kBlockSize);
  for (int64_t first = 0; first < blocks; first += kQuads) {
    const int64_t count = std::min<int64_t>(kQuads, blocks - first);
    const QuadReader<Format> reader(row + first * Format::kBlockBytes, Format::kBlockBytes, count,
                                    weight.grid);
    for (int piece = 0; piece < Format::kBlockSize / 16; ++piece) {
      const int run = piece * 16 / Format::kRun;
      const Uints codes = Format::Codes(reader, piece);
      const Floats scale = Format::Scale(reader, run);
      Floats values[4];
      JAXOPS_UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        values[byte] = scale * ToFloats((Ints)(codes >> 8 * byte & 255) - Format::kZero);
        if constexpr (Format::kHasOffset) values[byte] += Format::Offset(reader, run);
      }
      TransposeQuads(values[0], values[1], values[2], values[3]);
      for (int64_t q = 0; q < count; ++q) {
        float* to = out + (first + q) * Format::kBlockSize + piece * 16;
        JAXOPS_UNROLL
        for (int i = 0; i < 4; ++i) {
          std::memcpy(to + 4 * i, reinterpret_cast<const float*>(&values[i]) + 4 * q, 16);
        }
      }
    }
  }
}

}  // namespace

RowDecoder DecoderOf(std::string_view format) {
  return WithFormat(format,
                    []<typename Format>(Format) -> RowDecoder { return DecodeRow<Format>; });
}

const uint8_t* PartOfRow(const Weight& weight, int64_t row, int64_t matrix, int64_t index,
                         int64_t begin, int64_t end, uint8_t* spare) {
  if (!weight.interleaved) return RowOf(weight.rows, row, matrix, index);
  const int64_t place = index % kGroupRows;
  const uint8_t* const group = RowOf(weight.rows, row, matrix, index - place);
  for (int64_t at = begin / 4 * 4; at < end; at += 4) {
    std::memcpy(spare + at, group + at * kGroupRows + place * 4, 4);
  }
  return spare;
}

}  // namespace jaxops
