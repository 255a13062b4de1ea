// The arithmetic of rms_norm, which fused_linear and rope_qkv share.
#pragma once

#include <cmath>

#include "cpu/kernel.h"

namespace jaxops {

// `weight` may be null, and `out` may be `x`.
template <typename T>
void Normalize(const float* x, const float* weight, int64_t count, float eps, T* out) {
  Floats squares = {};
  ForEachVector(count, [&](int64_t i, auto lanes) {
    const Floats v = Load(x + i, lanes);
    squares = MulAdd(v, v, squares);
  });
  const float scale = 1.0f / std::sqrt(Sum(squares) / count + eps);
  ForEachVector(count, [&](int64_t i, auto lanes) {
    const Floats y = Load(x + i, lanes) * scale;
    Store(weight ? y * Load(weight + i, lanes) : y, out + i, lanes);
  });
}

}  // namespace jaxops
