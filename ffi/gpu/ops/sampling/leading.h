// Keeps the fewest best tokens whose mass reaches a target, by radix selection instead of a sort.
#pragma once

#include "gpu/ops/sampling/row.h"

namespace jaxops::gpu::sampling {

// An unsigned key that rises as the score falls. The two zeros are equal.
__device__ inline uint32_t RankOf(float score) {
  const uint32_t bits = __float_as_uint(__fadd_rn(score, 0));
  return bits >> 31 ? bits : bits ^ 0x7fffffff;
}

// The mass of each value of one digit, over a team.
class Histogram {
 public:
  static constexpr int kBits = 11, kBins = 1 << kBits, kGroup = kBins / kWarp;

  struct Crossing {
    int bin;
    Mass missing;  // What the bins before it leave of the target; 0 if there is no mass at all.
  };

  __device__ void Clear() {
    for (int i = threadIdx.x; i < kBins; i += blockDim.x) low_[i] = high_[i] = 0;
    __syncthreads();
  }

  // Shared memory has no 64-bit atomic add.
  __device__ void Add(int bin, Mass mass) {
    const uint32_t low = mass, old = atomicAdd(&low_[bin], low);
    if (const uint32_t high = (mass >> 32) + (old + low < old)) atomicAdd(&high_[bin], high);
  }

  // Finds the bin in which the running mass reaches `target_of(the whole mass)`.
  template <typename TargetOf>
  __device__ Crossing Cross(TargetOf target_of) {
    __syncthreads();
    for (int group = Warp(); group < kWarp; group += Warps()) {
      const Mass sum = WarpSum(At(group * kGroup + Lane()) + At(group * kGroup + kWarp + Lane()));
      if (Lane() == 0) groups_[group] = sum;
    }
    Team::Sync();
    if (Warp() == 0) {
      const Mass group_mass = OverTeam([](const Histogram& h) { return h.groups_[Lane()]; });
      const Mass total = WarpSum(group_mass);
      Mass missing = Min(Max<Mass>(target_of(total), 1), total);
      const int first = CrossLanes(group_mass, missing) * kGroup, bin = first + 2 * Lane();
      const Mass even = OverTeam([&](const Histogram& h) { return h.At(bin); });
      const Mass odd = OverTeam([&](const Histogram& h) { return h.At(bin + 1); });
      if (Lane() == CrossLanes(even + odd, missing)) {
        crossing_ = missing <= even ? Crossing{bin, missing} : Crossing{bin + 1, missing - even};
      }
    }
    Team::Sync();
    return crossing_;
  }

 private:
  __device__ Mass At(int bin) const { return Mass{high_[bin]} << 32 | low_[bin]; }

  template <typename Read>
  __device__ Mass OverTeam(Read read) const {
    Mass sum = 0;
#pragma unroll
    for (int rank = 0; rank < kMaxTeam; ++rank) {
      const Mass mass = read(*Team::InBlock(Min(rank, Team::size() - 1), this));
      sum += rank < Team::size() ? mass : 0;
    }
    return sum;
  }

  // The first lane at which the running mass reaches `missing`, which loses the mass before it.
  __device__ static int CrossLanes(Mass mass, Mass& missing) {
    const Mass running = WarpScan(mass);
    const int lane = __ffs(Ballot(running >= missing)) - 1;
    missing -= Shuffle(running - mass, lane);
    return lane;
  }

  uint32_t low_[kBins], high_[kBins];
  Mass groups_[kWarp];
  Crossing crossing_;
};

// Keeps the tokens that rank before `last`, and those at `last` until their mass reaches `missing`.
template <typename Score, typename MassAt>
__device__ void KeepUpTo(Row& row, Score score, MassAt mass_at, uint32_t last, Mass missing) {
  Mass tied = 0, total;
  row.Keep([&](float z) {
    const uint32_t rank = RankOf(score(z));
    if (rank == last) tied += mass_at(z);
    return rank <= last;
  });
  Mass running = row.team().SumBefore(tied, total);
  if (tied == 0 || running + tied <= missing) return;
  row.Keep([&](float z) {
    if (RankOf(score(z)) != last) return true;
    const bool needed = running < missing;
    running += mass_at(z);
    return needed;
  });
}

template <typename Score, typename MassAt, typename TargetOf>
__device__ void KeepLeading(Row& row, Histogram& histogram, Score score, MassAt mass_at,
                            TargetOf target_of) {
  uint32_t prefix = 0, known = 0;
  Mass missing = 0;
#pragma unroll 1
  for (int low = 32; low > 0;) {
    const int bits = Min(Histogram::kBits, low);
    const uint32_t digit = (1u << bits) - 1;
    low -= bits;
    histogram.Clear();
    row.ForEach([&](float z, int) {
      const uint32_t rank = RankOf(score(z));
      if ((rank & known) != prefix) return;
      if (const Mass mass = mass_at(z)) histogram.Add(rank >> low & digit, mass);
    });
    const auto crossing =
        histogram.Cross([&](Mass total) { return known ? missing : target_of(total); });
    if (crossing.missing == 0) return;
    prefix |= uint32_t(crossing.bin) << low;
    known |= digit << low;
    missing = crossing.missing;
  }
  KeepUpTo(row, score, mass_at, prefix, missing);
}

}  // namespace jaxops::gpu::sampling
