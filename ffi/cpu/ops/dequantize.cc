// dequantize and embed: all the rows of a weight, or the chosen ones.
#include <cfenv>

#include "cpu/kernel.h"
#include "cpu/quant/decode.h"

namespace jaxops {
namespace {

// XLA flushes subnormal floats to zero, but MXFP4 can hold them.
class KeepSubnormals {
 public:
  KeepSubnormals() {
    fegetenv(&saved_);
    fesetenv(FE_DFL_ENV);
  }
  ~KeepSubnormals() { fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

class RowWriter {
 public:
  explicit RowWriter(const Weight& weight)
      : weight_(weight),
        decode_(weight.format.empty() ? nullptr : DecoderOf(weight.format)),
        spare_(DecodedSize(weight.width)) {}

  void Write(const uint8_t* row, const float* scale, DType dtype, void* out) const {
    const int64_t width = weight_.width;
    if (!decode_)
      return Narrow(AsFloats(row, weight_.rows.dtype, width, spare_), width, dtype, out);
    {
      const KeepSubnormals keep;
      decode_(weight_, {row}, {spare_, 1, width});
    }
    if (scale) {
      ForEachVector(width, [&](int64_t i, auto lanes) {
        Store(Load(spare_ + i, lanes) * *scale, spare_ + i, lanes);
      });
    }
    Narrow(spare_, width, dtype, out);
  }

 private:
  const Weight& weight_;
  const RowDecoder decode_;
  const Scratch<float> spare_;
};

void Dequantize(Call& call, Threads& threads) {
  const DequantizeArgs args = ReadDequantizeArgs(call);
  const Weight& weight = args.weight;
  threads.ForRanges(call.rows(), weight.width, [&](int64_t begin, int64_t end) {
    const RowWriter writer(weight);
    for (int64_t row = begin; row < end; ++row) {
      const float* scale = weight.scale ? weight.scale.Row<float>(row) : nullptr;
      writer.Write(weight.rows.Row<uint8_t>(row), scale, args.out.dtype, args.out.Row(row));
    }
  });
}

void Embed(Call& call, Threads& threads) {
  const EmbedArgs args = ReadEmbedArgs(call);
  const Weight& weight = args.weight;
  if (weight.width == 0) return;
  threads.ForRanges(call.rows(), weight.width, [&](int64_t begin, int64_t end) {
    const RowWriter writer(weight);
    const Scratch<uint8_t> gathered(weight.interleaved ? weight.row_bytes : 0);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t id = *args.ids.Row<int32_t>(row);
      if (id < 0 || id >= weight.rows.dims[1]) {
        std::memset(args.out.Row(row), 0, weight.width * SizeOf(args.out.dtype));
        continue;
      }
      const float* scale = weight.scale ? ScaleOf(weight.scale, row, 0, id) : nullptr;
      const uint8_t* bytes = WholeRow(weight, row, 0, id, gathered).first;
      writer.Write(bytes, scale, args.out.dtype, args.out.Row(row));
    }
  });
}

JAXOPS_HANDLER("dequantize", Dequantize);
JAXOPS_HANDLER("embed", Embed);

}  // namespace
}  // namespace jaxops
