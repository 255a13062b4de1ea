#pragma once

#include "common/ops/weights.h"

namespace jaxops {

// The floats that DecodeRow may write for a row of `width`: it decodes whole blocks.
constexpr int64_t DecodedSize(int64_t width) { return RoundUp(width, 256); }

using RowDecoder = void (*)(const Weight& weight, const uint8_t* row, float* out);

// Gives the values of a quantised row, without the weight's scale.
RowDecoder DecoderOf(std::string_view format);

// As RowOf, but of an interleaved row the bytes [begin, end) are first gathered into `spare`, at
// the same places.
const uint8_t* PartOfRow(const Weight& weight, int64_t row, int64_t matrix, int64_t index,
                         int64_t begin, int64_t end, uint8_t* spare);

inline const uint8_t* WholeRow(const Weight& weight, int64_t row, int64_t matrix, int64_t index,
                               uint8_t* spare) {
  return PartOfRow(weight, row, matrix, index, 0, weight.row_bytes, spare);
}

}  // namespace jaxops
