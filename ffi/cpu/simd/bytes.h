// The integer half of the SIMD layer: dot products of weights' codes with int8 activations.
#pragma once

#include "cpu/simd/simd.h"

#if JAXOPS_VECTOR_BYTES == 64
#include "cpu/simd/avx512/bytes.h"
#elif JAXOPS_VECTOR_BYTES == 32
#include "cpu/simd/avx2/bytes.h"
#else
#include "cpu/simd/portable/bytes.h"
#endif

namespace jaxops {

JAXOPS_INLINE Uints BroadcastLane(const void* from) { return LoadBits<uint32_t>(from) + Uints{}; }

// In each lane, `start` plus the products of four unsigned codes with four signed bytes, over up to
// eight steps. Formats that this instruction set treats alike share one type: ByteDotFor.
#if defined(JAXOPS_HAS_BYTE_DOT)

struct ByteDot {
  static constexpr int kCentre = 0;
  Ints sum;

  JAXOPS_INLINE void Start(Ints start) { sum = start; }
  JAXOPS_INLINE void Add(int, Uints codes, Uints x) { sum = AddByteProducts(sum, codes, x); }
  JAXOPS_INLINE Ints Total(int, Ints) const { return sum; }
};

template <int kMaxCode>
using ByteDotFor = ByteDot;

#else

// kDepth steps can be summed in 16 bits. At 0 not even one can, unless the codes are signed.
template <int kDepth>
struct ByteDot {
  static constexpr int kCentre = kDepth ? 0 : 128;  // What the caller subtracts from the codes.
  static constexpr int kSteps = kDepth ? kDepth : 1;
  Ints sum;
  Shorts pending;

  JAXOPS_INLINE void Start(Ints) { sum = Ints{}; }
  JAXOPS_INLINE void Add(int step, Uints codes, Uints x) {
    const Shorts pairs = kDepth ? PairProducts(codes, x) : SignedPairProducts(codes, x);
    pending = step % kSteps ? pending + pairs : pairs;
    if ((step + 1) % kSteps == 0) sum += AddPairs(pending);
  }
  JAXOPS_INLINE Ints Total(int steps, Ints start) const {
    return (steps % kSteps ? sum + AddPairs(pending) : sum) + (kCentre ? Ints{} : start);
  }
};

template <int kMaxCode>
using ByteDotFor = ByteDot < kMaxCode <= 16 ? 8
                   : kMaxCode <= 32         ? 4
                   : kMaxCode <= 64         ? 2
                                            : kMaxCode<128>;

#endif

}  // namespace jaxops
