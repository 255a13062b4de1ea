// Sixteen lanes, and masks for the tails. portable/floats.h says what each function does.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vector.h"

namespace jaxops {

constexpr int kRegisters = 32;

JAXOPS_INLINE __mmask16 MaskOf(FirstLanes lanes) { return (1u << lanes.count) - 1; }

JAXOPS_INLINE __m256i LoadShorts(const void* from, AllLanes) { return LoadBits<__m256i>(from); }
JAXOPS_INLINE __m256i LoadShorts(const void* from, FirstLanes lanes) {
  return _mm256_maskz_loadu_epi16(MaskOf(lanes), from);
}
JAXOPS_INLINE void StoreShorts(__m256i x, void* to, AllLanes) { StoreBits(x, to); }
JAXOPS_INLINE void StoreShorts(__m256i x, void* to, FirstLanes lanes) {
  _mm256_mask_storeu_epi16(to, MaskOf(lanes), x);
}

JAXOPS_INLINE Floats Load(const float* from, FirstLanes lanes) {
  return _mm512_maskz_loadu_ps(MaskOf(lanes), from);
}
JAXOPS_INLINE void Store(Floats x, float* to, FirstLanes lanes) {
  _mm512_mask_storeu_ps(to, MaskOf(lanes), x);
}

template <typename Lanes = AllLanes>
JAXOPS_INLINE Floats Load(const BFloat16* from, Lanes lanes = {}) {
  return (Floats)((Uints)_mm512_cvtepu16_epi32(LoadShorts(from, lanes)) << 16);
}
template <typename Lanes = AllLanes>
JAXOPS_INLINE void Store(Floats x, BFloat16* to, Lanes lanes = {}) {
  StoreShorts(_mm512_cvtepi32_epi16((__m512i)ToBFloat16Bits(x)), to, lanes);
}

template <typename Lanes = AllLanes>
JAXOPS_INLINE Floats Load(const Half* from, Lanes lanes = {}) {
  return _mm512_cvtph_ps(LoadShorts(from, lanes));
}
template <typename Lanes = AllLanes>
JAXOPS_INLINE void Store(Floats x, Half* to, Lanes lanes = {}) {
  StoreShorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT), to, lanes);
}
JAXOPS_INLINE Floats FromHalfBits(Uints bits) {
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)bits));
}

JAXOPS_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
JAXOPS_INLINE Ints Round(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }

JAXOPS_INLINE uint32_t GreaterBits(Ints a, Ints b) {
  return _mm512_cmpgt_epi32_mask((__m512i)a, (__m512i)b);
}
JAXOPS_INLINE uint32_t GreaterBits(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
}

JAXOPS_INLINE Ints Compress(Ints x, uint32_t bits) {
  return (Ints)_mm512_maskz_compress_epi32(bits, (__m512i)x);
}

}  // namespace jaxops
