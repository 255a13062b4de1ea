// The checked arguments of quantize_nvfp4 and dequantize_nvfp4. Each row of a call is a matrix.
#pragma once

#include "common/call.h"

namespace jaxops {

constexpr int kNvfp4Block = 16;

// Where a matrix's block scales lie: row after row, or in CUTLASS's tiles of 128 rows by 4.
struct ScaleLayout {
  int64_t rows, columns;
  bool tiled;

  JAXOPS_HOST_DEVICE int64_t PaddedRows() const { return tiled ? RoundUp(rows, 128) : rows; }
  JAXOPS_HOST_DEVICE int64_t PaddedColumns() const { return tiled ? RoundUp(columns, 4) : columns; }
  JAXOPS_HOST_DEVICE int64_t Size() const { return PaddedRows() * PaddedColumns(); }

  // Columns 4i to 4i + 3 are neighbours in both layouts.
  JAXOPS_HOST_DEVICE int64_t Offset(int64_t row, int64_t column) const {
    if (!tiled) return row * columns + column;
    const int64_t tile = (row >> 7) * ((columns + 3) >> 2) + (column >> 2);
    return tile * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4 + (column & 3);
  }
};

struct Nvfp4Args {
  Tensor values, codes, scales, global_scale;
  ScaleLayout layout;
  bool flash_rt = false;  // The recipe; otherwise torchao's.
};

inline Nvfp4Args ReadQuantizeNvfp4Args(Call& call) {
  Nvfp4Args args;
  args.values = call.Input("x", kFloats, {kAny, kAny});
  const int64_t rows = args.values.dims[0], width = args.values.dims[1];
  Require(width % kNvfp4Block == 0, "the rows must be a multiple of 16 long");
  args.layout = {rows, width / kNvfp4Block, call.attributes().Int("tiled") != 0};
  args.global_scale = call.OptionalShared("global_scale", DType::kF32, {});
  args.codes = call.Output(DType::kU8, {rows, width / 2});
  args.scales = call.Output(DType::kF8E4M3, {args.layout.Size()});
  args.flash_rt = call.attributes().String("recipe") == "flash_rt";
  return args;
}

inline Nvfp4Args ReadDequantizeNvfp4Args(Call& call) {
  Nvfp4Args args;
  args.codes = call.Input("codes", DType::kU8, {kAny, kAny});
  const int64_t rows = args.codes.dims[0], width = 2 * args.codes.dims[1];
  Require(width % kNvfp4Block == 0, "the rows must be a multiple of 16 long");
  args.layout = {rows, width / kNvfp4Block, call.attributes().Int("tiled") != 0};
  args.scales = call.Input("scales", DType::kF8E4M3, {args.layout.Size()});
  args.global_scale = call.OptionalShared("global_scale", DType::kF32, {});
  args.values = call.Output(kFloats, {rows, width});
  return args;
}

}  // namespace jaxops
