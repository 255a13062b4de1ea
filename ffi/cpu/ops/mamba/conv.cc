// causal_conv1d and causal_conv1d_update. A task is a block of channels of a piece of a sequence.
#include "common/ops/conv.h"

#include "cpu/ops/mamba/taps.h"
#include "cpu/ops/recurrent/sequences.h"

namespace jaxops {
namespace {

constexpr int64_t kBlock = 512;  // Channels, and the pitch of every scratch row.
constexpr int64_t kWindow = 8;   // Tokens widened at a time; with the taps they fit in L1.
constexpr int64_t kPiece = 256;  // Tokens per task, on average.

class BlockConvolver {
 public:
  explicit BlockConvolver(const ConvArgs& args)
      : a_(args),
        past_(args.taps - 1),
        weights_(args.taps * kBlock),
        bias_(kBlock),
        inputs_((past_ + kWindow) * kBlock) {}

  // Only the first piece touches the state, and the others start beyond the history's reach.
  void Run(const Sequence& s, int64_t block, int64_t piece, int64_t pieces) {
    first_ = block * kBlock;
    count_ = std::min(kBlock, a_.channels - first_);
    if (piece == 0) ZeroPadding(a_.y, s, a_.channels, first_, count_);
    const int64_t size = std::max(CeilDiv(s.length, pieces), past_);
    const int64_t begin = piece * size, end = std::min(begin + size, s.length);
    if (begin >= end) return;

    if (IsPlainStep(s)) return WithFloat(a_.state.dtype, [&]<typename T>(T*) { Step<T>(s); });
    SplitTaps<kBlock>(Weights(s.row), count_, a_.taps, weights_);
    const float* const bias = Bias(s.row);
    if (piece == 0) {
      LoadHistory(s);
      StoreState(s);
    } else {
      LoadTokens(s, begin - past_, past_, inputs_);
    }
    for (int64_t t = begin; t < end; t += kWindow) {
      if (t > begin) std::memmove(inputs_, Input(kWindow), past_ * kBlock * sizeof(float));
      const int64_t tokens = std::min(kWindow, end - t);
      for (int64_t i = 0; i < tokens; ++i) {
        LoadTokens(s, t + i, 1, Input(past_ + i));
        Emit(Input(i), bias, Token(a_.y, s, t + i));
      }
    }
  }

 private:
  float* Input(int64_t row) const { return inputs_ + row * kBlock; }
  void* Token(const Tensor& tensor, const Sequence& s, int64_t position) const {
    return tensor.Row(s.row, (s.begin + position) * a_.channels + first_);
  }
  void* Column(const Sequence& s, int64_t slot, int64_t column) const {
    return a_.state.Row(s.row, (slot * a_.columns + column) * a_.channels + first_);
  }

  bool IsPlainStep(const Sequence& s) const {
    return s.length == 1 && a_.taps == kUsualTaps && count_ % kLanes == 0 && s.source != kNoSlot &&
           a_.sequences.Destination(s) != kNoSlot;
  }

  // Decoding reads the state where it lies, so that the arithmetic hides the wait for the state.
  template <typename T>
  void Step(const Sequence& s) {
    const T* from = static_cast<T*>(Column(s, s.source, a_.HistoryColumn(s)));
    T* to = static_cast<T*>(Column(s, a_.sequences.Destination(s), 0));
    const float *weight = Weights(s.row), *bias = Bias(s.row);
    float* const row = weights_;  // Holds x if it has to be widened, and then y.
    const float* x = AsFloats(Token(a_.x, s, 0), a_.x.dtype, count_, row);
    const int64_t count = count_, stride = a_.channels;
    for (int64_t c = 0; c < count; c += kLanes) {
      const auto taps = LoadTaps(weight + c * kUsualTaps);
      Floats sum = Load(bias + c);
      JAXOPS_UNROLL
      for (int k = 0; k < kUsualTaps; ++k) {
        const bool is_new = k == kUsualTaps - 1;
        if (!is_new) __builtin_prefetch(from + k * stride + c + kBlock);
        const Floats input = is_new ? Load(x + c) : Load(from + k * stride + c);
        if (k > 0) Store(input, to + (k - 1) * stride + c);
        sum = MulAdd(input, taps[k], sum);
      }
      Store(sum, row + c);
    }
    // On its own, since one long chain for each vector would fill the processor's queues.
    WithFloat(a_.y.dtype, [&]<typename Y>(Y*) {
      Y* const y = static_cast<Y*>(Token(a_.y, s, 0));
      const bool silu = a_.silu;
      for (int64_t c = 0; c < count; c += kLanes) {
        Store(silu ? Silu(Load(row + c)) : Load(row + c), y + c);
      }
    });
  }

  // The block's [count_, taps], which may lie in inputs_.
  const float* Weights(int64_t row) const {
    const void* weight = a_.weight.Row(row, first_ * a_.taps);
    return AsFloats(weight, a_.weight.dtype, count_ * a_.taps, inputs_);
  }

  // The block's bias or zeros, which may lie in bias_.
  const float* Bias(int64_t row) const {
    if (a_.bias) return AsFloats(a_.bias.Row(row, first_), a_.bias.dtype, count_, bias_);
    std::fill_n(bias_.data(), count_, 0.0f);
    return bias_;
  }

  void LoadHistory(const Sequence& s) {
    for (int64_t k = 0; k < past_; ++k) {
      if (s.source == kNoSlot) {
        std::fill_n(Input(k), count_, 0.0f);
      } else {
        Widen(Column(s, s.source, a_.HistoryColumn(s) + k), a_.state.dtype, count_, Input(k));
      }
    }
  }

  void LoadTokens(const Sequence& s, int64_t position, int64_t tokens, float* rows) const {
    for (int64_t i = 0; i < tokens; ++i) {
      Widen(Token(a_.x, s, position + i), a_.x.dtype, count_, rows + i * kBlock);
    }
  }

  void StoreState(const Sequence& s) {
    const int64_t slot = a_.sequences.Destination(s);
    if (slot == kNoSlot) return;
    for (int64_t column = 0; column < a_.KeptCount(s); ++column) {
      const int64_t kept = a_.FirstKept(s) + column;
      const float* values =
          kept < past_ ? Input(kept)
                       : AsFloats(Token(a_.x, s, kept - past_), a_.x.dtype, count_, Input(past_));
      Narrow(values, count_, a_.state.dtype, Column(s, slot, column));
    }
  }

  void Emit(const float* inputs, const float* bias, void* y) const {
    WithFloat(a_.y.dtype, [&]<typename T>(T*) {
      WithTaps(a_.taps, [&](auto taps) {
        Convolve<kBlock>(inputs, weights_, bias, taps, a_.silu, count_, static_cast<T*>(y));
      });
    });
  }

  const ConvArgs& a_;
  const int64_t past_;
  const Scratch<float> weights_, bias_, inputs_;
  int64_t first_ = 0, count_ = 0;  // The block's channels.
};

void CausalConv1d(Call& call, Threads& threads) {
  const ConvArgs args = ReadConvArgs(call);
  const Sequences& sequences = args.sequences;
  if (FinishIfEmpty(args.y, sequences)) return;
  const Scratch<Sequence> room(sequences.count());
  const std::span<const Sequence> active = FinishIdle(args.y, sequences, room);
  if (active.empty()) return;
  int64_t tokens = 0;
  for (const Sequence& s : active) tokens += s.length;
  const int64_t mean_length = CeilDiv(tokens, active.size());
  const int64_t pieces = CeilDiv(mean_length, kPiece);
  const int64_t blocks = CeilDiv(args.channels, kBlock), per_sequence = pieces * blocks;
  const int64_t work = std::min(kBlock, args.channels) * (mean_length / pieces + 2 * args.taps);

  threads.ForRanges(active.size() * per_sequence, work, [&](int64_t i, int64_t end) {
    BlockConvolver convolver(args);
    for (; i < end; ++i) {
      convolver.Run(active[i / per_sequence], i % blocks, i % per_sequence / blocks, pieces);
    }
  });
}

void CausalConv1dUpdate(Call& call, Threads& threads) { CausalConv1d(call, threads); }

JAXOPS_HANDLER("causal_conv1d", CausalConv1d);
JAXOPS_HANDLER("causal_conv1d_update", CausalConv1dUpdate);

}  // namespace
}  // namespace jaxops
