// gated_delta_rule, a token at a time. A state is read once, stays in registers for the whole
// sequence, and is written once. Its columns evolve alone, so no two warps exchange anything.
#include "common/ops/delta_rule.h"
#include "gpu/kernel.h"
#include "gpu/ops/recurrent/padding.h"

namespace jaxops::gpu::delta {
namespace {

// Neighbouring lanes share some columns of a state, and each holds kRows of their rows.
constexpr int kRows = 8;
constexpr int kMaxKeySize = kRows * kWarp;
constexpr int kThreads = 64;  // One prompt has few warps, which must reach all multiprocessors.

// Sums each value over a run of `lanes` lanes, all of which get the result.
template <int kCount>
__device__ void SumOverLanes(float (&values)[kCount], int lanes) {
  for (int mask = lanes / 2; mask > 0; mask /= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += ShuffleXor(values[i], mask);
  }
}

// A lane's part of a token, as it is stored: widening it would wait for the loads.
template <int kColumns>
struct Fetched {
  uint32_t q[kRows] = {}, k[kRows] = {}, v[kColumns], g, beta;
};

template <int kColumns>
__global__ void __launch_bounds__(kThreads)
    Recur(DeltaRuleArgs args, int lanes, uint32_t blocks_per_sequence) {
  const Sequence s = args.sequences[blockIdx.x / blocks_per_sequence];
  const int size = args.value_size, channels = args.heads * size, lane = threadIdx.x & (lanes - 1);
  const int wanted =
      (blockIdx.x % blocks_per_sequence * (kThreads / lanes) + threadIdx.x / lanes) * kColumns;
  // Spare lanes still take part in the shuffles.
  const bool active = wanted < channels;
  const int first = active ? wanted : 0, head = first / size;
  if (active) ZeroPadding(args.o, s, first, kColumns, lane, lanes);
  if (s.length == 0) return;

  // Calls `visit(index in registers, row)` for each row that this lane holds.
  const int rows = active ? args.key_size : 0;
  const auto for_each_row = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i * lanes + lane < rows) visit(i, i * lanes + lane);
    }
  };
  float state[kRows][kColumns] = {};
  const auto for_each_in_slot = [&](int64_t slot, auto visit) {
    if (slot == kNoSlot) return;
    FloatsOf(args.state, s.row, args.StateAt(slot, head) + first % size).Typed([&](auto* stored) {
      for_each_row([&](int i, int row) { visit(stored + int64_t{row} * size, state[i]); });
    });
  };
  for_each_in_slot(s.source, [](auto* stored, float* held) { LoadFloats<kColumns>(stored, held); });

  const Floats queries = FloatsOf(args.q, s.row, args.KeyAt(0, head));
  const Floats keys = FloatsOf(args.k, s.row, args.KeyAt(0, head));
  const Floats values = FloatsOf(args.v, s.row, first), outputs = FloatsOf(args.o, s.row, first);
  const Floats gates = FloatsOf(args.g, s.row, head), betas = FloatsOf(args.beta, s.row, head);
  Fetched<kColumns> next;
  const auto fetch = [&](int64_t token) {
    for_each_row([&](int i, int row) {
      next.q[i] = queries.Fetch(args.KeyAt(token, 0) + row);
      next.k[i] = keys.Fetch(args.KeyAt(token, 0) + row);
    });
#pragma unroll
    for (int c = 0; c < kColumns; ++c) next.v[c] = values.Fetch(token * channels + c);
    next.g = gates.Fetch(args.GateAt(token, 0));
    next.beta = betas.Fetch(args.GateAt(token, 0));
  };
  fetch(s.begin);

  for (int64_t token = s.begin; token < s.end(); ++token) {
    const Fetched<kColumns> now = next;
    if (token + 1 < s.end()) fetch(token + 1);

    float q[kRows], k[kRows], squares[2] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      q[i] = queries.ValueOf(now.q[i]);
      k[i] = keys.ValueOf(now.k[i]);
      squares[0] = fmaf(q[i], q[i], squares[0]);
      squares[1] = fmaf(k[i], k[i], squares[1]);
    }
    float of_query = args.scale, of_key = 1;
    if (args.normalize) {
      SumOverLanes(squares, lanes);
      of_query *= rsqrtf(squares[0] + DeltaRuleArgs::kNormEpsilon);
      of_key *= rsqrtf(squares[1] + DeltaRuleArgs::kNormEpsilon);
    }

    float recalled[kColumns] = {}, read[kColumns] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      q[i] *= of_query;
      k[i] *= of_key;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) recalled[c] = fmaf(state[i][c], k[i], recalled[c]);
    }
    SumOverLanes(recalled, lanes);
    const float decay = expf(gates.ValueOf(now.g)), beta = betas.ValueOf(now.beta);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const float correction = beta * fmaf(-decay, recalled[c], values.ValueOf(now.v[c]));
      for_each_row([&](int i, int) {
        state[i][c] = fmaf(state[i][c], decay, k[i] * correction);
        read[c] = fmaf(state[i][c], q[i], read[c]);
      });
    }
    for_each_in_slot(args.sequences.DestinationAfter(s, token - s.begin),
                     [](auto* stored, float* held) { StoreFloats<kColumns>(held, stored); });
    SumOverLanes(read, lanes);
    if (active && lane == 0) outputs.Store<kColumns>(token * channels, read);
  }
}

template <int kColumns>
void LaunchRecurrence(const DeltaRuleArgs& args, Stream& stream) {
  int lanes = 1;
  while (lanes * kRows < args.key_size) lanes *= 2;
  const int64_t blocks = CeilDiv(args.heads * args.value_size / kColumns * lanes, kThreads);
  Launch(stream, Recur<kColumns>, {args.sequences.count() * blocks, kThreads}, args, lanes, blocks);
}

void GatedDeltaRule(Call& call, Stream& stream) {
  CopyMovedStates(call, stream);
  const DeltaRuleArgs args = ReadDeltaRuleArgs(call);
  Require(args.key_size <= kMaxKeySize, "the key size is over 256");
  Require(args.heads * args.value_size <= INT_MAX / 2, "there are too many channels");
  if (args.sequences.count() == 0) return Zero(stream, args.o, call.rows());
  (args.value_size % 4 == 0 ? LaunchRecurrence<4> : LaunchRecurrence<1>)(args, stream);
}

JAXOPS_HANDLER("gated_delta_rule", GatedDeltaRule);

}  // namespace
}  // namespace jaxops::gpu::delta
