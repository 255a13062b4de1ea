// The decays between the tokens of a chunk, and the gradient of each token's own.
#pragma once

#include "cpu/matrix/matrix.h"

namespace jaxops {

// Longer chunks spend more on their triangles, and shorter ones on keeping states.
constexpr int kChunkTokens = 32;
constexpr int kChunkVectors = kChunkTokens / kLanes;
static_assert(kChunkTokens % kColumnMultiple == 0);

struct PerToken {
  alignas(Floats) float values[kChunkTokens];
  operator float*() { return values; }
  operator const float*() const { return values; }
};

// What is left of a token, or of the chunk's first state, at a later place. These are running
// products, as in the recurrence, so nothing cancels.
struct ChunkDecays {
  alignas(Floats) float between[kChunkTokens][kChunkTokens];  // [later, earlier]; zero above.
  PerToken since_start, to_end;
  float across;

  void Load(const float* logarithms) {
    PerToken decays;
    for (int j = 0; j < kChunkTokens; j += kLanes) {
      Store(Exp(jaxops::Load(logarithms + j)), decays + j);
    }
    Floats weights[kChunkVectors] = {};
    float product = 1;
    for (int i = 0; i < kChunkTokens; ++i) {
      since_start[i] = product *= decays[i];
      JAXOPS_UNROLL
      for (int j = 0; j < kChunkTokens; j += kLanes) {
        Floats& w = weights[j / kLanes];
        w = Iota() + j == i ? Splat(1.0f) : w * decays[i];
        Store(w, between[i] + j);
      }
    }
    std::copy_n(between[kChunkTokens - 1], kChunkTokens, to_end.values);
    across = product;
  }
};

// Each of those decays times its gradient.
struct DecayTerms {
  alignas(Floats) float between[kChunkTokens][kChunkTokens];
  PerToken since_start, to_end;
  float across;

  // The gradient of a token's logarithm is the sum of the terms whose decays it is a factor of.
  // Differences of running sums would leave rounding errors where a decay of zero leaves nothing.
  void SumForEachToken(float* gradients) const {
    Floats from_earlier[kChunkVectors];
    JAXOPS_UNROLL
    for (int j = 0; j < kChunkTokens; j += kLanes) from_earlier[j / kLanes] = Load(to_end + j);
    float from_start = across;
    for (int i = kChunkTokens - 1; i >= 0; --i) {
      Floats sum = {};
      JAXOPS_UNROLL
      for (int j = 0; j < kChunkTokens; j += kLanes) {
        from_earlier[j / kLanes] += Load(between[i] + j);
        sum += Iota() + j < i ? from_earlier[j / kLanes] : Floats{};
      }
      from_start += since_start[i];
      gradients[i] = from_start + Sum(sum);
    }
  }
};

}  // namespace jaxops
