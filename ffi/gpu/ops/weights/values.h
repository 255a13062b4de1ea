// A piece of any weight, dense or packed, as float32.
#pragma once

#include "common/ops/weights.h"
#include "gpu/ops/weights/reader.h"

namespace jaxops::gpu::weights {

// Stands where a format does, for rows of any float dtype.
struct Dense {};

template <typename Visit>
auto WithAnyFormat(const Weight& weight, Visit visit) {
  return weight.format.empty() ? visit(Dense()) : WithFormat(weight.format, visit);
}

// Rows of such a width are moved half a piece at a time, and others a value at a time.
__device__ inline bool IsAligned(int64_t width) { return width % (kPiece / 2) == 0; }

// Values past the end of the row are finite.
template <typename Format>
__device__ void LoadValues(const Weight& weight, const uint8_t* row, int64_t piece, float* values) {
  if constexpr (std::is_same_v<Format, Dense>) {
    const int64_t first = piece * kPiece;
    const Floats from = Floats{(char*)row, weight.rows.dtype} + first;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[i] = 0;
    from.Typed([&](auto* items) {
      if (IsAligned(weight.width)) {
        LoadFloats<8>(items, values);
        if (first + 8 < weight.width) LoadFloats<8>(items + 8, values + 8);
        return;
      }
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        if (first + i < weight.width) values[i] = Widen(items[i]);
      }
    });
  } else {
    constexpr uint64_t kPieces = Format::kBlockSize / kPiece;
    const uint8_t* block = row + piece / kPieces * Format::kBlockBytes;
    const Coded coded = ReadPiece<Format, false>(block, piece % kPieces, weight.grid);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      // Rounded after each step, like ggml's values.
      values[i] = __fmul_rn(coded.scale, int(coded.codes.Byte(i)) - Format::kZero);
      if constexpr (Format::kHasOffset) values[i] += coded.offset;
    }
  }
}

}  // namespace jaxops::gpu::weights
