// The two products of decoding: a few columns with a list of keys, and their weights with the
// values. Both read tokens where they lie, and widen each vector once for all the columns.
#pragma once

#include <bit>
#include <utility>

#include "cpu/ops/attention/attention.h"

namespace jaxops::attention {

constexpr int64_t kTileTokens = 128;

// Each column takes four sums and one factor, which must stay in registers. int8 costs more to
// widen, so it takes four columns at once even if that leaves each only two sums.
template <typename T>
constexpr int kMaxShare = kRegisters == 32 || sizeof(T) == 1 ? 4 : 3;

// Where the tokens of a tile lie.
struct Addresses {
  const char* of[kTileTokens];

  void Locate(const Tokens& tokens, const int32_t* list, int64_t count) {
    using Longs = Vector<int64_t>;
    const int64_t first = reinterpret_cast<intptr_t>(tokens.data), stride = tokens.stride;
    for (int64_t i = 0; i < count; i += kLanes / 2) {
      const auto indices = LoadBits<Vector<int32_t, kVectorBytes / 2>>(list + i);
      StoreBits(__builtin_convertvector(indices, Longs) * stride + first, of + i);
    }
  }

  template <typename T>
  const T* At(int64_t i) const {
    return reinterpret_cast<const T*>(of[i]);
  }
};

// While one product computes, it fetches what the next will read, at an even pace. It goes through
// kRuns runs of tokens side by side.
class Fetch {
 public:
  static int64_t RoomFor(int64_t token_bytes) {
    return kTileTokens * LinesOf(token_bytes) + kListed;
  }

  // Fetches nothing.
  Fetch() = default;

  // Plans for `count` tokens, during products that read `bytes` in all. `lines` is its memory.
  Fetch(const Addresses& next, int64_t count, int64_t token_bytes, int64_t bytes, uintptr_t* lines)
      : lines_(lines) {
    const int64_t run = count / kRuns, entries = kRuns * LinesOf(token_bytes);
    Vector<uintptr_t, kListed * sizeof(uintptr_t)> offsets, at;
    JAXOPS_UNROLL
    for (int j = 0; j < kListed; ++j) offsets[j] = j / kRuns * kCacheLine;
    for (int64_t i = 0; i < run; ++i, lines += entries) {
      JAXOPS_UNROLL
      for (int j = 0; j < kListed; ++j) {
        at[j] = reinterpret_cast<uintptr_t>(next.of[j % kRuns * run + i]);
      }
      at += offsets;
      int64_t entry = 0;
      do {
        std::memcpy(lines + entry, &at, sizeof(at));
        at += kListed / kRuns * kCacheLine;
      } while ((entry += kListed) < entries);
    }
    pace_ = ((lines - lines_) << kFraction) / std::max<int64_t>(bytes, 1);
  }

  // The product has read this many more bytes.
  template <int kBytes>
  JAXOPS_INLINE void Advance() {
    constexpr int kLines = CeilDiv(kBytes, kCacheLine);
    JAXOPS_UNROLL
    for (int i = 0; i < kLines; ++i, at_ += pace_ * (kBytes / kLines)) {
      FetchLine(lines_[at_ >> kFraction]);
    }
  }

 private:
  // A Zen 3 reads four runs half as fast again as one, and three times as fast as four neighbouring
  // tokens. A Zen 5, with AVX-512, reads one run faster, except for float32.
  static constexpr int kRuns = kVectorBytes == 64 ? 1 : 4;
  static constexpr int kListed = 4;  // Lines at a time.
  static constexpr int kFraction = 24;
  static constexpr uintptr_t kNoLine = 0;

  static int64_t LinesOf(int64_t bytes) { return std::max<int64_t>(CeilDiv(bytes, kCacheLine), 1); }

  const uintptr_t* lines_ = &kNoLine;
  uint64_t at_ = 0, pace_ = 0;  // In lines, and lines for each byte, both with a fraction.
};

// The arithmetic on tokens of type T. Floats take float32 factors: queries, or weights.
template <typename T>
struct Arithmetic {
  static constexpr int kPerLane = 1;
  using Factor = float;
  using Sums = Floats;

  JAXOPS_INLINE static Floats Widen(const T* from) { return Load(from); }
  JAXOPS_INLINE static Sums Add(Floats a, Floats b, Sums sums) { return MulAdd(a, b, sums); }
  JAXOPS_INLINE static Floats Broadcast(const Factor* from) { return Splat(*from); }
};

// int8 takes 16-bit factors, two to a lane, which halves the multiplications.
template <>
struct Arithmetic<int8_t> {
  static constexpr int kPerLane = 2;
  using Factor = int16_t;
  using Sums = Ints;

  JAXOPS_INLINE static Shorts Widen(const int8_t* from) { return LoadAsShorts(from); }
  JAXOPS_INLINE static Sums Add(Shorts a, Shorts b, Sums sums) { return MulAddPairs(a, b, sums); }
  JAXOPS_INLINE static Shorts Broadcast(const Factor* from) {
    return (Shorts)Splat(LoadBits<int32_t>(from));
  }
};

#if defined(JAXOPS_HAS_HALF_DOT)
// For scores only: float16 keys times the bits of float16 queries, with nothing to widen.
struct HalfArithmetic {
  static constexpr int kPerLane = 2;
  using Factor = int16_t;
  using Sums = Floats;

  JAXOPS_INLINE static Floats Widen(const Half* from) { return LoadBits<Floats>(from); }
  JAXOPS_INLINE static Sums Add(Floats a, Floats b, Sums sums) {
    return AddHalfProducts(sums, a, b);
  }
};
#endif

// Rounds whole vectors of floats to factors whose dot product with int8 cannot overflow, and
// returns their scale, which carries any NaN or infinity.
inline float RoundToFactors(const float* from, int64_t count, int16_t* to) {
  const float limit = count <= 512 ? INT16_MAX : (1 << 24) / count - 1;
  Ints largest = {};  // As integers, magnitudes keep their order and NaN is above them all.
  for (int64_t i = 0; i < count; i += kLanes) largest = Max(largest, (Ints)Abs(Load(from + i)));
  const float magnitude = std::bit_cast<float>(MaxOf(largest));
  const float multiplier = limit / std::max(magnitude, 1e-33f);
  for (int64_t i = 0; i < count; i += kLanes) StoreInt16(Load(from + i) * multiplier, to + i);
  return 1 / multiplier;
}

// Lane j of each quad of the result is the sum of that quad in vector j.
template <typename V>
JAXOPS_INLINE V SumWithinQuads(const V (&x)[4]) {
  constexpr auto kLow = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes; };
  constexpr auto kHigh = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes + 2; };
  constexpr auto kLowPairs = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes; };
  constexpr auto kHighPairs = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes + 2; };
  const V first = Shuffle<kLow>(x[0], x[1]) + Shuffle<kHigh>(x[0], x[1]);
  const V second = Shuffle<kLow>(x[2], x[3]) + Shuffle<kHigh>(x[2], x[3]);
  return Shuffle<kLowPairs>(first, second) + Shuffle<kHighPairs>(first, second);
}

// With kCount == kQuads, quad j of the result is the sum of the quads of vector j.
template <int kCount = kQuads, typename V>
JAXOPS_INLINE V SumAcrossQuads(const V* x) {
  if constexpr (kCount == 1) {
    return x[0];
  } else {
    const V first = SumAcrossQuads<kCount / 2>(x);
    const V second = SumAcrossQuads<kCount / 2>(x + kCount / 2);
    return Shuffle<[](int i) { return i / 4 * 8 + i % 4; }>(first, second) +
           Shuffle<[](int i) { return i / 4 * 8 + i % 4 + 4; }>(first, second);
  }
}

// scores[c * kTileTokens + i] = queries[c * width ...] . key i, for whole vectors of i < count.
// `width` fills whole vectors.
template <typename T, int kColumns, typename A = Arithmetic<T>>
void ScoreKeys(const typename A::Factor* queries, const Addresses& keys, int64_t count,
               int64_t width, Fetch& next, float* scores) {
  Fetch fetch = next;  // In registers.
  constexpr int kKeys = 5 * kColumns < kRegisters ? 4 : 2;
  for (int64_t first = 0; first < count; first += kLanes) {
    typename A::Sums quads[kColumns][kQuads];
    for (int quad = 0; quad < kQuads; ++quad) {
      const int64_t i = first + 4 * quad;
      typename A::Sums sums[kColumns][4] = {};
      JAXOPS_UNROLL
      for (int part = 0; part < 4; part += kKeys) {
        for (int64_t channel = 0; channel < width; channel += kLanes * A::kPerLane) {
          fetch.Advance<kKeys * kLanes * A::kPerLane * sizeof(T)>();
          JAXOPS_UNROLL
          for (int k = part; k < part + kKeys; ++k) {
            auto key = A::Widen(keys.At<T>(i + k) + channel);
            JAXOPS_UNROLL
            for (int c = 0; c < kColumns; ++c) {
              const auto query = LoadBits<decltype(key)>(queries + c * width + channel);
              sums[c][k] = A::Add(key, query, sums[c][k]);
            }
          }
        }
      }
      JAXOPS_UNROLL
      for (int c = 0; c < kColumns; ++c) quads[c][quad] = SumWithinQuads(sums[c]);
    }
    JAXOPS_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      Store(__builtin_convertvector(SumAcrossQuads(quads[c]), Floats),
            scores + c * kTileTokens + first);
    }
  }
  next = fetch;
}

// Adds to sums[c][v] the products of factors[c * stride + i] and `operand(i, v)`, for i < count.
template <typename A, int kColumns, int kVectors, typename Operand>
JAXOPS_INLINE void SumProducts(const typename A::Factor* factors, int64_t stride, int64_t count,
                               typename A::Sums (&sums)[kColumns][kVectors], Operand operand) {
  for (int64_t i = 0; i < count; i += A::kPerLane) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto x = operand(i, v);
      JAXOPS_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        sums[c][v] = A::Add(x, A::Broadcast(factors + c * stride + i), sums[c][v]);
      }
    }
  }
}

// For many columns, transposing keys once costs less than summing the lanes of each score.
// Writes [width][kKeysPerBlock].
constexpr int64_t kKeysPerBlock = 4 * kLanes;

template <typename T>
void TransposeKeys(const Addresses& keys, int64_t first, int64_t count, int64_t width, Fetch& next,
                   float* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    for (int64_t channel = 0; channel < width; channel += kLanes) {
      next.Advance<kLanes * kLanes * sizeof(T)>();
      Floats block[kLanes];
      JAXOPS_UNROLL
      for (int k = 0; k < kLanes; ++k) block[k] = Load(keys.At<T>(first + i + k) + channel);
      Transpose(block);
      JAXOPS_UNROLL
      for (int k = 0; k < kLanes; ++k) Store(block[k], to + (channel + k) * kKeysPerBlock + i);
    }
  }
}

template <int kColumns>
void ScoreTransposedKeys(const float* queries, const float* keys, int64_t width, float* scores) {
  Floats sums[kColumns][4] = {};
  SumProducts<Arithmetic<float>>(queries, width, width, sums, [&](int64_t channel, int v) {
    return Load(keys + channel * kKeysPerBlock + v * kLanes);
  });
  JAXOPS_UNROLL
  for (int c = 0; c < kColumns; ++c) {
    JAXOPS_UNROLL
    for (int v = 0; v < 4; ++v) Store(sums[c][v], scores + c * kTileTokens + v * kLanes);
  }
}

// Where the weighted values of some columns are summed.
struct Weighted {
  float* sums;  // [columns][width]
  int64_t width;
  const float* decays;  // What each column's earlier sums shrink by.
  const float* scales;  // Of each column's 16-bit weights.
};

// Vector v of two int8 tokens, their channels paired. Quads alternate between vectors 2n and
// 2n + 1, since shuffles within a quad are the cheapest.
JAXOPS_INLINE Shorts PairedChannels(const int8_t* a, const int8_t* b, int v) {
  constexpr auto kLow = [](int i) { return i / 8 * 8 + i % 8 / 2 + i % 2 * 2 * kLanes; };
  constexpr auto kHigh = [](int i) { return i / 8 * 8 + i % 8 / 2 + i % 2 * 2 * kLanes + 4; };
  const Shorts x = LoadAsShorts(a + v / 2 * 2 * kLanes), y = LoadAsShorts(b + v / 2 * 2 * kLanes);
  return v % 2 ? Shuffle<kHigh>(x, y) : Shuffle<kLow>(x, y);
}

// Vector v of the sums of such pairs, with its channels in order again.
JAXOPS_INLINE Ints InOrder(const Ints* sums, int v) {
  constexpr auto kFirst = [](int i) { return i / 4 % 2 * kLanes + i / 8 * 4 + i % 4; };
  constexpr auto kSecond = [](int i) {
    return (i + kLanes) / 4 % 2 * kLanes + (i + kLanes) / 8 * 4 + i % 4;
  };
  const Ints low = sums[v / 2 * 2], high = sums[v / 2 * 2 + 1];
  return v % 2 ? Shuffle<kSecond>(low, high) : Shuffle<kFirst>(low, high);
}

template <typename T, int kColumns, int kVectors, typename A = Arithmetic<T>>
JAXOPS_INLINE void WeighChannels(const typename A::Factor* weights, const Addresses& values,
                                 int64_t count, int64_t channel, Fetch& next, const Weighted out) {
  typename A::Sums sums[kColumns][kVectors] = {};
  Fetch fetch = next;  // In registers.
  SumProducts<A>(weights, kTileTokens, count, sums, [&](int64_t i, int v) {
    if (v == 0) fetch.Advance<kVectors * kLanes * A::kPerLane * sizeof(T)>();
    if constexpr (A::kPerLane == 2) {
      return PairedChannels(values.At<T>(i) + channel, values.At<T>(i + 1) + channel, v);
    } else {
      return Load(values.At<T>(i) + channel + v * kLanes);
    }
  });
  next = fetch;
  JAXOPS_UNROLL
  for (int c = 0; c < kColumns; ++c) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* at = out.sums + c * out.width + channel + v * kLanes;
      if constexpr (A::kPerLane == 2) {
        const Floats sum = ToFloats(InOrder(sums[c], v)) * out.scales[c];
        Store(MulAdd(Load(at), Splat(out.decays[c]), sum), at);
      } else {
        Store(MulAdd(Load(at), Splat(out.decays[c]), sums[c][v]), at);
      }
    }
  }
}

// Adds weights[c * kTileTokens + i] * value i to each column's decayed sums, for i < count.
template <typename T, int kColumns, typename A = Arithmetic<T>>
void WeighValues(const typename A::Factor* weights, const Addresses& values, int64_t count,
                 Fetch& next, Weighted out) {
  constexpr int kWide = A::kPerLane == 2 && kRegisters < 32 ? 2 : 4;  // Pairing takes registers.
  int64_t channel = 0;
  for (; channel + kWide * kLanes <= out.width; channel += kWide * kLanes) {
    WeighChannels<T, kColumns, kWide>(weights, values, count, channel, next, out);
  }
  for (; channel < out.width; channel += A::kPerLane * kLanes) {
    WeighChannels<T, kColumns, A::kPerLane>(weights, values, count, channel, next, out);
  }
}

}  // namespace jaxops::attention
