// The arguments of top_k. A row's results are its best entries, ties going to the lower index, and
// then, if the row is shorter than k, index -1 with the worst value.
#pragma once

#include "common/call.h"

namespace jaxops {

struct TopKArgs {
  Tensor x;        // [n]
  Tensor lengths;  // int32 [], optional
  Tensor values;   // [k], of x's dtype
  Tensor indices;  // int32 [k]
  int64_t rows, n, k;
  bool largest, sorted;

  JAXOPS_HOST_DEVICE int64_t Length(int64_t row) const {
    return lengths ? Clamp(*lengths.Row<int32_t>(row), 0, n) : n;
  }
};

inline TopKArgs ReadTopKArgs(Call& call) {
  constexpr DTypes kIntegers = DType::kS8 | DType::kS16 | DType::kS32 | DType::kS64 | DType::kU8 |
                               DType::kU16 | DType::kU32 | DType::kU64;
  TopKArgs args;
  args.x = call.Input("x", kFloats | kIntegers, {kAny});
  args.lengths = call.OptionalShared("lengths", DType::kS32, {});
  args.rows = call.rows();
  args.n = args.x.dims[0];
  args.k = call.attributes().Int("k");
  Require(args.n <= INT32_MAX, "the rows are too long for int32 indices");
  Require(args.k >= 0 && args.k <= args.n, "k must be from 0 to the length of a row");
  args.values = call.Output(args.x.dtype, {args.k});
  args.indices = call.Output(DType::kS32, {args.k});
  args.largest = call.attributes().Int("largest");
  args.sorted = call.attributes().Int("sorted");
  return args;
}

// The bits of the value that fills the places left over: an infinity, or the integer limit.
JAXOPS_HOST_DEVICE constexpr uint64_t WorstBits(DType dtype, bool largest) {
  const uint64_t sign = uint64_t{1} << (8 * SizeOf(dtype) - 1);
  switch (dtype) {
    case DType::kF32:
      return 0x7F800000 | (largest ? sign : 0);
    case DType::kBF16:
      return 0x7F80 | (largest ? sign : 0);
    case DType::kF16:
      return 0x7C00 | (largest ? sign : 0);
    case DType::kU8:
    case DType::kU16:
    case DType::kU32:
    case DType::kU64:
      return largest ? 0 : sign | (sign - 1);
    default:
      return largest ? sign : sign - 1;
  }
}

}  // namespace jaxops
