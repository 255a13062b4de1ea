// dequantize and embed: a thread for each piece of the result.
#include "gpu/divisor.h"
#include "gpu/kernel.h"
#include "gpu/ops/weights/values.h"

namespace jaxops::gpu::weights {
namespace {

constexpr int kThreads = 256;

// Row i of the result is row `ids[i]` of the weight, or without ids, row i.
template <typename Format>
__global__ void __launch_bounds__(kThreads)
    DecodeRows(Weight weight, Tensor ids, Floats out, int64_t rows, Divisor pieces) {
  const auto [row, piece] = pieces.Divide(GlobalThread());
  if (row >= rows) return;
  const int64_t id = ids ? *ids.Row<int32_t>(row) : 0;
  float values[kPiece] = {};
  if (!ids || (id >= 0 && id < weight.rows.dims[1])) {
    LoadValues<Format>(weight, RowOf(weight.rows, row, 0, id), piece, values);
    if (weight.scale) {
      const float scale = *ScaleOf(weight.scale, row, 0, id);
#pragma unroll
      for (float& value : values) value *= scale;
    }
  }
  const int64_t first = piece * kPiece;
  out = out + (row * weight.width + first);
  if (!std::is_same_v<Format, Dense> || weight.width % kPiece == 0) {
    out.Store<kPiece>(0, values);
  } else {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (first + i < weight.width) out.Set(i, values[i]);
    }
  }
}

void Decode(const Weight& weight, const Tensor& ids, const Tensor& out, int64_t rows,
            Stream& stream) {
  Require(!weight.interleaved, "the rows must not be interleaved");
  Require(weight.format.empty() || weight.width % kPiece == 0,
          "packed rows must be a multiple of 16 long");
  const int64_t pieces = CeilDiv(weight.width, kPiece);
  const auto kernel =
      WithAnyFormat(weight, []<typename Format>(Format) { return &DecodeRows<Format>; });
  Launch(stream, kernel, {CeilDiv(rows * pieces, kThreads), kThreads}, weight, ids,
         Floats{out.data, out.dtype}, rows, Divisor(pieces));
}

void Dequantize(Call& call, Stream& stream) {
  const DequantizeArgs args = ReadDequantizeArgs(call);
  Decode(args.weight, {}, args.out, call.rows(), stream);
}

void Embed(Call& call, Stream& stream) {
  const EmbedArgs args = ReadEmbedArgs(call);
  Decode(args.weight, args.ids, args.out, call.rows(), stream);
}

JAXOPS_HANDLER("dequantize", Dequantize);
JAXOPS_HANDLER("embed", Embed);

}  // namespace
}  // namespace jaxops::gpu::weights
