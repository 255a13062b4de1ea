#pragma once

#include "common/ops/weights.h"
#include "cpu/matrix/matrix.h"

namespace jaxops {

// The floats that a decoder may write for a row of `width`: it decodes whole blocks.
constexpr int64_t DecodedSize(int64_t width) { return RoundUp(width, 256); }

// Some rows' bytes, in GGUF's order and from the start of a block.
struct StoredRows {
  const uint8_t* first;
  int64_t stride = 0;
};

using RowDecoder = void (*)(const Weight& weight, StoredRows rows, const Matrix& out);

// Gives the values of quantised rows, without the weight's scale.
RowDecoder DecoderOf(std::string_view format);

// The bytes [begin, end) of `count` rows from `first`. Interleaved ones are gathered into `spare`,
// as the whole words that hold them.
StoredRows PartsOfRows(const Weight& weight, int64_t row, int64_t matrix, int64_t first,
                       int64_t count, int64_t begin, int64_t end, uint8_t* spare);

inline StoredRows WholeRow(const Weight& weight, int64_t row, int64_t matrix, int64_t index,
                           uint8_t* spare) {
  return PartsOfRows(weight, row, matrix, index, 1, 0, weight.row_bytes, spare);
}

}  // namespace jaxops
