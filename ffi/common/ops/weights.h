// The checked arguments of the ops that read a dense or quantised weight.
#pragma once

#include <string_view>

#include "common/call.h"
#include "common/formats.h"

namespace jaxops {

// Interleaved rows lie in *groups*, whose rows take turns in memory, a word of four bytes each. A
// vector's lanes are then rows.
constexpr int kGroupRows = 16, kTurnBytes = 4 * kGroupRows;

// Rows of `width` values: one row, a matrix, or a stack of matrices for each row of the call.
struct Weight {
  std::string_view format;  // Empty if the rows are dense.
  int64_t width = 0;
  int64_t row_bytes = 0;
  Tensor rows;
  Tensor scale;  // If present, it multiplies the values. Its core broadcasts to that of `rows`.
  const uint8_t* grid = nullptr;
  bool interleaved = false;  // Then only the first row of a group has an address.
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

// The matrices of an operand whose core is `core`, and with `stacked` begins with their count.
// Either way the tensor's dims begin with it.
template <typename... Sizes>
Tensor ReadStack(Call& call, std::string_view name, DTypes dtypes, bool stacked, Sizes... core) {
  if (stacked) return call.Shared(name, dtypes, {kAny, core...});
  Tensor tensor = call.Shared(name, dtypes, {core...});
  for (int i = sizeof...(core); i > 0; --i) tensor.dims[i] = tensor.dims[i - 1];
  tensor.dims[0] = 1;
  return tensor;
}

// A matrix, or with `stacked` several. In either layout, its dims are [matrices, rows, columns].
inline Weight ReadMatrices(Call& call, int64_t width, bool stacked) {
  Weight weight = ReadWeight(call, width);
  Tensor& rows = weight.rows;
  weight.interleaved = call.Has("row_groups");
  if (weight.format.empty()) {
    Require(!weight.interleaved, "dense rows cannot be interleaved");
    rows = ReadStack(call, "weight", kFloats, stacked, kAny, width);
    weight.row_bytes = width * SizeOf(rows.dtype);
  } else if (weight.interleaved) {
    Require(weight.row_bytes % 4 == 0, "interleaved rows must be whole words");
    rows =
        ReadStack(call, "row_groups", DType::kU8, stacked, kAny, weight.row_bytes / 4, kTurnBytes);
    rows.dims[1] *= kGroupRows;
    rows.dims[2] = weight.row_bytes;
  } else {
    rows = ReadStack(call, "weight", DType::kU8, stacked, kAny, weight.row_bytes);
  }
  if (call.Has("scale")) weight.scale = ReadStack(call, "scale", DType::kF32, stacked, kAny);
  for (int i = 0; weight.scale && i < 2; ++i) {
    Require(weight.scale.dims[i] == 1 || weight.scale.dims[i] == weight.rows.dims[i],
            "scale does not broadcast to the weight's rows");
  }
  return weight;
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

// The products. An expert that does not exist gives zeros.
struct LinearArgs {
  Tensor x, experts, out;
  Weight weight;
  Tensor bias;  // Optional float32.
  bool exact;
  bool exact_gradient = true;
};

// What fused_linear does around its product, in this order.
struct FusedSteps {
  std::string_view activation;
  bool gated = false;  // x is a gate and then the values, which the activated gate multiplies.
  Tensor norm;         // The weight of an RMS norm.
  float eps = 0;
  Tensor residual;  // The result is residual + factor * product.
  float factor = 1;
  Tensor where;  // Rows where it is false give zeros.
};

inline void ReadProduct(Call& call, int64_t width, LinearArgs& args) {
  args.weight = ReadMatrices(call, width, bool(args.experts));
  args.bias = call.OptionalShared("bias", DType::kF32, {args.weight.rows.dims[1]});
  args.exact = call.attributes().Int("exact");
}

inline LinearArgs ReadLinearArgs(Call& call, bool with_experts) {
  LinearArgs args;
  if (with_experts) args.experts = call.Input("experts", DType::kS32, {});
  args.x = with_experts ? call.Shared("x", kFloats, {kAny}) : call.Input("x", kFloats, {kAny});
  ReadProduct(call, args.x.dims[0], args);
  args.out = call.Output(args.x.dtype, {args.weight.rows.dims[1]});
  return args;
}

// The same product the other way: `x` is the result's cotangent, and `out` the input's gradient.
inline LinearArgs ReadLinearBackwardArgs(Call& call, bool with_experts) {
  LinearArgs args;
  if (with_experts) args.experts = call.Input("experts", DType::kS32, {});
  args.x = call.Input("cotangent0", kFloats, {kAny});
  args.out = call.Output(args.x.dtype | DType::kF32, {kAny});
  ReadProduct(call, args.out.dims[0], args);
  Require(args.x.dims[0] == args.weight.rows.dims[1], "the cotangent does not match the weight");
  const Attributes& attributes = call.attributes();
  args.exact_gradient = !attributes.Has("exact_gradient") || attributes.Int("exact_gradient");
  return args;
}

inline LinearArgs ReadFusedLinearArgs(Call& call, FusedSteps& steps) {
  const Attributes& attributes = call.attributes();
  LinearArgs args;
  args.x = call.Input("x", kFloats, {kAny});
  if (attributes.Has("activation")) steps.activation = attributes.String("activation");
  steps.gated = attributes.Int("gated");
  Require(!steps.gated || (args.x.dims[0] % 2 == 0 && !steps.activation.empty()),
          "a gated x must have two halves, and an activation");
  ReadProduct(call, args.x.dims[0] / (steps.gated ? 2 : 1), args);
  const int64_t out = args.weight.rows.dims[1];
  steps.norm = call.OptionalShared("norm", kFloats, {args.weight.width});
  steps.eps = attributes.Float("eps");
  steps.residual = call.OptionalInput("residual", kFloats, {out});
  steps.factor = attributes.Float("factor");
  steps.where = call.OptionalInput("where", DType::kBool, {});
  args.out = call.Output(steps.residual ? steps.residual.dtype : args.x.dtype, {out});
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
