// The two products of decoding: a few query heads with a list of keys, and their weights with the
// values. Both read tokens where they lie, and widen each vector once for all the heads.
#pragma once

#include "cpu/ops/attention/attention.h"

namespace jaxops::attention {

constexpr int64_t kTileTokens = 64;
// Each head takes four sums and one operand, which must stay in registers.
constexpr int kMaxHeads = kRegisters == 32 ? 4 : 3;

// Some of a head's tokens. The list goes on to a whole tile with tokens that are safe to read.
struct Listed {
  const char* data;
  int64_t stride;
  const int32_t* list;

  template <typename T>
  const T* At(int64_t i) const {
    return reinterpret_cast<const T*>(data + list[i] * stride);
  }
};

// While one product computes, it fetches what the next will read. Hardware prefetchers alone would
// leave memory idle meanwhile, and cannot follow a list.
JAXOPS_INLINE void Prefetch(const Listed& next, int64_t i, int64_t offset) {
  const uintptr_t token = reinterpret_cast<uintptr_t>(next.data) + next.list[i] * next.stride;
  __builtin_prefetch(reinterpret_cast<const void*>(token + offset), 0, 2);
}

constexpr int64_t kCacheLine = 64;

// Lane j of each quad of the result is the sum of that quad in vector j.
JAXOPS_INLINE Floats SumWithinQuads(const Floats (&x)[4]) {
  constexpr auto kLow = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes; };
  constexpr auto kHigh = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes + 2; };
  constexpr auto kLowPairs = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes; };
  constexpr auto kHighPairs = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes + 2; };
  const Floats first = Shuffle<kLow>(x[0], x[1]) + Shuffle<kHigh>(x[0], x[1]);
  const Floats second = Shuffle<kLow>(x[2], x[3]) + Shuffle<kHigh>(x[2], x[3]);
  return Shuffle<kLowPairs>(first, second) + Shuffle<kHighPairs>(first, second);
}

// With kCount == kQuads, quad j of the result is the sum of the quads of vector j.
template <int kCount = kQuads>
JAXOPS_INLINE Floats SumAcrossQuads(const Floats* x) {
  if constexpr (kCount == 1) {
    return x[0];
  } else {
    const Floats first = SumAcrossQuads<kCount / 2>(x);
    const Floats second = SumAcrossQuads<kCount / 2>(x + kCount / 2);
    return Shuffle<[](int i) { return i / 4 * 8 + i % 4; }>(first, second) +
           Shuffle<[](int i) { return i / 4 * 8 + i % 4 + 4; }>(first, second);
  }
}

// scores[h * kTileTokens + i] = queries[h * width ...] . key i, for whole vectors of i < count.
// `width` is a multiple of kLanes.
template <typename T, int kHeads>
void ScoreKeys(const float* queries, Listed keys, int64_t count, int64_t width, Listed next,
               float* scores) {
  for (int64_t first = 0; first < count; first += kLanes) {
    Floats quads[kHeads][kQuads];
    for (int quad = 0; quad < kQuads; ++quad) {
      const int64_t i = first + 4 * quad;
      for (int64_t offset = 0; offset < width * int{sizeof(T)}; offset += kCacheLine) {
        JAXOPS_UNROLL
        for (int k = 0; k < 4; ++k) Prefetch(next, i + k, offset);
      }
      Floats sums[kHeads][4] = {};
      for (int64_t channel = 0; channel < width; channel += kLanes) {
        JAXOPS_UNROLL
        for (int k = 0; k < 4; ++k) {
          const Floats key = Load(keys.At<T>(i + k) + channel);
          JAXOPS_UNROLL
          for (int h = 0; h < kHeads; ++h) {
            sums[h][k] = MulAdd(key, Load(queries + h * width + channel), sums[h][k]);
          }
        }
      }
      JAXOPS_UNROLL
      for (int h = 0; h < kHeads; ++h) quads[h][quad] = SumWithinQuads(sums[h]);
    }
    JAXOPS_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      Store(SumAcrossQuads(quads[h]), scores + h * kTileTokens + first);
    }
  }
}

template <typename T, int kHeads, int kVectors>
JAXOPS_INLINE void WeighChannels(const float* weights, Listed values, int64_t count, int64_t width,
                                 int64_t channel, Listed next, const float* decay, float* out) {
  Floats sums[kHeads][kVectors] = {};
  for (int64_t i = 0; i < count; ++i) {
    JAXOPS_UNROLL
    for (int64_t offset = 0; offset < kVectors * kLanes * int{sizeof(T)}; offset += kCacheLine) {
      Prefetch(next, i, channel * sizeof(T) + offset);
    }
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats value = Load(values.At<T>(i) + channel + v * kLanes);
      JAXOPS_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        sums[h][v] = MulAdd(value, Splat(weights[h * kTileTokens + i]), sums[h][v]);
      }
    }
  }
  JAXOPS_UNROLL
  for (int h = 0; h < kHeads; ++h) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* at = out + h * width + channel + v * kLanes;
      Store(MulAdd(Load(at), Splat(decay[h]), sums[h][v]), at);
    }
  }
}

// out[h * width ...] = itself * decay[h] + the sum of weights[h * kTileTokens + i] * value i.
template <typename T, int kHeads>
void WeighValues(const float* weights, Listed values, int64_t count, int64_t width, Listed next,
                 const float* decay, float* out) {
  int64_t channel = 0;
  for (; channel + 4 * kLanes <= width; channel += 4 * kLanes) {
    WeighChannels<T, kHeads, 4>(weights, values, count, width, channel, next, decay, out);
  }
  for (; channel < width; channel += kLanes) {
    WeighChannels<T, kHeads, 1>(weights, values, count, width, channel, next, decay, out);
  }
}

}  // namespace jaxops::attention
