// The activations, each with an optional gate.
#pragma once

#include "cpu/kernel.h"

namespace jaxops {

// x times the normal distribution function.
JAXOPS_INLINE Floats Gelu(Floats x) {
  // The tail beyond |x| is exp(-x² / 2) times this polynomial in t: a minimax fit, good to 5e-7.
  const Floats t = 1.0f / MulAdd(Abs(x), Splat(0.25f), Splat(1.0f));
  Floats p = Splat(-0.0290087013f);
  for (const float c : {0.0429803969f, 0.0807744474f, 0.00579497327f, 0.115647707f, 0.082736701f,
                        0.101448818f, 0.0996254472f}) {
    p = MulAdd(p, t, Splat(c));
  }
  const Floats tail = p * t * ExpOfNonPositive(-0.5f * x * x);
  return x * (x < 0 ? tail : 1.0f - tail);
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
JAXOPS_INLINE Floats GeluTanh(Floats x) {
  constexpr float kLinear = 2 * 0.7978845608f, kCubic = kLinear * 0.044715f;
  return x * Sigmoid(x * MulAdd(x * x, Splat(kCubic), Splat(kLinear)));
}

JAXOPS_INLINE Floats SquaredRelu(Floats x) { return x < 0 ? Floats{} : x * x; }

// `values`, unless it is null, multiplies the result. `out` may be `x`.
template <Floats kFunction(Floats)>
void Activate(const float* x, const float* values, int64_t count, float* out) {
  ForEachVector(count, [&](int64_t i, auto lanes) {
    const Floats y = kFunction(Load(x + i, lanes));
    Store(values ? Load(values + i, lanes) * y : y, out + i, lanes);
  });
}

using Activation = void (*)(const float* x, const float* values, int64_t count, float* out);

// Null if there is no name.
inline Activation ActivationNamed(std::string_view name) {
  if (name == "silu") return Activate<Silu>;
  if (name == "gelu") return Activate<Gelu>;
  if (name == "gelu_tanh") return Activate<GeluTanh>;
  if (name == "relu2") return Activate<SquaredRelu>;
  Require(name.empty(), "there is no such activation");
  return nullptr;
}

}  // namespace jaxops
