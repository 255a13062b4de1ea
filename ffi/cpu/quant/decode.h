#pragma once

#include "common/ops/weights.h"

namespace jaxops {

// The floats that DecodeRow may write for a row of `width`: it decodes whole blocks.
constexpr int64_t DecodedSize(int64_t width) { return RoundUp(width, 256); }

using RowDecoder = void (*)(const Weight& weight, const uint8_t* row, float* out);

// Gives the values of a quantised row, without the weight's scale.
RowDecoder DecoderOf(std::string_view format);

// As RowOf, but an interleaved row is first gathered into `spare`.
const uint8_t* WholeRow(const Weight& weight, int64_t row, int64_t matrix, int64_t index,
                        uint8_t* spare);

}  // namespace jaxops
