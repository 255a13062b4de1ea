#include <cmath>

#include "cpu/kernel.h"

namespace jaxops {
namespace {

// `out` may be `gate`.
void Gate(const float* x, const float* gate, int64_t count, float* out) {
  ForEachVector(count, [&](int64_t i, auto lanes) {
    Store(Load(x + i, lanes) * Silu(Load(gate + i, lanes)), out + i, lanes);
  });
}

template <typename T>
void Normalize(const float* x, const float* weight, int64_t count, float eps, T* out) {
  Floats squares = {};
  ForEachVector(count, [&](int64_t i, auto lanes) {
    const Floats v = Load(x + i, lanes);
    squares = MulAdd(v, v, squares);
  });
  const float scale = 1.0f / std::sqrt(Sum(squares) / count + eps);
  ForEachVector(count, [&](int64_t i, auto lanes) {
    Store(Load(x + i, lanes) * scale * Load(weight + i, lanes), out + i, lanes);
  });
}

void RmsNorm(Call& call, Threads& threads) {
  const Tensor x = call.Input("x", kFloats, {kAny});
  const int64_t width = x.dims[0];
  const Tensor weight = call.Shared("weight", kFloats, {width});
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
      const float* scales = AsFloats(weight.Row(row), weight.dtype, width, wide_weight);
      const float* values = AsFloats(x.Row(row), x.dtype, width, wide_x);
      if (gate) {
        Gate(values, AsFloats(gate.Row(row), gate.dtype, width, gated), width, gated);
        values = gated;
      }
      WithFloat(out.dtype, [&]<typename T>(T*) {
        for (int64_t i = 0; i < width; i += run) {
          Normalize(values + i, scales + i, run, eps, out.Row<T>(row, i));
        }
      });
    }
  });
}

JAXOPS_HANDLER("rms_norm", RmsNorm);

}  // namespace
}  // namespace jaxops
