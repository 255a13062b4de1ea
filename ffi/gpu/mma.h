// Tensor-core products of 16-bit floats into float32 sums.
//
// Of a 16 x 16 tile, a lane holds 8 elements, in 4 pairs of neighbouring columns. Sums and left
// operands have the same layout, so one product's result feeds the next without leaving registers.
#pragma once

#include <type_traits>

#include "gpu/collectives.h"
#include "gpu/floats.h"

namespace jaxops::gpu {

__device__ inline int Quad() { return Lane() / 4; }
__device__ inline int InQuad() { return Lane() % 4; }
__device__ inline int TileRow(int element) { return Quad() + (element & 2) * 4; }
__device__ inline int TileColumn(int element) {
  return 2 * InQuad() + (element & 1) + (element & 4) * 2;
}

template <typename T>
__device__ uint32_t PairOf(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <typename T>
__device__ float2 WidenPair(uint32_t pair) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  return {Widen(T{uint16_t(pair)}), Widen(T{uint16_t(pair >> 16)})};
}

// Two floats as the sum of two 16-bit pairs, which doubles the precision of a product.
template <typename T>
__device__ void SplitPair(float first, float second, uint32_t& high, uint32_t& low) {
  high = PairOf<T>(first, second);
  const float2 rounded = WidenPair<T>(high);
  low = PairOf<T>(first - rounded.x, second - rounded.y);
}

// sums [16, 8] += a [16, 16] * b [16, 8]. A lane's b is column Quad(), at the rows TileColumn.
template <typename T>
__device__ void Mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define JAXOPS_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    JAXOPS_MMA("f16");
  } else {
    JAXOPS_MMA("bf16");
  }
#undef JAXOPS_MMA
}

// Loads four 8 x 8 matrices from shared memory. Each lane names one row, aligned to 16 bytes.
template <bool kTransposed>
__device__ void LoadMatrices(const void* row, uint32_t* pairs) {
  const uint32_t address = __cvta_generic_to_shared(row);
#define JAXOPS_LDMATRIX(option)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])             \
               : "r"(address)                                                               \
               : "memory")
  if constexpr (kTransposed) {
    JAXOPS_LDMATRIX(".trans");
  } else {
    JAXOPS_LDMATRIX("");
  }
#undef JAXOPS_LDMATRIX
}

}  // namespace jaxops::gpu
