// Logits as unnormalised probabilities: their sums, and draws from them.
#pragma once

#include <cmath>

#include "cpu/ops/select/lanes.h"

namespace jaxops {

// NaN and the lanes past the end become -inf, and -0 becomes +0.
template <typename Lanes>
JAXOPS_INLINE Floats LoadLogits(const float* from, Lanes lanes) {
  return Padded(Max(Load(from, lanes), Splat(-kInfinity)) + 0.0f, -kInfinity, lanes);
}

inline float LargestLogit(const float* logits, int64_t count) {
  const int64_t whole = count / kLanes;
  const Floats best =
      MaxOver(whole, Splat(-kInfinity), [&](int64_t i) { return Load(logits + i * kLanes); });
  const FirstLanes rest{static_cast<int>(count % kLanes)};
  return MaxOf(Max(best, LoadLogits(logits + whole * kLanes, rest)));
}

// A row of logits as float32: itself, or else widened into `spare`.
inline const float* LogitsOf(const Tensor& logits, int64_t row, float* spare) {
  return AsFloats(logits.Row(row), logits.dtype, logits.row_size, spare);
}

// Weighs logits against their maximum, which weighs 1 and must be above -inf.
struct Weights {
  float maximum, scale = 1;

  // A row of -inf gets a finite maximum, and so weighs nothing.
  static Weights Of(const float* logits, int64_t count) {
    return {std::max(LargestLogit(logits, count), std::numeric_limits<float>::lowest())};
  }

  // Min turns inf - inf into 0.
  JAXOPS_INLINE Floats Logarithms(Floats logits) const {
    return Min((logits - maximum) * scale, Floats{});
  }
  JAXOPS_INLINE Floats operator()(Floats logits) const {
    return ExpOfNonPositive(Logarithms(logits));
  }
};

// Sums are float32 only within a block, or a long tail of small weights would vanish in rounding.
constexpr int64_t kSumBlock = 32 * kLanes;

// The sum of `terms(i, lanes)` over the block at `first`. A term must be zero where its logit is
// -inf or past the end; so most blocks of a filtered row need no exponentials.
template <typename Terms>
JAXOPS_INLINE float BlockSum(const float* logits, int64_t first, int64_t count,
                             const Terms& terms) {
  const int64_t size = std::min(kSumBlock, count - first);
  if (logits[first] == -kInfinity && LargestLogit(logits + first, size) == -kInfinity) return 0;
  Floats sum = {};
  ForEachVector(size, [&](int64_t i, auto lanes) { sum += terms(first + i, lanes); });
  return Sum(sum);
}

template <typename Terms>
JAXOPS_INLINE double SumOver(const float* logits, int64_t count, const Terms& terms) {
  double sum = 0;
  for (int64_t first = 0; first < count; first += kSumBlock) {
    sum += BlockSum(logits, first, count, terms);
  }
  return sum;
}

// The terms that are the weights of `logits`.
inline auto WeightsOf(const float* logits, Weights weights) {
  return [=](int64_t i, auto lanes) { return weights(LoadLogits(logits + i, lanes)); };
}

// A row's softmax. Without a logit above -inf, every probability is 0.
struct Softmax {
  Weights weights;
  float total;

  Softmax(const float* logits, int64_t count)
      : weights(Weights::Of(logits, count)),
        total(std::max(SumOver(logits, count, WeightsOf(logits, weights)), 1.0)) {}

  JAXOPS_INLINE Floats operator()(Floats logits) const { return weights(logits) * (1 / total); }
  float Of(const float* logit) const { return (*this)(LoadLogits(logit, FirstLanes{1}))[0]; }
};

// The first place at which the running sum of `weights(i, lanes)` passes `uniform` of the whole,
// or -1 if all are zero. Rounding never picks a place of no weight.
template <typename Terms>
int64_t Draw(const float* logits, int64_t count, float uniform, const Terms& weights) {
  const auto pass = [](const float* terms, int64_t size, double& remaining) {
    int64_t last = -1;
    for (int64_t i = 0; i < size; ++i) {
      if (!(terms[i] > 0)) continue;
      if (terms[i] > remaining) return i;
      remaining -= terms[last = i];
    }
    remaining = kInfinity;
    return last;
  };
  const int64_t blocks = CeilDiv(count, kSumBlock);
  const Scratch<float> sums(blocks);
  double total = 0;
  for (int64_t b = 0; b < blocks; ++b)
    total += sums[b] = BlockSum(logits, b * kSumBlock, count, weights);
  double remaining = uniform * total;
  const int64_t first = pass(sums, blocks, remaining) * kSumBlock;
  if (first < 0) return -1;

  const int64_t size = std::min(kSumBlock, count - first);
  float terms[kSumBlock];
  ForEachVector(size, [&](int64_t i, auto lanes) { Store(weights(first + i, lanes), terms + i); });
  return first + pass(terms, size, remaining);
}

}  // namespace jaxops
