// Reductions and scans over a warp or a block. Every thread must take part. Their order is fixed,
// so float results repeat.
#pragma once

#include "common/tensor.h"
#include "gpu/vendor.h"

namespace jaxops::gpu {

constexpr int kMaxThreads = 1024;
constexpr int kMaxWarps = kMaxThreads / kWarp;

template <typename T>
JAXOPS_HOST_DEVICE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
JAXOPS_HOST_DEVICE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

__device__ inline int Lane() { return threadIdx.x % kWarp; }
__device__ inline int Warp() { return threadIdx.x / kWarp; }
__device__ inline int Warps() { return blockDim.x / kWarp; }

// How many of the lanes before this one voted.
__device__ inline int VotesBefore(uint32_t votes) { return __popc(votes & ((1u << Lane()) - 1)); }

// Reduces each run of `kLanes` lanes; all of them get the result.
template <int kLanes = kWarp, typename T, typename Combine>
__device__ T WarpReduce(T x, Combine combine) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) x = combine(x, ShuffleXor(x, mask));
  return x;
}

template <int kLanes = kWarp, typename T>
__device__ T WarpSum(T x) {
  return WarpReduce<kLanes>(x, [](T a, T b) { return a + b; });
}

template <int kLanes = kWarp, typename T>
__device__ T WarpMax(T x) {
  return WarpReduce<kLanes>(x, [](T a, T b) { return Max(a, b); });
}

// The sum of this lane and those before it.
template <typename T>
__device__ T WarpScan(T x) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T earlier = Shuffle(x, Max(Lane() - step, 0));
    if (Lane() >= step) x += earlier;
  }
  return x;
}

// Every warp offers one value, and lane i of every warp gets warp i's, or `absent`.
template <typename T>
__device__ T ExchangeBetweenWarps(T x, T absent) {
  __shared__ T offers[kMaxWarps];
  __syncthreads();
  if (Lane() == 0) offers[Warp()] = x;
  __syncthreads();
  return Lane() < Warps() ? offers[Lane()] : absent;
}

template <typename T>
__device__ T BlockSum(T x) {
  return WarpSum(ExchangeBetweenWarps(WarpSum(x), T{}));
}

template <typename T>
__device__ T BlockMax(T x) {
  x = WarpMax(x);
  return WarpMax(ExchangeBetweenWarps(x, x));
}

// The sum of the threads before this one.
template <typename T>
__device__ T BlockSumBefore(T x) {
  const T in_warp = WarpScan(x);
  const T totals = ExchangeBetweenWarps(Shuffle(in_warp, kWarp - 1), T{});
  return WarpSum(Lane() < Warp() ? totals : T{}) + (in_warp - x);
}

}  // namespace jaxops::gpu
