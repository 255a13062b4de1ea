// The integer half of the SIMD layer: dot products of weights' codes with int8 activations.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

// How many sums of two products of a code and a signed byte fit in 16 bits, up to eight.
constexpr int DepthInShorts(int max_code) {
  return max_code <= 16 ? 8 : max_code <= 32 ? 4 : max_code <= 64 ? 2 : max_code < 128 ? 1 : 0;
}

JAXOPS_INLINE Shorts EvenBytes(Uints x) { return (Shorts)((Vector<uint16_t>)x << 8) >> 8; }
JAXOPS_INLINE Shorts OddBytes(Uints x) { return (Shorts)x >> 8; }

}  // namespace jaxops

#if JAXOPS_VECTOR_BYTES == 64
#include "cpu/simd/avx512/bytes.h"
#elif JAXOPS_VECTOR_BYTES == 32
#include "cpu/simd/avx2/bytes.h"
#elif defined(JAXOPS_NEON)
#include "cpu/simd/neon/bytes.h"
#elif defined(JAXOPS_VSX)
#include "cpu/simd/vsx/bytes.h"
#else
#include "cpu/simd/portable/bytes.h"
#endif

namespace jaxops {

#if JAXOPS_VECTOR_BYTES == 16
// Quad q gets the 16 bytes at `from[q] + offset`.
JAXOPS_INLINE Uints LoadQuads(const uint8_t* const (&from)[kQuads], int64_t offset) {
  return LoadBits<Uints>(from[0] + offset);
}
#endif

// Each 16-bit half of `indices` picks one of a table's kSize 16-bit entries. Without AVX-512 they
// are loaded one by one, so `indices` should be in memory already.
template <int kSize>
JAXOPS_INLINE Uints LookUpShorts(const uint8_t* table, const Uints& indices) {
#if JAXOPS_VECTOR_BYTES == 64
  return (Uints)PermuteShorts<kSize>(table, (Shorts)indices);
#else
  const auto entry = [&](int i) __attribute__((always_inline)) {
    // Two indices share a load, since loads are what limits this.
    const uint32_t both = LoadBits<uint32_t>(reinterpret_cast<const char*>(&indices) + i / 2 * 4);
    return LoadBits<int16_t>(table + 2 * size_t{i % 2 ? both >> 16 : both & 0xFFFF});
  };
#if JAXOPS_VECTOR_BYTES == 32
  return (Uints)ShortsFrom(entry);
#else
  Shorts entries = {};
  JAXOPS_UNROLL
  for (int i = 0; i < 2 * kLanes; ++i) entries[i] = entry(i);
  return (Uints)entries;
#endif
#endif
}

// Each lane of `x`, but for its first `count` bytes, which are those of `low`.
JAXOPS_INLINE Uints WithLowBytes(Uints x, Uints low, int count) {
#if JAXOPS_VECTOR_BYTES == 32
  if (count == 2) return (Uints)_mm256_blend_epi16((__m256i)x, (__m256i)low, 0x55);
#endif
  const uint32_t kept = ~0u << 8 * count;
  return (x & kept) | (low & ~kept);
}

// Any four bytes, in every lane.
JAXOPS_INLINE Uints BroadcastLane(const void* from) {
#if defined(JAXOPS_NEON)
  return (Uints)vdupq_n_f32(LoadBits<float>(from));  // A multiply-add can take this without a dup.
#else
  return LoadBits<uint32_t>(from) + Uints{};
#endif
}

// ByteDot gives, in each lane, `start` plus the products of unsigned codes with a run of signed
// bytes: four in each of up to eight steps. Formats that this instruction set treats alike share
// one type, ByteDotFor.
#if defined(JAXOPS_NEON)
// neon/bytes.h has its own.
#elif defined(JAXOPS_HAS_BYTE_DOT)

struct ByteDot {
  static constexpr int kCentre = 0;
  Ints sum;

  JAXOPS_INLINE void Start(Ints start) { sum = start; }
  JAXOPS_INLINE void Add(int step, Uints codes, const int8_t* run) {
    sum = AddByteProducts(sum, codes, BroadcastLane(run + 4 * step));
  }
  JAXOPS_INLINE Ints Total(int, Ints) const { return sum; }
  // Two that add up to a total that fits in one.
  JAXOPS_INLINE Shorts Halves() const { return (Shorts)(sum & 0xFFFF); }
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
  JAXOPS_INLINE void Add(int step, Uints codes, const int8_t* run) {
    const Uints x = BroadcastLane(run + 4 * step);
    const Shorts pairs = kDepth ? PairProducts(codes, x) : SignedPairProducts(codes, x);
    pending = step % kSteps ? pending + pairs : pairs;
    if ((step + 1) % kSteps == 0) sum += AddPairs(pending);
  }
  JAXOPS_INLINE Ints Total(int steps, Ints start) const {
    return (steps % kSteps ? sum + AddPairs(pending) : sum) + (kCentre ? Ints{} : start);
  }
};

template <int kMaxCode>
using ByteDotFor = ByteDot<DepthInShorts(kMaxCode)>;

// A ByteDot that stays in 16 bits, so `start` is two halves as well. The halves may wrap on the
// way, if they fit in the end.
#define JAXOPS_HAS_SHORT_DOT 1
struct ShortDot {
  static constexpr int kCentre = 0;
  Vector<uint16_t> halves;

  JAXOPS_INLINE void Start(Ints start) { halves = (Vector<uint16_t>)start; }
  JAXOPS_INLINE void Add(int step, Uints codes, const int8_t* run) {
    halves += (Vector<uint16_t>)PairProducts(codes, BroadcastLane(run + 4 * step));
  }
  JAXOPS_INLINE Shorts Halves() const { return (Shorts)halves; }
  JAXOPS_INLINE Ints Total(int, Ints) const { return AddPairs(Halves()); }
};

#endif

}  // namespace jaxops
