// The products of a chunk of unpacked weights with the same chunk of some tokens.
#pragma once

#include "cpu/ops/linear/chunks.h"

namespace jaxops {
namespace {

// A chunk of kLanes rows, one in each lane: its codes four at a time, and each run's numbers.
template <typename S>
struct Unpacked {
  Uints codes[kChunk / 4];
  Floats scales[S::kRuns * (S::kHasOffset ? 2 : 1)];  // The offsets follow the scales.
};

// Scales the integer products of one run, and adds them to `sum`.
template <typename S>
JAXOPS_INLINE void AddRun(Ints products, const Unpacked<S>& weights, const Chunk& x, int run,
                          Floats& sum) {
  sum = MulAdd(ToFloats(products), weights.scales[run] * x.scale, sum);
  if constexpr (S::kHasOffset) sum = MulAdd(weights.scales[S::kRuns + run], Splat(x.sum[run]), sum);
}

// Adds one chunk's products to the sums of tokens whose chunks are `stride` apart.
template <typename S, int kTokens, int kVectors>
JAXOPS_INLINE void AddChunk(const Unpacked<S>* weights, const ChunkOf<S>* x, int64_t stride,
                            Floats (&sums)[kTokens][kVectors]) {
  constexpr int kSteps = kChunk / 4 / S::kRuns;
  JAXOPS_UNROLL
  for (int run = 0; run < S::kRuns; ++run) {
    const auto bias = [&](int t) {
      return S::kHasOffset ? Ints{} : Splat(x[t * stride].bias[run]);
    };
    typename S::Dot dots[kTokens][kVectors];
    JAXOPS_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) dots[t][v].Start(bias(t));
    }
    JAXOPS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int k = run * kSteps + step;
      JAXOPS_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const int8_t* const values = x[t * stride].values + run * kChunk / S::kRuns;
        JAXOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) dots[t][v].Add(step, weights[v].codes[k], values);
      }
    }
    JAXOPS_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        AddRun(dots[t][v].Total(kSteps, bias(t)), weights[v], x[t * stride], run, sums[t][v]);
      }
    }
  }
}

#if defined(JAXOPS_HAS_BYTE_MATRICES)
// A chunk as a panel holds it. Rearranging its codes pays only if many tokens pass it.
template <typename S>
struct Packed : Unpacked<S> {
  JAXOPS_INLINE Packed(const Unpacked<S>& chunk) : Unpacked<S>(chunk) {
    JAXOPS_UNROLL
    for (int k = 0; k < kChunk / 4; k += 2) ToByteMatrices(this->codes[k], this->codes[k + 1]);
  }
};

// Takes tokens in pairs. An odd one is paired with itself.
template <typename S, int kTokens, int kVectors>
JAXOPS_INLINE void AddChunk(const Packed<S>* weights, const ChunkOf<S>* x, int64_t stride,
                            Floats (&sums)[kTokens][kVectors]) {
  constexpr int kSteps = kChunk / 4 / S::kRuns;
  JAXOPS_UNROLL
  for (int run = 0; run < S::kRuns; ++run) {
    const auto bias = [&](const Chunk& chunk) {
      return S::kHasOffset || S::Dot::kCentre ? Ints{} : Splat(chunk.bias[run]);
    };
    JAXOPS_UNROLL
    for (int t = 0; t < kTokens; t += 2) {
      const Chunk &first = x[t * stride], &second = x[std::min(t + 1, kTokens - 1) * stride];
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        ByteMatrixDot dot;
        dot.Start(bias(first), bias(second));
        JAXOPS_UNROLL
        for (int k = run * kSteps; k < (run + 1) * kSteps; k += 2) {
          dot.Add(k, weights[v].codes + k, first.values, second.values);
        }
        AddRun(dot.Total(0), weights[v], first, run, sums[t][v]);
        if (t + 1 < kTokens) AddRun(dot.Total(1), weights[v], second, run, sums[t + 1][v]);
      }
    }
  }
}
#elif JAXOPS_VECTOR_BYTES == 32
template <typename S>
struct Widened {
  Shorts codes[kChunk / 2];  // In the order of WideChunk::wide.
  Floats scale;

  JAXOPS_INLINE Widened(const Unpacked<S>& chunk) : scale(chunk.scales[0]) {
    static_assert(S::kRuns == 1 && !S::kHasOffset);
    JAXOPS_UNROLL
    for (int k = 0; k < kChunk / 4; ++k) {
      codes[k] = EvenBytes(chunk.codes[k]);
      codes[kChunk / 4 + k] = OddBytes(chunk.codes[k]);
    }
  }
};

template <typename S, int kTokens, int kVectors>
JAXOPS_INLINE void AddChunk(const Widened<S>* weights, const WideChunk* x, int64_t stride,
                            Floats (&sums)[kTokens][kVectors]) {
  Ints dots[kTokens][kVectors] = {};
  JAXOPS_UNROLL
  for (int step = 0; step < kChunk / 2; ++step) {
    JAXOPS_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Shorts pair = (Shorts)BroadcastLane(x[t * stride].wide + 2 * step);
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        dots[t][v] = MulAddPairs(weights[v].codes[step], pair, dots[t][v]);
      }
    }
  }
  JAXOPS_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[t][v] = MulAdd(ToFloats(dots[t][v]), weights[v].scale * x[t * stride].scale, sums[t][v]);
    }
  }
}

template <typename S>
using Packed = std::conditional_t<kWidens<S>, Widened<S>, Unpacked<S> >;
#else
template <typename S>
using Packed = Unpacked<S>;
#endif

}  // namespace
}  // namespace jaxops
