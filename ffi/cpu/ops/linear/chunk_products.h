// The products of a chunk of unpacked weights with the same chunk of some tokens.
#pragma once

#include "cpu/ops/linear/chunks.h"

namespace jaxops {
namespace {

// A chunk of kLanes rows, one in each lane: its codes four at a time, and each run's numbers.
template <typename Shape>
struct Unpacked {
  using S = Shape;
  static constexpr int kOffsets = S::kScales, kMultiples = kOffsets + S::kOffsets;
  Uints codes[kChunk / 4];
  Floats numbers[kMultiples + S::kHasMultiples * S::kRuns];  // Scales, offsets and multiples.

  JAXOPS_INLINE Uints Codes(int k) const { return codes[k]; }
  JAXOPS_INLINE Floats Scale(int i) const { return numbers[i]; }
  JAXOPS_INLINE Floats Offset(int run) const { return numbers[kOffsets + run]; }
  JAXOPS_INLINE Shorts Multiple(int run) const { return (Shorts)numbers[kMultiples + run]; }
};

template <typename Merged, typename S>
JAXOPS_INLINE Unpacked<Merged> MergedRuns(const Unpacked<S>& chunk) {
  Unpacked<Merged> out;
  JAXOPS_UNROLL
  for (int k = 0; k < 4; ++k) {
    const Uints first = chunk.codes[k], second = chunk.codes[4 + k];
    out.codes[2 * k] = WithLowBytes(second << 16, first, 2);
    out.codes[2 * k + 1] = WithLowBytes(second, first >> 16, 2);
  }
  out.numbers[0] = chunk.Scale(0);
  out.numbers[1] = (Floats)WithLowBytes((Uints)chunk.Multiple(1), (Uints)chunk.Multiple(0), 2);
  return out;
}

template <typename Format>
JAXOPS_INLINE auto FoldedRuns(const Unpacked<ShapeOf<Format>>& chunk) {
  using Halves = Vector<uint16_t>;
  Unpacked<PanelShapeOf<Format>> out;
  JAXOPS_UNROLL
  for (int k = 0; k < kChunk / 4; ++k) {
    // Two codes at a time: what one borrows from the other on the way, it has returned in the end.
    const Halves centred = (Halves)chunk.codes[k] - uint16_t{Format::kZero * 0x101};
    out.codes[k] =
        (Uints)(centred * (Halves)chunk.Multiple(k / 4) + uint16_t{kFoldedZero<Format> * 0x101});
  }
  std::copy_n(chunk.numbers, std::size(out.numbers), out.numbers);
  return out;
}

// Scales the integer products that share scale `i`, and adds them to `sum`.
template <typename S>
JAXOPS_INLINE void AddScaled(Ints products, const auto& weights, const Chunk& x, int i,
                             Floats& sum) {
  sum = MulAdd(ToFloats(products), weights.Scale(i) * x.scale, sum);
  if constexpr (S::kHasOffset) {
    JAXOPS_UNROLL
    for (int run = i; run < i + S::kOffsets / S::kScales; ++run)
      sum = MulAdd(weights.Offset(run), Splat(x.sum[run]), sum);
  }
}

// Adds one chunk's products to the sums of tokens whose chunks are `stride` apart. The weights are
// Unpacked, or have the same methods.
template <typename Weights, int kTokens, int kVectors>
JAXOPS_INLINE void AddChunk(const Weights* weights, const auto* x, int64_t stride,
                            Floats (&sums)[kTokens][kVectors]) {
  using S = typename Weights::S;
  constexpr int kSteps = kChunk / 4 / S::kRuns;
  [[maybe_unused]] Ints totals[kTokens][kVectors] = {};
  JAXOPS_UNROLL
  for (int run = 0; run < S::kRuns; ++run) {
    const auto bias = [&](int t) {
      return S::kHasOffset || S::Dot::kCentre ? Ints{} : Splat(x[t * stride].bias[run]);
    };
    typename S::Dot dots[kTokens][kVectors];
    JAXOPS_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) dots[t][v].Start(bias(t));
    }
    JAXOPS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Uints codes[kVectors];
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) codes[v] = weights[v].Codes(run * kSteps + step);
      JAXOPS_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const int8_t* const values = x[t * stride].values + run * kChunk / S::kRuns;
        JAXOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) dots[t][v].Add(step, codes[v], values);
      }
    }
    JAXOPS_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Chunk& chunk = x[t * stride];
        if constexpr (S::kHasMultiples) {
          Ints& total = totals[t][v];
          total = MulAddPairs(dots[t][v].Halves(), weights[v].Multiple(run), total);
          if (run == S::kRuns - 1) AddScaled<S>(total, weights[v], chunk, 0, sums[t][v]);
        } else {
          AddScaled<S>(dots[t][v].Total(kSteps, bias(t)), weights[v], chunk, run, sums[t][v]);
        }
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
JAXOPS_INLINE void AddChunk(const Packed<S>* weights, const auto* x, int64_t stride,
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
        AddScaled<S>(dot.Total(0), weights[v], first, run, sums[t][v]);
        if (t + 1 < kTokens) AddScaled<S>(dot.Total(1), weights[v], second, run, sums[t + 1][v]);
      }
    }
  }
}
#elif JAXOPS_VECTOR_BYTES == 32
template <typename S>
struct Widened {
  Shorts codes[kChunk / 2];  // In the order of WideChunk::wide.
  Floats scale;

  JAXOPS_INLINE Widened(const Unpacked<S>& chunk) : scale(chunk.Scale(0)) {
    static_assert(S::kRuns == 1 && !S::kHasOffset);
    JAXOPS_UNROLL
    for (int k = 0; k < kChunk / 4; ++k) {
      codes[k] = EvenBytes(chunk.codes[k]);
      codes[kChunk / 4 + k] = OddBytes(chunk.codes[k]);
    }
  }
};

template <typename S, int kTokens, int kVectors>
JAXOPS_INLINE void AddChunk(const Widened<S>* weights, const auto* x, int64_t stride,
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
using Packed = std::conditional_t<kWidens<S>, Widened<S>, Unpacked<S>>;
#else
template <typename S>
using Packed = Unpacked<S>;
#endif

}  // namespace
}  // namespace jaxops
