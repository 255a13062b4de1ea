// The SIMD layer: the chosen instruction set's primitives, and what is built from them alike
// for all. Loads widen to float32, and stores round to the memory's type.
#pragma once

#include <utility>

#include "cpu/simd/vector.h"

#if JAXOPS_VECTOR_BYTES == 64
#include "cpu/simd/avx512/floats.h"
#elif JAXOPS_VECTOR_BYTES == 32
#include "cpu/simd/avx2/floats.h"
#elif defined(JAXOPS_NEON)
#include "cpu/simd/neon/floats.h"
#elif defined(JAXOPS_VSX)
#include "cpu/simd/vsx/floats.h"
#else
#include "cpu/simd/portable/floats.h"
#endif

namespace jaxops {

JAXOPS_INLINE Floats Load(const float* from, AllLanes = {}) { return LoadBits<Floats>(from); }
JAXOPS_INLINE void Store(Floats x, float* to, AllLanes = {}) { StoreBits(x, to); }

#if JAXOPS_VECTOR_BYTES < 64  // AVX-512 masks its tails; the others copy them.
template <typename T>
Floats Load(const T* from, FirstLanes lanes) {
  T padded[kLanes] = {};
  std::memcpy(padded, from, lanes.count * sizeof(T));
  return Load(padded);
}
template <typename T>
void Store(Floats x, T* to, FirstLanes lanes) {
  T padded[kLanes];
  Store(x, padded);
  std::memcpy(to, padded, lanes.count * sizeof(T));
}
#endif

// Calls `f(offset, lanes)` for each vector of [0, count), so a tail needs no second formula.
template <typename F>
JAXOPS_INLINE void ForEachVector(int64_t count, F&& f) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) f(i, AllLanes{});
  if (i < count) f(i, FirstLanes{static_cast<int>(count - i)});
}

// Calls `f(count)` with a count in [1, kMax] as a compile-time constant.
template <int kMax, typename F>
JAXOPS_INLINE void WithConstant(int64_t count, F&& f) {
  if (count >= kMax) {
    f(std::integral_constant<int, kMax>{});
  } else if constexpr (kMax > 1) {
    WithConstant<kMax - 1>(count, f);
  }
}

// For loops over arrays of vectors, which stay in registers only when fully unrolled.
#define JAXOPS_UNROLL _Pragma("GCC unroll 32")

// Lane i of the result is lane `kSource(i)` of `a` followed by `b`.
template <auto kSource, typename V>
JAXOPS_INLINE V Shuffle(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(a, b, kSource(kLane)...);
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

// 0, 1, 2, ...
JAXOPS_INLINE Ints Iota() {
  Ints lanes;
  JAXOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes;
}

// With a NaN on either side, these give `b`.
template <typename V>
JAXOPS_INLINE V Max(V a, V b) {
  return a > b ? a : b;
}
template <typename V>
JAXOPS_INLINE V Min(V a, V b) {
  return a < b ? a : b;
}
#if JAXOPS_VECTOR_BYTES == 32
// Given a constant, GCC would compare and blend.
JAXOPS_INLINE Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
JAXOPS_INLINE Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#endif

JAXOPS_INLINE Floats Abs(Floats x) { return (Floats)((Ints)x & 0x7FFFFFFF); }

// Combines each run of `kRun` lanes, and leaves the result in all of them.
template <int kRun = kLanes, typename V, typename Combine>
JAXOPS_INLINE V Reduce(V x, Combine combine) {
  if constexpr (kRun == 1) {
    return x;
  } else {
    const V swapped = Shuffle<[](int lane) { return lane ^ (kRun / 2); }>(x, x);
    return Reduce<kRun / 2>(combine(x, swapped), combine);
  }
}

template <typename V>
JAXOPS_INLINE auto Sum(V x) {
  return Reduce(x, [](V a, V b) { return a + b; })[0];
}
template <typename V>
JAXOPS_INLINE auto MaxOf(V x) {
  return Reduce(x, [](V a, V b) { return Max(a, b); })[0];
}

// A quad is four neighbouring lanes: 16 bytes, within which shuffles are cheapest.
constexpr int kQuads = kLanes / 4;

// Transposes the 4 x 4 matrix that the four vectors hold in each quad.
template <typename V>
JAXOPS_INLINE void TransposeQuads(V& a, V& b, V& c, V& d) {
  constexpr auto kLow = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes; };
  constexpr auto kHigh = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes + 2; };
  // As 64-bit lanes, or GCC would take a general permute and a table for it.
  using Pairs = Vector<uint64_t>;
  constexpr auto kLowPairs = [](int i) { return i / 2 * 2 + i % 2 * kLanes / 2; };
  constexpr auto kHighPairs = [](int i) { return i / 2 * 2 + i % 2 * kLanes / 2 + 1; };
  const Pairs ab_low = (Pairs)Shuffle<kLow>(a, b), ab_high = (Pairs)Shuffle<kHigh>(a, b);
  const Pairs cd_low = (Pairs)Shuffle<kLow>(c, d), cd_high = (Pairs)Shuffle<kHigh>(c, d);
  a = (V)Shuffle<kLowPairs>(ab_low, cd_low);
  b = (V)Shuffle<kHighPairs>(ab_low, cd_low);
  c = (V)Shuffle<kLowPairs>(ab_high, cd_high);
  d = (V)Shuffle<kHighPairs>(ab_high, cd_high);
}

// Transposes the square that the vectors hold in each run of kRows lanes: within quads, and then
// whole quads between vectors.
template <int kStep = 4, typename V, int kRows>
JAXOPS_INLINE void Transpose(V (&rows)[kRows]) {
  if constexpr (kStep == 4) {
    JAXOPS_UNROLL
    for (int i = 0; i < kRows; i += 4)
      TransposeQuads(rows[i], rows[i + 1], rows[i + 2], rows[i + 3]);
  }
  if constexpr (kStep < kRows) {
    constexpr auto kFirst = [](int i) { return i & kStep ? kLanes + i - kStep : i; };
    constexpr auto kSecond = [](int i) { return i & kStep ? kLanes + i : i + kStep; };
    JAXOPS_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (i & kStep) continue;
      const V a = rows[i], b = rows[i + kStep];
      rows[i] = Shuffle<kFirst>(a, b);
      rows[i + kStep] = Shuffle<kSecond>(a, b);
    }
    Transpose<kStep * 2>(rows);
  }
}

}  // namespace jaxops
