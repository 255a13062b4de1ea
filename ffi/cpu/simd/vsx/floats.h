// Four lanes on little-endian POWER. portable/floats.h says what each function does.
#pragma once

#include <altivec.h>
// In strict C++ it defines these as macros.
#undef bool
#undef pixel
#undef vector

#include "cpu/simd/compress_order.h"
#include "cpu/simd/vector.h"

#if !defined(__POWER9_VECTOR__)
#include "cpu/simd/software_half.h"
#endif

namespace jaxops {

// Of the 64 registers, only half take integer instructions.
constexpr int kRegisters = 32;

#if defined(__POWER9_VECTOR__)
// The intrinsics for these two add a shuffle that the loads and stores do not need.
JAXOPS_INLINE Floats FromHalfBits(Uints bits) {
  Floats x;
  asm("xvcvhpsp %x0, %x1" : "=wa"(x) : "wa"(bits));
  return x;
}
JAXOPS_INLINE Uints ToHalfBits(Floats x) {
  Uints bits;
  asm("xvcvsphp %x0, %x1" : "=wa"(bits) : "wa"(x));
  return bits;
}
#endif

// POWER has no vectors of eight bytes, so four shorts fill a vector twice.
JAXOPS_INLINE Shorts LoadShorts(const void* from) {
  return (Shorts)vec_splats(LoadBits<unsigned long long>(from));
}
JAXOPS_INLINE void StoreNarrowed(Uints x, void* to) {
  StoreBits(((Vector<uint64_t>)vec_pack(x, x))[1], to);
}

JAXOPS_INLINE Floats Load(const BFloat16* from, AllLanes = {}) {
  return (Floats)vec_mergeh(Shorts{}, LoadShorts(from));
}
JAXOPS_INLINE void Store(Floats x, BFloat16* to, AllLanes = {}) {
  StoreNarrowed(ToBFloat16Bits(x), to);
}

JAXOPS_INLINE Floats Load(const Half* from, AllLanes = {}) {
  return FromHalfBits((Uints)vec_mergeh(LoadShorts(from), Shorts{}));
}
JAXOPS_INLINE void Store(Floats x, Half* to, AllLanes = {}) { StoreNarrowed(ToHalfBits(x), to); }

JAXOPS_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return vec_madd(a, b, c); }
JAXOPS_INLINE Ints Round(Floats x) { return vec_signed(vec_rint(x)); }

JAXOPS_INLINE uint32_t LaneBits(Ints mask) {
  // The instruction numbers bits from the far end, and gives zero for those from 128 up.
  constexpr Uints kSignBits = {0x00204060, 0x80808080, 0x80808080, 0x80808080};
  return ((Vector<uint64_t>)vec_vbpermq((Bytes)mask, (Bytes)kSignBits))[1];
}
JAXOPS_INLINE uint32_t GreaterBits(Ints a, Ints b) { return LaneBits(a > b); }
JAXOPS_INLINE uint32_t GreaterBits(Floats a, Floats b) { return LaneBits(a > b); }

JAXOPS_INLINE Ints Compress(Ints x, uint32_t bits) { return vec_perm(x, x, CompressOrder(bits)); }

}  // namespace jaxops
