// The arithmetic of rms_norm, which fused kernels share.
#pragma once

#include <cmath>

#include "cpu/kernel.h"

namespace jaxops {

// `out` may be `gate`.
inline void Gate(const float* x, const float* gate, int64_t count, float* out) {
  ForEachVector(count, [&](int64_t i, auto lanes) {
    Store(Load(x + i, lanes) * Silu(Load(gate + i, lanes)), out + i, lanes);
  });
}

// `out` may be `x`.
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

}  // namespace jaxops
