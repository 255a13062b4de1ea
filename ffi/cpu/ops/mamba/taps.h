// The convolution of one token. Channels lie in rows of scratch, `kPitch` floats apart.
#pragma once

#include <array>

#include "cpu/kernel.h"
#include "cpu/simd/bytes.h"

namespace jaxops {

constexpr int kUsualTaps = 4;

// Calls `f(taps)`, with a constant for the usual number.
template <typename F>
JAXOPS_INLINE void WithTaps(int64_t taps, F f) {
  taps == kUsualTaps ? f(std::integral_constant<int, kUsualTaps>{}) : f(taps);
}

// Turns [kLanes, kUsualTaps] into a vector per tap.
JAXOPS_INLINE std::array<Floats, kUsualTaps> LoadTaps(const float* weight) {
#if JAXOPS_VECTOR_BYTES == 32
  // AVX2 shuffles quickly only within halves, so the loads cross them.
  const auto part = [&](int i) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(weight + i * kUsualTaps);
    return (Floats)LoadHalves(bytes, bytes + 2 * kVectorBytes);
  };
  std::array taps = {part(0), part(1), part(2), part(3)};
  TransposeQuads(taps[0], taps[1], taps[2], taps[3]);
  return taps;
#else
  constexpr auto kEven = [](int i) { return 2 * i; };
  constexpr auto kOdd = [](int i) { return 2 * i + 1; };
  const auto part = [&](int i) { return Load(weight + i * kLanes); };
  const Floats even[] = {Shuffle<kEven>(part(0), part(1)), Shuffle<kEven>(part(2), part(3))};
  const Floats odd[] = {Shuffle<kOdd>(part(0), part(1)), Shuffle<kOdd>(part(2), part(3))};
  return {Shuffle<kEven>(even[0], even[1]), Shuffle<kEven>(odd[0], odd[1]),
          Shuffle<kOdd>(even[0], even[1]), Shuffle<kOdd>(odd[0], odd[1])};
#endif
}

// Turns [count, taps] into a row per tap. For a few tokens, doing so by scalars would cost more
// than the convolution.
template <int64_t kPitch>
void SplitTaps(const float* weight, int64_t count, int64_t taps, float* rows) {
  int64_t c = 0;
  for (; taps == kUsualTaps && c + kLanes <= count; c += kLanes) {
    const auto vectors = LoadTaps(weight + c * kUsualTaps);
    JAXOPS_UNROLL
    for (int k = 0; k < kUsualTaps; ++k) Store(vectors[k], rows + k * kPitch + c);
  }
  for (; c < count; ++c) {
    for (int64_t k = 0; k < taps; ++k) rows[k * kPitch + c] = weight[c * taps + k];
  }
}

// One token's outputs, from `taps` rows of inputs. `Count` is an integer or a constant.
template <int64_t kPitch, typename Count, typename T>
void Convolve(const float* inputs, const float* weights, const float* bias, Count taps, bool silu,
              int64_t count, T* y) {
  ForEachVector(count, [&](int64_t c, auto lanes) __attribute__((always_inline)) {
    Floats sum = Load(bias + c, lanes);
    const int64_t rows = taps;
#pragma GCC unroll 4
    for (int64_t k = 0; k < rows; ++k) {
      sum =
          MulAdd(Load(inputs + k * kPitch + c, lanes), Load(weights + k * kPitch + c, lanes), sum);
    }
    Store(silu ? Silu(sum) : sum, y + c, lanes);
  });
}

}  // namespace jaxops
