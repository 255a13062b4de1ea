// Puts many winners in order. Every entry computes its own place, so even one row fills the GPU.
#pragma once

#include "gpu/ops/top_k/segments.h"

namespace jaxops::gpu::top_k {

constexpr int kFirstRun = 128;
constexpr int kFanIn = 16;

// A block sorts one run, by counting.
template <typename Bits>
__global__ void SortRuns(List<Bits> in, List<Bits> out) {
  __shared__ Entry<Key<Bits>> entries[kFirstRun];
  const int runs = CeilDiv(in.width, kFirstRun), start = blockIdx.x % runs * kFirstRun;
  in = in.From(blockIdx.x / runs, start);
  out = out.From(blockIdx.x / runs, start);
  const int i = threadIdx.x;
  const bool present = i < in.width - start;
  const auto entry = Entry<Key<Bits>>::Of(present ? in.values[i] : 0, i);
  const int index = present ? in.indices[i] : -1;
  entries[i] = entry;
  __syncthreads();
  if (present) out.Store(Rank(entry, entries, kFirstRun), entry.key, index);
}

// Merges sorted runs in groups of kFanIn: each entry searches all the runs of its group at once.
template <typename Bits>
__global__ void MergeRuns(List<Bits> in, List<Bits> out, uint32_t run) {
  const int blocks = CeilDiv(in.width, kFirstRun);
  const uint32_t position = blockIdx.x % blocks * kFirstRun + threadIdx.x;
  if (position >= in.width) return;
  const uint32_t own = position / run % kFanIn, start = (position / run - own) * run;
  in = in.From(blockIdx.x / blocks, start);
  out = out.From(blockIdx.x / blocks, start);
  const uint32_t size = in.width - start, at = position - start;
  const Key<Bits> key = in.values[at];
  const int index = in.indices[at];

  uint32_t ahead[kFanIn] = {};
  const auto probe = [&](uint32_t step) {
#pragma unroll
    for (uint32_t i = 0; i < kFanIn; ++i) {
      const uint32_t other = i * run + ahead[i] + step - 1;
      const Key<Bits> rival = in.values[Min(other, size - 1)];
      if (other < size && (rival > key || (rival == key && other < at))) ahead[i] += step;
    }
  };
  for (uint32_t step = run / 2; step > 0; step /= 2) probe(step);
  probe(1);  // The search so far could pass all but the last entry of a run.
  uint32_t place = 0;
#pragma unroll
  for (int i = 0; i < kFanIn; ++i) place += ahead[i];
  out.Store(place, key, index);
}

}  // namespace jaxops::gpu::top_k
