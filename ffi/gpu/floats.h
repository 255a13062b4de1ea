// Loads that widen to float32, and stores that round from it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/tensor.h"

namespace jaxops::gpu {

__device__ inline float Widen(float x) { return x; }
__device__ inline float Widen(Half x) { return __half2float(__ushort_as_half(x.bits)); }
__device__ inline float Widen(BFloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }

__device__ inline void Narrow(float x, float& out) { out = x; }
__device__ inline void Narrow(float x, Half& out) { out = {__half_as_ushort(__float2half_rn(x))}; }
__device__ inline void Narrow(float x, BFloat16& out) {
  out = {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
}

// Elements that move in one access, or in several of 16 bytes.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T items[kCount];
};

template <int kCount, typename T>
__device__ void LoadFloats(const T* from, float* to) {
  const auto pack = *reinterpret_cast<const Pack<T, kCount>*>(from);
#pragma unroll
  for (int i = 0; i < kCount; ++i) to[i] = Widen(pack.items[i]);
}

template <int kCount, typename T>
__device__ void StoreFloats(const float* from, T* to) {
  Pack<T, kCount> pack;
#pragma unroll
  for (int i = 0; i < kCount; ++i) Narrow(from[i], pack.items[i]);
  *reinterpret_cast<Pack<T, kCount>*>(to) = pack;
}

// An array whose float dtype is known only at run time, which spares kernels a copy per dtype.
struct Floats {
  char* data;
  DType dtype;

  // Calls `visit` with a typed pointer. A loop inside it branches once, and its loads overlap.
  template <typename Visit>
  __device__ auto Typed(Visit visit) const {
    if (dtype == DType::kBF16) return visit(reinterpret_cast<BFloat16*>(data));
    if (dtype == DType::kF16) return visit(reinterpret_cast<Half*>(data));
    return visit(reinterpret_cast<float*>(data));
  }

  __device__ Floats operator+(int64_t count) const {
    return {data + count * (dtype == DType::kF32 ? 4 : 2), dtype};
  }
  // A load in two halves, so that other work can go between them.
  __device__ uint32_t Fetch(int64_t index) const {
    if (dtype == DType::kF32) return reinterpret_cast<uint32_t*>(data)[index];
    return reinterpret_cast<uint16_t*>(data)[index];
  }
  __device__ float ValueOf(uint32_t bits) const {
    const float wide = __uint_as_float(bits << (dtype == DType::kBF16 ? 16 : 0));
    return dtype == DType::kF16 ? Widen(Half{uint16_t(bits)}) : wide;
  }
  __device__ float operator[](int64_t index) const { return ValueOf(Fetch(index)); }
  __device__ void Set(int64_t index, float x) const {
    Typed([&](auto* items) { Narrow(x, items[index]); });
  }
  template <int kCount>
  __device__ void Load(int64_t index, float* to) const {
    Typed([&](auto* items) { LoadFloats<kCount>(items + index, to); });
  }
  template <int kCount>
  __device__ void Store(int64_t index, const float* from) const {
    Typed([&](auto* items) { StoreFloats<kCount>(from, items + index); });
  }
};

__device__ inline Floats FloatsOf(const Tensor& tensor, int64_t row, int64_t index = 0) {
  return Floats{tensor.data, tensor.dtype} + (tensor.map(row) * tensor.row_size + index);
}

__device__ inline float MaxOrNaN(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float Silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

// Calls `visit` with a value of the element type of `dtype`, which is one of kFloats.
template <typename Visit>
void WithFloatType(DType dtype, Visit visit) {
  WithFloat(dtype, [&]<typename T>(T*) { visit(T{}); });
}

}  // namespace jaxops::gpu
