// The little that differs between CUDA and HIP.
//
// A "warp" is 32 lanes everywhere. A wave of 64 runs two of them, and each half keeps its own
// votes and shuffles, so neither kernels nor launch sizes depend on the wave size.
#pragma once

#include <cstdint>

#ifdef __HIPCC__
#include <hip/hip_runtime.h>
#else
#include <cuda_runtime.h>
#endif

namespace jaxops::gpu {

constexpr int kWarp = 32;

#ifdef __HIPCC__

using VendorStream = hipStream_t;

inline const char* TakeLaunchError() {
  const hipError_t error = hipGetLastError();
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
}

__device__ inline uint32_t Ballot(bool vote) { return __ballot(vote) >> (__lane_id() & kWarp); }

template <typename T>
__device__ T Shuffle(T x, int lane) {
  return __shfl(x, lane, kWarp);
}

template <typename T>
__device__ T ShuffleXor(T x, int mask) {
  return __shfl_xor(x, mask, kWarp);
}

#else

using VendorStream = cudaStream_t;
constexpr uint32_t kAllLanes = 0xffffffff;

inline const char* TakeLaunchError() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

__device__ inline uint32_t Ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }

template <typename T>
__device__ T Shuffle(T x, int lane) {
  return __shfl_sync(kAllLanes, x, lane);
}

template <typename T>
__device__ T ShuffleXor(T x, int mask) {
  return __shfl_xor_sync(kAllLanes, x, mask);
}

// These take one instruction, and override the templates of collectives.h.
__device__ inline uint32_t WarpMax(uint32_t x) { return __reduce_max_sync(kAllLanes, x); }
__device__ inline int WarpMax(int x) { return __reduce_max_sync(kAllLanes, x); }
__device__ inline int WarpSum(int x) { return __reduce_add_sync(kAllLanes, x); }

#endif

}  // namespace jaxops::gpu
