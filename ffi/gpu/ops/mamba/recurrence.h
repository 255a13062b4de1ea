// The state-space recurrence, a token at a time. A state is read once, stays in registers for the
// whole sequence, and is written once.
#pragma once

#include "common/ops/ssm.h"
#include "gpu/floats.h"
#include "gpu/kernel.h"
#include "gpu/ops/recurrent/padding.h"

namespace jaxops::gpu::mamba {

// The place of (head, channel) in a tensor [heads, channels or 1], whose channel axis is `axis`.
__device__ inline int64_t PerChannel(const Tensor& tensor, int axis, int64_t head, int channel) {
  return tensor.dims[axis] == 1 ? head : head * tensor.dims[axis] + channel;
}

__device__ inline float OptionalValue(const Tensor& tensor, int64_t row, int head, int channel) {
  return tensor ? FloatsOf(tensor, row)[PerChannel(tensor, 1, head, channel)] : 0;
}

__device__ inline float StepSize(const SsmArgs& args, float biased_dt) {
  float delta = biased_dt;
  if (args.dt_softplus) delta = delta > 20 ? delta : log1pf(expf(delta));
  return delta < args.dt_min ? args.dt_min : delta > args.dt_max ? args.dt_max : delta;
}

// Neighbouring lanes share kChannels rows of a state, and each holds kChunks vectors of every row.
template <int kChannelCount, int kChunkCount, int kVectorSize, bool kDecaysPerHead>
struct StateTile {
  static constexpr int kChannels = kChannelCount, kChunks = kChunkCount, kVector = kVectorSize;
  static constexpr int kColumns = kChunks * kVector;
  static constexpr bool kPerHead = kDecaysPerHead;
};
using WideTile = StateTile<4, 2, 4, true>;
using AnyTile = StateTile<1, 8, 1, false>;
constexpr int kMaxStateSize = 8 * kWarp;
constexpr int kRecurrenceThreads = 128;

template <typename Tile>
__global__ void __launch_bounds__(kRecurrenceThreads)
    Recur(SsmArgs args, int lanes, uint32_t blocks_per_sequence) {
  constexpr int kChannels = Tile::kChannels, kVector = Tile::kVector, kColumns = Tile::kColumns;
  const Sequence s = args.sequences[blockIdx.x / blocks_per_sequence];
  const int channels = args.heads * args.head_size, size = args.state_size;
  const int lane = threadIdx.x & (lanes - 1);
  const int wanted =
      (blockIdx.x % blocks_per_sequence * (kRecurrenceThreads / lanes) + threadIdx.x / lanes) *
      kChannels;
  // Spare lanes still take part in the shuffles.
  const bool active = wanted < channels;
  const int first = active ? wanted : 0;
  const int head = first / int(args.head_size), channel = first % int(args.head_size);
  const int group = head / (int(args.heads) / int(args.groups));
  if (active) ZeroPadding(args.y, s, first, kChannels, lane, lanes);
  if (s.length == 0) return;

  // Calls `visit(index in registers, column)` for each vector of a row that this lane holds.
  const auto for_each_vector = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < Tile::kChunks; ++i) {
      const int column = (i * lanes + lane) * kVector;
      if (active && column < size) visit(i * kVector, column);
    }
  };
  float state[kChannels][kColumns] = {};
  const auto for_each_in_slot = [&](int64_t slot, auto visit) {
    if (slot == kNoSlot) return;
    FloatsOf(args.state, s.row, (slot * channels + first) * size).Typed([&](auto* rows) {
#pragma unroll
      for (int p = 0; p < kChannels; ++p) {
        for_each_vector([&](int i, int column) { visit(rows + p * size + column, state[p] + i); });
      }
    });
  };
  for_each_in_slot(s.source, [](auto* stored, float* held) { LoadFloats<kVector>(stored, held); });

  constexpr int kRates = Tile::kPerHead ? 1 : kColumns;
  float rates[kRates] = {}, skip[kChannels];
  const Floats A = FloatsOf(args.A, s.row, PerChannel(args.A, 1, head, channel) * args.A.dims[2]);
  if constexpr (Tile::kPerHead) {
    rates[0] = A[0];
  } else {
    for_each_vector([&](int i, int column) { rates[i] = A[args.A.dims[2] == 1 ? 0 : column]; });
  }
#pragma unroll
  for (int p = 0; p < kChannels; ++p) skip[p] = OptionalValue(args.D, s.row, head, channel + p);
  const float dt_bias = OptionalValue(args.dt_bias, s.row, head, channel);

  for (int64_t token = s.begin; token < s.end(); ++token) {
    float x[kChannels], z[kChannels], B[kColumns] = {}, C[kColumns] = {};
    const int64_t at = token * channels + first, shared = (token * args.groups + group) * size;
    const Floats dt = FloatsOf(args.dt, s.row);
    const uint32_t dt_bits = dt.Fetch(PerChannel(args.dt, 3, token * args.heads + head, channel));
    FloatsOf(args.x, s.row).Load<kChannels>(at, x);
    if (args.z) FloatsOf(args.z, s.row).Load<kChannels>(at, z);
    FloatsOf(args.B, s.row, shared).Typed([&](auto* from) {
      for_each_vector([&](int i, int column) { LoadFloats<kVector>(from + column, B + i); });
    });
    FloatsOf(args.C, s.row, shared).Typed([&](auto* from) {
      for_each_vector([&](int i, int column) { LoadFloats<kVector>(from + column, C + i); });
    });

    const float delta = StepSize(args, dt.ValueOf(dt_bits) + dt_bias);
    float decays[kRates], y[kChannels] = {};
#pragma unroll
    for (int i = 0; i < kRates; ++i) decays[i] = expf(delta * rates[i]);
    for_each_vector([&](int start, int) {
#pragma unroll
      for (int p = 0; p < kChannels; ++p) {
#pragma unroll
        for (int i = start; i < start + kVector; ++i) {
          state[p][i] = fmaf(decays[i % kRates], state[p][i], delta * x[p] * B[i]);
          y[p] = fmaf(state[p][i], C[i], y[p]);
        }
      }
    });
    for_each_in_slot(args.sequences.DestinationAfter(s, token - s.begin),
                     [](auto* stored, float* held) { StoreFloats<kVector>(held, stored); });
    for (int mask = lanes / 2; mask > 0; mask /= 2) {
#pragma unroll
      for (int p = 0; p < kChannels; ++p) y[p] += ShuffleXor(y[p], mask);
    }
    if (!active || lane > 0) continue;
#pragma unroll
    for (int p = 0; p < kChannels; ++p) {
      if (args.D) y[p] = fmaf(skip[p], x[p], y[p]);
      if (args.z) y[p] *= Silu(z[p]);
    }
    FloatsOf(args.y, s.row).Store<kChannels>(at, y);
  }
}

template <typename Tile>
void LaunchRecurrence(const SsmArgs& args, Stream& stream) {
  int lanes = 1;
  while (lanes * Tile::kColumns < args.state_size) lanes *= 2;
  const int64_t blocks =
      CeilDiv(args.heads * args.head_size / Tile::kChannels * lanes, kRecurrenceThreads);
  Launch(stream, Recur<Tile>, {args.sequences.count() * blocks, kRecurrenceThreads}, args, lanes,
         blocks);
}

inline void RunRecurrence(const SsmArgs& args, Stream& stream) {
  Require(args.state_size <= kMaxStateSize, "the state size is over 256");
  Require(args.heads * args.head_size <= INT_MAX / 2, "there are too many channels");
  const bool wide = args.decays_per_head() && args.head_size % WideTile::kChannels == 0 &&
                    args.state_size % WideTile::kVector == 0;
  (wide ? LaunchRecurrence<WideTile> : LaunchRecurrence<AnyTile>)(args, stream);
}

}  // namespace jaxops::gpu::mamba
