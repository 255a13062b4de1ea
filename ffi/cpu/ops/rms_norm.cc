#include "cpu/ops/rms_norm.h"

#include "cpu/ops/activations.h"

namespace jaxops {
namespace {

void RmsNorm(Call& call, Threads& threads) {
  const Tensor x = call.Input("x", kFloats, {kAny});
  const int64_t width = x.dims[0];
  const Tensor weight = call.OptionalShared("weight", kFloats, {width});
  const Tensor gate = call.OptionalInput("gate", kFloats, {width});
  const Tensor out = call.Output(x.dtype, {width});
  const float eps = call.attributes().Float("eps");
  const int64_t groups = call.attributes().Int("groups");
  Require(groups > 0 && width % groups == 0, "groups must divide the width");
  if (width == 0) return;
  const int64_t run = width / groups;

  threads.ForRanges(call.rows(), width, [&](int64_t begin, int64_t end) {
    const Scratch<float> wide_x(width), wide_weight(width), gated(width);
    for (int64_t row = begin; row < end; ++row) {
      const float* scales =
          weight ? AsFloats(weight.Row(row), weight.dtype, width, wide_weight) : nullptr;
      const float* values = AsFloats(x.Row(row), x.dtype, width, wide_x);
      if (gate) {
        Activate<Silu>(AsFloats(gate.Row(row), gate.dtype, width, gated), values, width, gated);
        values = gated;
      }
      WithFloat(out.dtype, [&]<typename T>(T*) {
        for (int64_t i = 0; i < width; i += run) {
          Normalize(values + i, scales ? scales + i : nullptr, run, eps, out.Row<T>(row, i));
        }
      });
    }
  });
}

JAXOPS_HANDLER("rms_norm", RmsNorm);

}  // namespace
}  // namespace jaxops
