// The checked arguments of the ops that read a dense or quantised weight.
#pragma once

#include <string_view>

#include "common/call.h"
#include "common/formats.h"

namespace jaxops {

// The rows of a *band* take turns in memory, four bytes each, so that a vector's lanes are rows.
constexpr int kBandRows = 16, kTurnBytes = 4 * kBandRows;

// Rows of `width` values: one row, a matrix, or a stack of matrices for each row of the call.
struct Weight {
  std::string_view format;  // Empty if the rows are dense.
  int64_t width = 0;
  int64_t row_bytes = 0;
  Tensor rows;
  Tensor scale;  // If present, it multiplies the values. Its core broadcasts to that of `rows`.
  const uint8_t* grid = nullptr;
  bool banded = false;  // Only for the fused ops: the rows lie in whole bands.
};

inline Weight ReadWeight(Call& call, int64_t width) {
  Require(width >= 0 && width < int64_t{1} << 40, "the width is out of range");
  Weight weight;
  weight.width = width;
  if (!call.attributes().Has("format")) return weight;
  weight.format = call.attributes().String("format");
  WithFormat(weight.format, [&](auto format) {
    using Format = decltype(format);
    weight.row_bytes = CeilDiv(width, Format::kBlockSize) * Format::kBlockBytes;
    if (Format::kGridEntries == 0) return;
    const Tensor grid = call.Shared("grid", DType::kU8, {Format::kGridEntries, 2});
    weight.grid = reinterpret_cast<const uint8_t*>(grid.data);
  });
  return weight;
}

// A matrix, or with `stacked` several. Either way its core is given as [matrices, rows, ...].
inline Weight ReadMatrices(Call& call, int64_t width, bool stacked) {
  Weight weight = ReadWeight(call, width);
  const bool dense = weight.format.empty();
  const DTypes dtypes = dense ? kFloats : DType::kU8;
  const int64_t columns = dense ? width : weight.row_bytes;
  if (stacked) {
    weight.rows = call.Shared("weight", dtypes, {kAny, kAny, columns});
    weight.scale = call.OptionalShared("scale", DType::kF32, {kAny, kAny});
  } else {
    weight.rows = call.Shared("weight", dtypes, {kAny, columns});
    weight.scale = call.OptionalShared("scale", DType::kF32, {kAny});
    for (Tensor* tensor : {&weight.rows, &weight.scale}) {
      tensor->dims[2] = tensor->dims[1];
      tensor->dims[1] = tensor->dims[0];
      tensor->dims[0] = 1;
    }
  }
  weight.row_bytes = columns * SizeOf(weight.rows.dtype);
  for (int i = 0; weight.scale && i < 2; ++i) {
    Require(weight.scale.dims[i] == 1 || weight.scale.dims[i] == weight.rows.dims[i],
            "scale does not broadcast to the weight's rows");
  }
  return weight;
}

inline void RequireBands(const Weight& weight) {
  Require(
      !weight.format.empty() && weight.rows.dims[1] % kBandRows == 0 && weight.row_bytes % 4 == 0,
      "this weight cannot lie in bands");
}

// The address of row `index` of a matrix, for the call's row `row`.
JAXOPS_HOST_DEVICE inline const uint8_t* RowOf(const Tensor& rows, int64_t row, int64_t matrix,
                                               int64_t index) {
  return rows.Row<const uint8_t>(row, (matrix * rows.dims[1] + index) * rows.dims[2]);
}

// What multiplies that row.
JAXOPS_HOST_DEVICE inline const float* ScaleOf(const Tensor& scale, int64_t row, int64_t matrix,
                                               int64_t index) {
  return scale.Row<const float>(
      row, (scale.dims[0] == 1 ? 0 : matrix * scale.dims[1]) + (scale.dims[1] == 1 ? 0 : index));
}

// What `project` does around its product, in this order.
struct ProjectSteps {
  bool gated = false;  // x is a gate and then the values, which silu(gate) multiplies.
  Tensor norm;         // The weight of an RMS norm.
  float eps = 0;
  Tensor residual;  // The result is residual + factor * product.
  float factor = 1;
};

// linear and project, and their forms for experts, where one that does not exist gives zeros.
struct LinearArgs {
  Tensor x, experts, out;
  Weight weight;
  bool exact;
};

inline LinearArgs ReadLinearArgs(Call& call, bool with_experts) {
  LinearArgs args;
  args.x = call.Input("x", kFloats, {kAny});
  if (with_experts) args.experts = call.Input("experts", DType::kS32, {});
  args.weight = ReadMatrices(call, args.x.dims[0], with_experts);
  args.out = call.Output(args.x.dtype, {args.weight.rows.dims[1]});
  args.exact = call.attributes().Int("exact");
  return args;
}

inline LinearArgs ReadProjectArgs(Call& call, bool with_experts, ProjectSteps& steps) {
  LinearArgs args{};
  if (with_experts) args.experts = call.Input("experts", DType::kS32, {});
  args.x =
      with_experts ? call.Shared("x", DType::kF32, {kAny}) : call.Input("x", DType::kF32, {kAny});
  steps.gated = call.attributes().Int("gated");
  Require(!steps.gated || args.x.dims[0] % 2 == 0, "a gated x must have two halves");
  const int64_t width = steps.gated ? args.x.dims[0] / 2 : args.x.dims[0];
  Weight& weight = args.weight = ReadMatrices(call, width, with_experts);
  const int64_t out = weight.rows.dims[1];
  weight.banded = call.attributes().Int("banded");
  if (weight.banded) RequireBands(weight);
  args.out = call.Output(DType::kF32, {out});
  if (with_experts) return args;
  steps.norm = call.OptionalShared("norm", kFloats, {width});
  steps.eps = call.attributes().Float("eps");
  steps.residual = call.OptionalInput("residual", DType::kF32, {out});
  steps.factor = call.attributes().Float("factor");
  return args;
}

// An id outside the table gives zeros.
struct EmbedArgs {
  Tensor ids, out;
  Weight weight;
};

inline EmbedArgs ReadEmbedArgs(Call& call) {
  EmbedArgs args;
  args.ids = call.Input("ids", DType::kS32, {});
  args.weight = ReadMatrices(call, call.attributes().Int("width"), false);
  args.out = call.Output(kFloats, {args.weight.width});
  return args;
}

// Here each row of the call is one row of the weight, with a scalar scale.
struct DequantizeArgs {
  Weight weight;
  Tensor out;
};

inline DequantizeArgs ReadDequantizeArgs(Call& call) {
  DequantizeArgs args;
  const Tensor rows = call.Input("weight", DType::kU8, {kAny});
  args.weight = ReadWeight(call, call.attributes().Int("width"));
  Require(!args.weight.format.empty() && rows.dims[0] == args.weight.row_bytes,
          "the weight's bytes do not match its format and width");
  args.weight.rows = rows;
  args.weight.scale = call.OptionalShared("scale", DType::kF32, {});
  args.out = call.Output(kFloats, {args.weight.width});
  return args;
}

}  // namespace jaxops
