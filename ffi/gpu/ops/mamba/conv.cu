// Both causal convolutions. In one launch, the first blocks do all that involves a state, a thread
// for each channel of a sequence, and the others do the tokens that need no history.
#include "common/ops/conv.h"
#include "gpu/floats.h"
#include "gpu/kernel.h"

namespace jaxops::gpu {
namespace {

constexpr int kThreads = 128;

// The usual four taps get unrolled loops, and threads that take many tokens of several channels.
template <int kTapCount, int kTokenCount, int kChannelCount>
struct Shape {
  static constexpr int kTaps = kTapCount, kTokens = kTokenCount, kChannels = kChannelCount;
};
using AnyTaps = Shape<0, 1, 1>;
using FourTaps = Shape<4, 8, 4>;

// The sequence whose span holds `token`, or the one before a gap that does.
__device__ Sequence OwnerOf(const Sequences& sequences, int64_t row, int64_t token) {
  if (!sequences.cu_seqlens) return sequences[row * sequences.per_row + token / sequences.width];
  const int32_t* bounds = sequences.cu_seqlens.Row<int32_t>(row);
  int64_t low = 0, high = sequences.per_row;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (bounds[middle] <= token ? low : high) = middle;
  }
  return sequences[row * sequences.per_row + low];
}

template <int kTaps, typename Input>
__device__ float Convolve(const ConvArgs& args, int64_t row, int64_t channel, Input input) {
  const int taps = kTaps ? kTaps : args.taps;
  const Floats weight = FloatsOf(args.weight, row, channel * taps);
  float y = args.bias ? FloatsOf(args.bias, row)[channel] : 0;
#pragma unroll 4
  for (int k = 0; k < taps; ++k) y = fmaf(input(k), weight[k], y);
  return args.silu ? Silu(y) : y;
}

template <typename T, int kTaps>
__device__ void StartSequence(const ConvArgs& args, const Sequence& s, int64_t channel) {
  if (s.length == 0) return;
  const int64_t past = (kTaps ? kTaps : args.taps) - 1, stride = args.channels;
  const int64_t first = s.begin * stride + channel, slot_size = args.columns * stride;
  const Floats pool = FloatsOf(args.state, s.row, channel);
  const int64_t history = s.source * slot_size + args.HistoryColumn(s) * stride;
  const T* x = args.x.Row<T>(s.row, first);
  const auto input = [&](int64_t place) {
    if (place >= past) return Widen(x[(place - past) * stride]);
    return s.source == kNoSlot ? 0.0f : pool[history + place * stride];
  };
  const int64_t slot = args.sequences.Destination(s);
  for (int64_t t = 0; t < Min(past, s.length); ++t) {
    const float y = Convolve<kTaps>(args, s.row, channel, [&](int k) { return input(t + k); });
    Narrow(y, *args.y.Row<T>(s.row, first + t * stride));
  }
  if (slot == kNoSlot) return;
  // Columns only move down, so each is read before it is overwritten.
  for (int64_t column = 0; column < args.KeptCount(s); ++column) {
    pool.Set(slot * slot_size + column * stride, input(args.FirstKept(s) + column));
  }
}

template <typename T, typename S>
__device__ void ConvolveTokens(const ConvArgs& args, int64_t row, int64_t first, int64_t channel) {
  const int64_t past = args.taps - 1, stride = args.channels;
  const int64_t tokens = args.sequences.tokens_per_row();
  const T* x = args.x.Row<T>(row, channel);
  float y[S::kTokens][S::kChannels];
  if constexpr (S::kTaps == 0) {
    const auto input = [&](int k) { return Widen(x[Max<int64_t>(first - past + k, 0) * stride]); };
    y[0][0] = Convolve<0>(args, row, channel, input);
  } else {
    float inputs[S::kTokens + S::kTaps - 1][S::kChannels];
#pragma unroll
    for (int t = 0; t < S::kTokens + S::kTaps - 1; ++t) {
      LoadFloats<S::kChannels>(x + Clamp(first - past + t, 0, tokens - 1) * stride, inputs[t]);
    }
    float weights[S::kChannels * S::kTaps], bias[S::kChannels] = {};
    FloatsOf(args.weight, row).Load<S::kChannels * S::kTaps>(channel * S::kTaps, weights);
    if (args.bias) FloatsOf(args.bias, row).Load<S::kChannels>(channel, bias);
#pragma unroll
    for (int t = 0; t < S::kTokens; ++t) {
#pragma unroll
      for (int c = 0; c < S::kChannels; ++c) {
        float sum = bias[c];
#pragma unroll
        for (int k = 0; k < S::kTaps; ++k) sum += inputs[t + k][c] * weights[c * S::kTaps + k];
        y[t][c] = args.silu ? Silu(sum) : sum;
      }
    }
  }

  // A bit for each token: whether it is real, and whether StartSequence writes it.
  uint32_t real = 0, started = 0;
  const int64_t end = Min(first + S::kTokens, tokens);
  const auto before = [&](int64_t token) {
    return (1u << Clamp(token - first, 0, S::kTokens)) - 1;
  };
  for (int64_t token = first; token < end;) {
    const Sequence s = OwnerOf(args.sequences, row, token);
    real |= before(s.end()) & ~before(s.begin);
    started |= before(s.begin + Min(past, s.length)) & ~before(s.begin);
    token = Max(token + 1, s.span_end);
  }
  const float zeros[S::kChannels] = {};
  T* out = args.y.Row<T>(row, first * stride + channel);
#pragma unroll
  for (int t = 0; t < S::kTokens; ++t) {
    if (first + t >= end || started >> t & 1) continue;
    if (real >> t & 1) {
      StoreFloats<S::kChannels>(y[t], out + t * stride);
    } else {
      StoreFloats<S::kChannels>(zeros, out + t * stride);
    }
  }
}

struct Blocks {
  uint32_t per_sequence, for_sequences, per_tile, tiles_per_row;
};

template <typename T, typename S>
__global__ void __launch_bounds__(kThreads) Conv(ConvArgs args, Blocks blocks) {
  if (blockIdx.x < blocks.for_sequences) {
    const int64_t channel = int64_t{blockIdx.x % blocks.per_sequence} * kThreads + threadIdx.x;
    if (channel >= args.channels) return;
    return StartSequence<T, S::kTaps>(args, args.sequences[blockIdx.x / blocks.per_sequence],
                                      channel);
  }
  const uint32_t block = blockIdx.x - blocks.for_sequences, tile = block / blocks.per_tile;
  const int64_t channel =
      (int64_t{block % blocks.per_tile} * kThreads + threadIdx.x) * S::kChannels;
  if (channel >= args.channels) return;
  ConvolveTokens<T, S>(args, tile / blocks.tiles_per_row,
                       int64_t{tile % blocks.tiles_per_row} * S::kTokens, channel);
}

template <typename T, typename S>
void LaunchConv(const ConvArgs& args, Stream& stream) {
  const int64_t per_sequence = CeilDiv(args.channels, kThreads);
  const int64_t for_sequences = args.sequences.count() * per_sequence;
  const int64_t per_tile = CeilDiv(args.channels, kThreads * S::kChannels);
  const int64_t tiles = CeilDiv(args.sequences.tokens_per_row(), S::kTokens);
  Launch(
      stream, Conv<T, S>, {for_sequences + args.sequences.rows * tiles * per_tile, kThreads}, args,
      Blocks{uint32_t(per_sequence), uint32_t(for_sequences), uint32_t(per_tile), uint32_t(tiles)});
}

void CausalConv(Call& call, Stream& stream) {
  CopyMovedStates(call, stream);
  const ConvArgs args = ReadConvArgs(call);
  if (args.sequences.count() == 0) return Zero(stream, args.y, call.rows());
  WithFloatType(args.x.dtype, [&]<typename T>(T) {
    const bool usual = args.taps == FourTaps::kTaps && args.channels % FourTaps::kChannels == 0;
    (usual ? LaunchConv<T, FourTaps> : LaunchConv<T, AnyTaps>)(args, stream);
  });
}

void CausalConvUpdate(Call& call, Stream& stream) { CausalConv(call, stream); }

JAXOPS_HANDLER("causal_conv1d", CausalConv);
JAXOPS_HANDLER("causal_conv1d_update", CausalConvUpdate);

}  // namespace
}  // namespace jaxops::gpu
