// Elementary functions, good to a few units in the last place. NaN goes through all of them.
#pragma once

#include <limits>

#include "cpu/simd/simd.h"

namespace jaxops {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// e^x for x <= 0, as softmax needs it: exactly 1 at 0, and exactly 0 below -87.3.
JAXOPS_INLINE Floats ExpOfNonPositive(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const Floats shifted = MulAdd(x, Splat(kLog2E), Splat(kRounder));
  const Floats n = shifted - kRounder;
  const Floats r = MulAdd(n, Splat(-kLn2Low), MulAdd(n, Splat(-kLn2High), x));
  Floats p = Splat(0.00829031325f);  // A minimax fit of e^r for |r| <= ln 2 / 2.
  p = MulAdd(p, r, Splat(0.0418979856f));
  p = MulAdd(p, r, Splat(0.166676366f));
  p = MulAdd(p, r, Splat(0.499991491f));
  p = MulAdd(p, r, Splat(0.999999707f));
  p = MulAdd(p, r, Splat(1.0f));
  const Floats two_to_n = (Floats)(((Uints)shifted + 127) << 23);
  return x < -87.3f ? Floats{} : p * two_to_n;
}

JAXOPS_INLINE Floats Exp(Floats x) {
  const Floats small = ExpOfNonPositive(-Abs(x));
  return x > 0 ? 1.0f / small : small;
}

JAXOPS_INLINE Floats Sigmoid(Floats x) {
  const Floats small = ExpOfNonPositive(-Abs(x));
  return (x < 0 ? small : Splat(1.0f)) / (1.0f + small);
}

JAXOPS_INLINE Floats Silu(Floats x) { return x * Sigmoid(x); }

JAXOPS_INLINE Floats Tanh(Floats x) {
  const Floats small = ExpOfNonPositive(-2.0f * Abs(x));
  const Floats far = (1.0f - small) / (1.0f + small);
  // Near zero that difference cancels, and the Taylor series is exact enough.
  const Floats square = x * x;
  Floats series = MulAdd(square, Splat(62.0f / 2835), Splat(-17.0f / 315));
  series = MulAdd(series, square, Splat(2.0f / 15));
  series = MulAdd(series, square, Splat(-1.0f / 3));
  return Abs(x) < 0.25f ? MulAdd(series * square, x, x) : x < 0 ? -far : far;
}

}  // namespace jaxops
