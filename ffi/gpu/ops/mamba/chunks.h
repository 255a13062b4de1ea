// The chunked scan on tensor cores. A block takes 64 channels of one head through a whole sequence.
// Each warp keeps 16 rows of the state in its float32 sums, so no state passes through memory.
//
//   mixing[i, j] = (C[i] . B[j]) * decay(j, i] * delta[j]       for j <= i
//   y^T          = (state * C^T) * decay[0, i] + x^T * mixing^T
//   state        = state * decay[0, end] + (x^T * decay(j, end] * delta[j]) * B
#pragma once

#include "gpu/ops/mamba/recurrence.h"
#include "gpu/ops/mamba/split_matrix.h"

namespace jaxops::gpu::mamba {

constexpr int kChunk = kWarp, kSlab = 64, kStateSize = 128;
constexpr int kChunkThreads = kSlab / kTile * kWarp;

// What depends on dt, for each token of a chunk.
struct Decays {
  // The running sum of log decays, as two floats, so that a difference keeps its precision.
  float high[kChunk], low[kChunk];
  float delta[kChunk], from_start[kChunk], to_end[kChunk];

  // A lane for each token.
  __device__ void Set(bool real, float step, float rate) {
    // This decay is 0 already; one further down would swamp the tokens after it.
    constexpr float kFloor = -256;
    const float log_decay = !real ? 0 : step * rate < kFloor ? kFloor : step * rate;
    const double sum = WarpScan<double>(log_decay);
    const int i = Lane();
    high[i] = sum;
    low[i] = sum - float(sum);
    delta[i] = real ? step : 0;
    from_start[i] = expf(sum);
    to_end[i] = expf(Shuffle(sum, kChunk - 1) - sum) * (real ? step : 0);
  }

  __device__ float Between(int j, int i) const {
    return __expf((high[i] - high[j]) + (low[i] - low[j]));
  }
};

// As many as hold it exactly.
template <typename T>
constexpr int kPartsOf = std::is_same_v<T, BFloat16> ? 1
                         : std::is_same_v<T, Half>   ? 2
                                                     : 3;

// A chunk of an operand on its way from global memory, fetched while the one before is in use.
template <typename T, int kColumns>
class Incoming {
 public:
  __device__ Incoming(const T* first, int64_t stride, int columns)
      : next_(first + Row(0) * stride + Column()), stride_(stride), wanted_(Column() < columns) {}

  __device__ void Fetch(int64_t tokens) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      octets_[i] = {};
      if (wanted_ && Row(i) < tokens) {
        octets_[i] = *reinterpret_cast<const Octet*>(next_ + i * kRowsAtOnce * stride_);
      }
    }
    next_ += kChunk * stride_;
  }

  __device__ void Deliver(SplitMatrix<kPartsOf<T>, kChunk, kColumns>& matrix) const {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const uint32_t* words = octets_[i].items;
      if constexpr (kPartsOf<T> == 1) {
        matrix.SetOctet(Row(i), Column(), {{{words[0], words[1], words[2], words[3]}}});
      } else {
        float items[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          items[j] = sizeof(T) == 4 ? __uint_as_float(words[j * sizeof(T) / 4])
                                    : Widen(Half{uint16_t(words[j / 2] >> j % 2 * 16)});
        }
        matrix.SetOctet(Row(i), Column(), Split<kPartsOf<T>>(items));
      }
    }
  }

 private:
  using Octet = Pack<uint32_t, 2 * sizeof(T)>;
  static constexpr int kRowsAtOnce = kChunkThreads / (kColumns / 8), kOctets = kChunk / kRowsAtOnce;

  __device__ static int Row(int i) { return i * kRowsAtOnce + threadIdx.x / (kColumns / 8); }
  __device__ static int Column() { return threadIdx.x % (kColumns / 8) * 8; }

  const T* next_;
  int64_t stride_;
  bool wanted_;
  Octet octets_[kOctets];
};

template <int kParts>
struct Chunk {
  static constexpr int kFine = Max(kParts, 2);  // The parts of what is computed on the way.

  SplitMatrix<kParts, kChunk, kStateSize> B, C;
  SplitMatrix<kParts, kChunk, kSlab> x;
  SplitMatrix<kFine, kChunk, kChunk> mixing;
  Decays decays[2];
  alignas(16) float y[kChunk][kSlab + 4];
  alignas(16) float skip[kSlab];

  __device__ void SetMixing(int row, int column, const Decays& decay) {
    Sums sums[2];  // Two chains halve the wait for each product's result.
#pragma unroll
    for (int n = 0; n < kStateSize; n += kTile) {
      MultiplyAdd(C.Left(row, n), B.RightTransposed(column, n), sums[n / kTile % 2]);
    }
    float items[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int i = row + TileRow(e), j = column + TileColumn(e);
      const float product = sums[0].items[e] + sums[1].items[e];
      items[e] = j <= i ? product * decay.Between(j, i) * decay.delta[j] : 0;
    }
    mixing.SetTile(row, column, Split<kFine>(items));
  }

  __device__ void ReadState(const Sums* state, const Decays& decay, Sums* out) const {
#pragma unroll
    for (int n = 0; n < kStateSize; n += kTile) {
      const Operand<kFine> rows = Split<kFine>(state[n / kTile].items);
#pragma unroll
      for (int i = 0; i < 2; ++i) MultiplyAdd(rows, C.RightTransposed(i * kTile, n), out[i]);
    }
#pragma unroll
    for (int e = 0; e < 16; ++e) {
      out[e / 8].items[e % 8] *= decay.from_start[e / 8 * kTile + TileColumn(e % 8)];
    }
  }

  // The zeros of `mixing` must not carry a NaN to earlier tokens. So what is not finite in a tile
  // of x^T, which starts at token `first`, is left out, and spoils its channel of `out` from there.
  __device__ static Operand<kParts> FinitePart(const Operand<kParts>& inputs, int first,
                                               Sums* out) {
    bool finite = true;
#pragma unroll
    for (int e = 0; e < 8; ++e) finite &= isfinite(inputs[e]);
    if (!Ballot(!finite)) return inputs;
    float items[8];
    int spoilt[2] = {kChunk, kChunk};  // The first such token of this lane's two channels.
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      items[e] = isfinite(inputs[e]) ? inputs[e] : 0;
      if (!isfinite(inputs[e])) spoilt[e / 2 % 2] = Min(spoilt[e / 2 % 2], first + TileColumn(e));
    }
#pragma unroll
    for (int& token : spoilt) token = -WarpMax<4>(-token);
#pragma unroll
    for (int e = 0; e < 16; ++e) {
      if (e / 8 * kTile + TileColumn(e % 8) >= spoilt[e / 2 % 2]) out[e / 8].items[e % 8] = NAN;
    }
    return Split<kParts>(items);
  }

  __device__ void AddTokens(Sums* state, const Decays& decay, Sums* out) const {
    Operand<3> weighted[2];  // These go into the state, which is float32 whatever x is.
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const Operand<kParts> inputs = x.LeftTransposed(j * kTile, Warp() * kTile);
      const Operand<kParts> finite = FinitePart(inputs, j * kTile, out);
#pragma unroll
      for (int i = j; i < 2; ++i) {
        MultiplyAdd(finite, mixing.RightTransposed(i * kTile, j * kTile), out[i]);
      }
      float items[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) items[e] = inputs[e] * decay.to_end[j * kTile + TileColumn(e)];
      weighted[j] = Split<3>(items);
    }
    const float kept = decay.from_start[kChunk - 1];
#pragma unroll
    for (int n = 0; n < kStateSize / kTile; ++n) {
      Sums added;  // Tensor cores truncate their sums, which would make a lasting state drift.
#pragma unroll
      for (int j = 0; j < 2; ++j) MultiplyAdd(weighted[j], B.Right(j * kTile, n * kTile), added);
#pragma unroll
      for (int e = 0; e < 8; ++e) state[n].items[e] = fmaf(kept, state[n].items[e], added.items[e]);
    }
  }

  // Transposes a warp's results, and writes those of `tokens` tokens and `channels` channels.
  template <typename T>
  __device__ void Finish(const SsmArgs& args, const Sums* out, int64_t row, int64_t first,
                         int64_t tokens, int channels) {
#pragma unroll
    for (int e = 0; e < 16; ++e) {
      y[e / 8 * kTile + TileColumn(e % 8)][Warp() * kTile + TileRow(e % 8)] =
          out[e / 8].items[e % 8];
    }
    __syncwarp();
    const int channel = Warp() * kTile + Lane() % 2 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = half * kTile + Lane() / 2;
      if (token >= tokens || channel >= channels) continue;
      const int64_t at = first + token * args.heads * args.head_size + channel;
      float items[8], factors[8];
      LoadFloats<8>(&y[token][channel], items);
      if (args.D) {
        const Operand<kParts> inputs = x.Octet(token, channel);
        LoadFloats<8>(&skip[channel], factors);
#pragma unroll
        for (int e = 0; e < 8; ++e) items[e] += factors[e] * inputs[e];
      }
      if (args.z) {
        FloatsOf(args.z, row).Load<8>(at, factors);
#pragma unroll
        for (int e = 0; e < 8; ++e) items[e] *= Silu(factors[e]);
      }
      StoreFloats<8>(items, reinterpret_cast<T*>(args.y.data) + row * args.y.row_size + at);
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kChunkThreads) ScanChunks(SsmArgs args) {
  extern __shared__ uint4 shared[];
  auto& chunk = *reinterpret_cast<Chunk<kPartsOf<T>>*>(shared);
  const uint32_t slabs = CeilDiv(args.head_size, kSlab), heads = args.heads;
  const Sequence s = args.sequences[blockIdx.x / slabs / heads];
  const int head = blockIdx.x / slabs % heads, slab = blockIdx.x % slabs * kSlab;
  const int channels = Min<int>(kSlab, args.head_size - slab), size = args.state_size;
  const int64_t first = head * args.head_size + slab, stride = args.heads * args.head_size;
  ZeroPadding(args.y, s, first, channels, threadIdx.x, kChunkThreads);
  if (s.length == 0) return;

  const int64_t group = (s.begin * args.groups + args.GroupOf(head)) * size;
  Incoming<T, kStateSize> B(args.B.Row<T>(s.row, group), args.groups * size, size);
  Incoming<T, kStateSize> C(args.C.Row<T>(s.row, group), args.groups * size, size);
  Incoming<T, kSlab> x(args.x.Row<T>(s.row, s.begin * stride + first), stride, channels);
  const auto fetch = [&](int64_t tokens) { B.Fetch(tokens), C.Fetch(tokens), x.Fetch(tokens); };
  fetch(s.length);

  Sums state[kStateSize / kTile];
  const auto for_each_pair = [&](int64_t slot, auto visit) {
    if (slot == kNoSlot) return;
    FloatsOf(args.state, s.row, (slot * stride + first) * size).Typed([&](auto* rows) {
#pragma unroll
      for (int e = 0; e < kStateSize / 2; e += 2) {
        const int p = Warp() * kTile + TileRow(e % 8), n = e / 8 * kTile + TileColumn(e % 8);
        if (p < channels && n < size) visit(rows + p * size + n, state[e / 8].items + e % 8);
      }
    });
  };
  for_each_pair(s.source, [](auto* stored, float* held) { LoadFloats<2>(stored, held); });
  if (threadIdx.x < channels) {
    chunk.skip[threadIdx.x] = OptionalValue(args.D, s.row, head, slab + threadIdx.x);
  }

  // Three warps make the three tiles of `mixing`, while the fourth makes the next chunk's decays.
  const Floats dt = FloatsOf(args.dt, s.row, s.begin * heads + head);
  const float rate = FloatsOf(args.A, s.row)[head];
  const float dt_bias = OptionalValue(args.dt_bias, s.row, head, 0);
  const auto fetch_dt = [&](int64_t t) { return dt.Fetch(Min(t + Lane(), s.length - 1) * heads); };
  uint32_t dt_bits = fetch_dt(0);
  const auto set_decays = [&](int64_t start) {
    const float step = StepSize(args, dt.ValueOf(dt_bits) + dt_bias);
    dt_bits = fetch_dt(start + kChunk);
    chunk.decays[start / kChunk % 2].Set(start + Lane() < s.length, step, rate);
  };
  if (Warp() == 3) set_decays(0);

  for (int64_t start = 0; start < s.length; start += kChunk) {
    B.Deliver(chunk.B), C.Deliver(chunk.C), x.Deliver(chunk.x);
    fetch(s.length - start - kChunk);
    __syncthreads();
    const Decays& decay = chunk.decays[start / kChunk % 2];
    if (Warp() == 3) {
      set_decays(start + kChunk);
    } else {
      chunk.SetMixing(Warp() > 0 ? kTile : 0, Warp() > 1 ? kTile : 0, decay);
    }
    Sums out[2];
    chunk.ReadState(state, decay, out);
    __syncthreads();
    chunk.AddTokens(state, decay, out);
    chunk.template Finish<T>(args, out, s.row, (s.begin + start) * stride + first, s.length - start,
                             channels);
    __syncthreads();
  }
  for_each_pair(args.sequences.Destination(s),
                [](auto* stored, float* held) { StoreFloats<2>(held, stored); });
}

inline bool FitsChunks(const SsmArgs& args) {
  return args.x.dtype == args.B.dtype && args.x.dtype == args.C.dtype && args.head_size % 8 == 0 &&
         args.state_size % 8 == 0 && args.state_size <= kStateSize;
}

inline void RunChunks(const SsmArgs& args, Stream& stream) {
  const int64_t blocks = args.sequences.count() * args.heads * CeilDiv(args.head_size, kSlab);
  WithFloatType(args.x.dtype, [&]<typename T>(T) {
    Launch(stream, ScanChunks<T>, {blocks, kChunkThreads, sizeof(Chunk<kPartsOf<T>>)}, args);
  });
}

}  // namespace jaxops::gpu::mamba
