// portable/bytes.h and ../bytes.h say what each of these does. Arm multiplies signed bytes.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

JAXOPS_INLINE Uints ShuffleBytes(Uints table, Uints indices) {
  return (Uints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

#if defined(__ARM_FEATURE_DOTPROD)

template <bool kCentred>
struct ByteDot {
  static constexpr int kCentre = kCentred ? 128 : 0;
  int32x4_t sum;

  JAXOPS_INLINE void Start(Ints start) { sum = (int32x4_t)(kCentred ? Ints{} : start); }
  // One load serves four steps, since the instruction picks a lane itself.
  JAXOPS_INLINE void Add(int step, Uints codes, const int8_t* run) {
    const int8x16_t w = (int8x16_t)codes, x = vld1q_s8(run + step / 4 * 16);
    sum = step % 4 == 0   ? vdotq_laneq_s32(sum, w, x, 0)
          : step % 4 == 1 ? vdotq_laneq_s32(sum, w, x, 1)
          : step % 4 == 2 ? vdotq_laneq_s32(sum, w, x, 2)
                          : vdotq_laneq_s32(sum, w, x, 3);
  }
  JAXOPS_INLINE Ints Total(int, Ints) const { return (Ints)sum; }
};

template <int kMaxCode>
using ByteDotFor = ByteDot<(kMaxCode > 127)>;

#else

// Products are summed in 16 bits for kDepth steps. At 0 the codes are centred, and summed for one.
template <int kDepth>
struct ByteDot {
  static constexpr int kCentre = kDepth ? 0 : 128;
  static constexpr int kSteps = kDepth ? kDepth : 1;
  int32x4_t sum;
  int16x8_t low, high;

  JAXOPS_INLINE void Start(Ints) { sum = int32x4_t{}; }
  JAXOPS_INLINE void Add(int step, Uints codes, const int8_t* run) {
    const int8x16_t w = (int8x16_t)codes, x = (int8x16_t)Splat(LoadBits<int32_t>(run + 4 * step));
    const int8x8_t w_low = vget_low_s8(w), x_low = vget_low_s8(x);
    low = step % kSteps ? vmlal_s8(low, w_low, x_low) : vmull_s8(w_low, x_low);
    high = step % kSteps ? vmlal_high_s8(high, w, x) : vmull_high_s8(w, x);
    if ((step + 1) % kSteps == 0) sum = Flushed(step < kSteps);
  }
  JAXOPS_INLINE Ints Total(int steps, Ints start) const {
    return (Ints)(steps % kSteps ? Flushed(steps < kSteps) : sum) + (kCentre ? Ints{} : start);
  }
  JAXOPS_INLINE int32x4_t Flushed(bool first) const {
    const int16x8_t pairs = vpaddq_s16(low, high);
    return first ? vpaddlq_s16(pairs) : vpadalq_s16(sum, pairs);
  }
};

template <int kMaxCode>
using ByteDotFor = ByteDot<DepthInShorts(kMaxCode)>;

#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)
#define JAXOPS_HAS_BYTE_MATRICES 1

// Turns the codes of two steps into two matrices, each with the eight codes of two lanes.
JAXOPS_INLINE void ToByteMatrices(Uints& first, Uints& second) {
  const uint32x4_t a = (uint32x4_t)first, b = (uint32x4_t)second;
  first = (Uints)vzip1q_u32(a, b);
  second = (Uints)vzip2q_u32(a, b);
}

// Two ByteDots that share their codes, in half the multiplications. It takes two steps at a time.
struct ByteMatrixDot {
  int32x4_t low, high;  // Lanes 0 and 1 of both dots, and lanes 2 and 3.

  JAXOPS_INLINE static Ints Halves(int half, Ints a, Ints b) {
    return (Ints)(half ? vzip2q_s64((int64x2_t)a, (int64x2_t)b)
                       : vzip1q_s64((int64x2_t)a, (int64x2_t)b));
  }

  JAXOPS_INLINE void Start(Ints first, Ints second) {
    low = high = (int32x4_t)Halves(0, first, second);
  }
  JAXOPS_INLINE void Add(int step, const Uints* matrices, const int8_t* first,
                         const int8_t* second) {
    const int at = step / 4 * 16;
    const Ints x = Halves(step / 2 % 2, LoadBits<Ints>(first + at), LoadBits<Ints>(second + at));
    low = vmmlaq_s32(low, (int8x16_t)x, (int8x16_t)matrices[0]);
    high = vmmlaq_s32(high, (int8x16_t)x, (int8x16_t)matrices[1]);
  }
  JAXOPS_INLINE Ints Total(int which) const { return Halves(which, (Ints)low, (Ints)high); }
};
#endif

}  // namespace jaxops
