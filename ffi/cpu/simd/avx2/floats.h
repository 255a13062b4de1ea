// Eight lanes. portable/floats.h says what each function does.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vector.h"

namespace jaxops {

constexpr int kRegisters = 16;

JAXOPS_INLINE __m128i Narrowed(__m256i x) {
  return _mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
}

JAXOPS_INLINE Floats Load(const BFloat16* from, AllLanes = {}) {
  return (Floats)((Uints)_mm256_cvtepu16_epi32(LoadBits<__m128i>(from)) << 16);
}
JAXOPS_INLINE void Store(Floats x, BFloat16* to, AllLanes = {}) {
  StoreBits(Narrowed((__m256i)ToBFloat16Bits(x)), to);
}

JAXOPS_INLINE Floats Load(const Half* from, AllLanes = {}) {
  return _mm256_cvtph_ps(LoadBits<__m128i>(from));
}
JAXOPS_INLINE void Store(Floats x, Half* to, AllLanes = {}) {
  StoreBits(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT), to);
}
JAXOPS_INLINE Floats FromHalfBits(Uints bits) { return _mm256_cvtph_ps(Narrowed((__m256i)bits)); }

JAXOPS_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
JAXOPS_INLINE Ints Round(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

JAXOPS_INLINE uint32_t GreaterBits(Ints a, Ints b) { return _mm256_movemask_ps((__m256)(a > b)); }
JAXOPS_INLINE uint32_t GreaterBits(Floats a, Floats b) {
  return _mm256_movemask_ps((__m256)(a > b));
}

JAXOPS_INLINE Ints Compress(Ints x, uint32_t bits) {
  // A table, since pext takes hundreds of cycles on early AMD cores. Four bits per source lane.
  static constexpr struct Orders {
    uint32_t of[256] = {};
    constexpr Orders() {
      for (int set = 0; set < 256; ++set) {
        for (int lane = kLanes - 1; lane >= 0; --lane) {
          if ((set >> lane) & 1) of[set] = of[set] << 4 | lane;
        }
      }
    }
  } kOrders;
  const Uints order = (kOrders.of[bits] + Uints{}) >> Uints{0, 4, 8, 12, 16, 20, 24, 28};
  return (Ints)_mm256_permutevar8x32_epi32((__m256i)x, (__m256i)order);
}

}  // namespace jaxops
