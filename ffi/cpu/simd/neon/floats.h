// Four lanes on 64-bit Arm. portable/floats.h says what each function does.
#pragma once

#include <arm_neon.h>

#include "cpu/simd/compress_order.h"
#include "cpu/simd/vector.h"

namespace jaxops {

constexpr int kRegisters = 32;

JAXOPS_INLINE Floats Load(const BFloat16* from, AllLanes = {}) {
  return (Floats)vshll_n_u16(LoadBits<uint16x4_t>(from), 16);
}
JAXOPS_INLINE void Store(Floats x, BFloat16* to, AllLanes = {}) {
  StoreBits(vmovn_u32((uint32x4_t)ToBFloat16Bits(x)), to);
}

JAXOPS_INLINE Floats Load(const Half* from, AllLanes = {}) {
  return (Floats)vcvt_f32_f16(LoadBits<float16x4_t>(from));
}
JAXOPS_INLINE void Store(Floats x, Half* to, AllLanes = {}) {
  StoreBits(vcvt_f16_f32((float32x4_t)x), to);
}
JAXOPS_INLINE Floats FromHalfBits(Uints bits) {
  return (Floats)vcvt_f32_f16((float16x4_t)vmovn_u32((uint32x4_t)bits));
}

JAXOPS_INLINE Floats MulAdd(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
JAXOPS_INLINE Ints Round(Floats x) { return (Ints)vcvtnq_s32_f32((float32x4_t)x); }

JAXOPS_INLINE uint32_t LaneBits(Ints mask) {
  return vaddvq_u32((uint32x4_t)(mask & Ints{1, 2, 4, 8}));
}
JAXOPS_INLINE uint32_t GreaterBits(Ints a, Ints b) { return LaneBits(a > b); }
JAXOPS_INLINE uint32_t GreaterBits(Floats a, Floats b) { return LaneBits(a > b); }

JAXOPS_INLINE Ints Compress(Ints x, uint32_t bits) {
  return (Ints)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)CompressOrder(bits));
}

#if defined(__ARM_FEATURE_FP16_FML)
#define JAXOPS_HAS_HALF_DOT 1
// Adds the products of the float16 values in `a` and `b`, two to a lane, each exactly.
JAXOPS_INLINE Floats AddHalfProducts(Floats sum, Floats a, Floats b) {
  const float32x4_t low = vfmlalq_low_f16((float32x4_t)sum, (float16x8_t)a, (float16x8_t)b);
  return (Floats)vfmlalq_high_f16(low, (float16x8_t)a, (float16x8_t)b);
}
#endif

}  // namespace jaxops
