// A row of logits, held by a team. Each thread owns a run of neighbouring tokens, so anything that
// depends on their order takes one scan over the threads.
#pragma once

#include <cfloat>
#include <cmath>

#include "gpu/floats.h"
#include "gpu/team.h"

namespace jaxops::gpu::sampling {

// Weights are summed in fixed point: exactly, in any order, and with integer atomics.
using Mass = unsigned long long;
constexpr float kUnitMass = 0x1p36f;
constexpr int64_t kMaxVocabulary = 1 << 27;  // So that a row's mass fits.

__device__ inline Mass MassOf(float weight) { return __float2ull_rn(weight * kUnitMass); }

// Gives a token's log-weight, which is 0 for the row's best.
struct Scale {
  float maximum, factor;

  __device__ float operator()(float z) const { return z == maximum ? 0 : (z - maximum) * factor; }
  __device__ Mass MassAt(float z) const { return MassOf(__expf((*this)(z))); }
};

// How rows are dealt to teams.
struct Layout {
  int run;       // Tokens for each thread. It is odd, which spreads a warp over all the banks.
  float* spill;  // Holds the rows if shared memory cannot.
};

class Row {
 public:
  __device__ Row(int vocabulary, Layout layout) : index_(blockIdx.x / Team::size()) {
    extern __shared__ float resident[];
    const int slice = layout.run * blockDim.x;
    start_ = Min(Team::rank() * slice, vocabulary);
    size_ = Min(slice, vocabulary - start_);
    tokens_ = layout.spill ? layout.spill + int64_t{index_} * vocabulary + start_ : resident;
    first_ = Min<int>(threadIdx.x * layout.run, size_);
    end_ = Min(first_ + layout.run, size_);
  }

  // Fills the row with `value(token)`, with NaN as -inf.
  template <typename Value>
  __device__ void Load(Value value) {
    constexpr int kBatch = 10;  // Loads in flight; a store to `tokens_` would hold up the next.
    float maximum = -INFINITY;
    for (int i = threadIdx.x; i < size_; i += kBatch * blockDim.x) {
      float z[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j)
        z[j] = value(start_ + Min<int>(i + j * blockDim.x, size_ - 1));
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (i + j * blockDim.x < size_) tokens_[i + j * blockDim.x] = fmaxf(z[j], -INFINITY);
        maximum = fmaxf(maximum, z[j]);
      }
    }
    SetMaximum(maximum);
  }

  __device__ int index() const { return index_; }
  __device__ Team& team() { return team_; }
  __device__ float maximum() const { return maximum_; }
  __device__ Scale Scaled(float factor) const { return {maximum_, factor}; }

  // Visits this thread's logits in order.
  template <typename Visit>
  __device__ void ForEach(Visit visit) const {
    constexpr int kBatch = 4;
    int i = first_;
    for (; i + kBatch <= end_; i += kBatch) {
      float z[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) z[j] = tokens_[i + j];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) visit(z[j], start_ + i + j);
    }
    for (; i < end_; ++i) visit(tokens_[i], start_ + i);
  }

  template <typename Keeps>
  __device__ void Keep(Keeps keeps) {
    ForEach([&](float z, int token) {
      if (!keeps(z)) tokens_[token - start_] = -INFINITY;
    });
  }

  // After a filter that may have dropped the best token.
  __device__ void UpdateMaximum() {
    float maximum = -INFINITY;
    ForEach([&](float z, int) { maximum = fmaxf(maximum, z); });
    SetMaximum(maximum);
  }

  __device__ void Store(float* out, float divisor) const {
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < size_; i += blockDim.x) {
      const float z = tokens_[i];
      out[start_ + i] = z > -INFINITY ? z / divisor : z;
    }
  }

 private:
  // It is never -inf, so that a dropped token always weighs nothing.
  __device__ void SetMaximum(float mine) { maximum_ = fmaxf(team_.Max(mine), -FLT_MAX); }

  Team team_;
  int index_, start_, size_, first_, end_;
  float* tokens_;  // This block's slice.
  float maximum_;
};

// Launches `kernel(args, layout)` with a team for each row. `spill` has room for all the logits.
template <typename Args>
void LaunchRows(Stream& stream, void (*kernel)(Args, Layout), const Args& args, float* spill) {
  if (stream.rehearsal) return;
  Require(args.vocabulary <= kMaxVocabulary, "the vocabulary is too large");
  const int largest = LargestTeam(kernel);
  int team = 1;
  while (team < largest && args.vocabulary > team * 8192) team *= 2;
  // Two smaller blocks on a multiprocessor hide each other's barriers.
  const int most = args.rows * team > Multiprocessors() ? kMaxThreads / 2 : kMaxThreads;
  const int threads = Min<int64_t>(RoundUp(CeilDiv(args.vocabulary, team * 8), kWarp), most);
  const int run = CeilDiv(args.vocabulary, team * threads) | 1;
  const int bytes = run * threads * sizeof(float);
  const bool fits = bytes <= MaxDynamicSharedBytes(kernel);
  LaunchTeams(stream, kernel, team, {args.rows * team, threads, fits ? bytes : 0}, args,
              Layout{run, fits ? nullptr : spill});
}

// The first token at which the running mass passes `uniform` of the whole, or else 0.
template <typename MassAt>
__device__ void Draw(Row& row, MassAt mass_at, float uniform, int32_t* token) {
  Mass mine = 0, total;
  row.ForEach([&](float z, int) { mine += mass_at(z); });
  Mass running = row.team().SumBefore(mine, total);
  if (total == 0 && threadIdx.x == 0 && Team::rank() == 0) *token = 0;
  const Mass target = Min(__double2ull_rz(double(uniform) * total), total - 1);
  if (target < running || target >= running + mine) return;
  row.ForEach([&](float z, int index) {
    const Mass before = running;
    running += mass_at(z);
    if (before <= target && target < running) *token = index;
  });
}

}  // namespace jaxops::gpu::sampling
