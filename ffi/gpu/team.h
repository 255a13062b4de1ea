// Blocks that work on one row together, through each other's shared memory: a cluster. Before
// compute capability 9.0 there are none, and a team is one block.
#pragma once

#include "gpu/kernel.h"

namespace jaxops::gpu {

constexpr int kMaxTeam = 8;

class Team {
 public:
#if __CUDA_ARCH__ >= 900
  __device__ static int size() { return __clusterSizeInBlocks(); }
  __device__ static int rank() { return __clusterRelativeBlockRank(); }
  // A block must also do this before it ends, since others may still be reading its memory.
  __device__ static void Sync() {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }
  template <typename T>
  __device__ static const T* InBlock(int rank, const T* shared) {
    return static_cast<const T*>(__cluster_map_shared_rank(shared, rank));
  }
#else
  __device__ static int size() { return 1; }
  __device__ static int rank() { return 0; }
  __device__ static void Sync() { __syncthreads(); }
  template <typename T>
  __device__ static const T* InBlock(int, const T* shared) {
    return shared;
  }
#endif

  // Every block offers one value, and lane i of every warp gets block i's, or `absent`.
  template <typename T>
  __device__ T Exchange(T x, T absent) {
    __shared__ T offers[2], received[kMaxTeam];
    turn_ ^= 1;  // By the time that a place is used again, the exchange between has synchronised.
    if (threadIdx.x == 0) offers[turn_] = x;
    Sync();
    if (threadIdx.x < size()) received[threadIdx.x] = *InBlock(threadIdx.x, &offers[turn_]);
    __syncthreads();
    return Lane() < size() ? received[Lane()] : absent;
  }

  template <typename T>
  __device__ T Sum(T x) {
    return WarpSum(Exchange(BlockSum(x), T{}));
  }

  template <typename T>
  __device__ T Max(T x) {
    x = BlockMax(x);
    return WarpMax(Exchange(x, x));
  }

  // The sum of the threads before this one; `total` gets that of all.
  template <typename T>
  __device__ T SumBefore(T x, T& total) {
    const T in_warp = WarpScan(x);
    const T by_warp = ExchangeBetweenWarps(Shuffle(in_warp, kWarp - 1), T{});
    const T by_block = Exchange(WarpSum(by_warp), T{});
    total = WarpSum(by_block);
    return WarpSum((Lane() < rank() ? by_block : T{}) + (Lane() < Warp() ? by_warp : T{})) +
           (in_warp - x);
  }

 private:
  int turn_ = 0;
};

// What was compiled decides, not the GPU: code for 8.0 also runs on later ones.
template <typename Kernel>
int LargestTeam(Kernel kernel) {
  return AttributesOf(kernel).ptxVersion >= 90 ? kMaxTeam : 1;
}

template <typename... Parameters, typename... Arguments>
void LaunchTeams(Stream& stream, void (*kernel)(Parameters...), int team, Grid grid,
                 Arguments... arguments) {
  if (team == 1 || grid.blocks == 0) return Launch(stream, kernel, grid, arguments...);
  Prepare(kernel, grid);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(team), 1, 1};
  const cudaLaunchConfig_t config = {dim3(grid.blocks),
                                     dim3(grid.threads),
                                     size_t(grid.shared_bytes),
                                     static_cast<cudaStream_t>(stream.handle),
                                     &cluster,
                                     1};
  cudaLaunchKernelEx(&config, kernel, arguments...);
  CheckLaunch();
}

}  // namespace jaxops::gpu
