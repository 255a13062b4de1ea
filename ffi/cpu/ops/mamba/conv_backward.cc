// The gradients of causal_conv1d. A task is a block of channels of a piece of a sequence.
//
// Inputs are numbered through the history and then the tokens, so the sum of token t has the inputs
// from t on. The gradient of input t is the reversed convolution of the sums' gradients up to t.
#include "common/ops/conv.h"
#include "cpu/ops/mamba/taps.h"
#include "cpu/ops/recurrent/gradients.h"

namespace jaxops {
namespace {

constexpr int64_t kBlock = 256;          // Channels.
constexpr int64_t kPitch = kBlock + 16;  // A power of two would put a channel in few cache sets.
constexpr int64_t kWindow = 8;           // Tokens at a time; with the taps they fit in L1.
constexpr int64_t kPiece = 256;          // Tokens per task.

struct Gradients {
  Tensor y, x, weight, bias;
  const StateGradient& state;
};

class BlockBackward {
 public:
  BlockBackward(const ConvArgs& args, const Gradients& gradients, int64_t block)
      : a_(args),
        d_(gradients),
        past_(args.taps - 1),
        first_(block * kBlock),
        count_(std::min(kBlock, args.channels - first_)) {}

  // Writes the piece's part of the gradients of the taps and the bias to `sums` [taps + 1, kPitch].
  void Run(const Sequence& s, int64_t begin, float* sums) {
    s_ = s;
    LoadParameters();
    std::fill_n(sums, (a_.taps + 1) * kPitch, 0.0f);
    std::fill_n(d_sums_.data(), past_ * kPitch, 0.0f);
    const int64_t end = std::min(begin + kPiece, s.length);
    int64_t t = std::max<int64_t>(begin - past_, 0);
    for (int64_t i = 0; i < past_; ++i) LoadInput(t + i, inputs_ + i * kPitch);

    // The tokens before the piece are only recomputed, and the last inputs have no token.
    for (const int64_t stop : {begin, end, end == s.length ? end + past_ : end}) {
      for (int64_t tokens; t < stop; t += tokens) {
        tokens = std::min(kWindow, stop - t);
        for (int64_t i = 0; i < tokens; ++i) FindSumGradient(t + i, i);
        if (t >= begin && t < end) AddParameterGradients(tokens, sums);
        for (int64_t i = 0; t >= begin && i < tokens; ++i) StoreInputGradient(t + i, i);
        for (float* rows : {inputs_.data(), d_sums_.data()}) {
          std::memmove(rows, rows + tokens * kPitch, past_ * kPitch * sizeof(float));
        }
      }
    }
  }

 private:
  void* Token(const Tensor& x, int64_t position) const {
    return x.Row(s_.row, (s_.begin + position) * a_.channels + first_);
  }

  void LoadParameters() const {
    const void* weight = a_.weight.Row(s_.row, first_ * a_.taps);
    SplitTaps<kPitch>(AsFloats(weight, a_.weight.dtype, count_ * a_.taps, inputs_), count_, a_.taps,
                      weights_);
    for (int64_t k = 0; k <= past_; ++k) {
      std::copy_n(weights_ + k * kPitch, count_, reversed_ + (past_ - k) * kPitch);
    }
    WidenOrZero(a_.bias ? a_.bias.Row(s_.row, first_) : nullptr, a_.bias.dtype, bias_);
  }

  void WidenOrZero(const void* from, DType dtype, float* to) const {
    from ? Widen(from, dtype, count_, to) : (void)std::fill_n(to, count_, 0.0f);
  }

  void LoadInput(int64_t input, float* to) const {
    if (input >= past_) return Widen(Token(a_.x, input - past_), a_.x.dtype, count_, to);
    const int64_t at = (s_.source * a_.columns + input) * a_.channels + first_;
    WidenOrZero(s_.source == kNoSlot ? nullptr : a_.state.Row(s_.row, at), a_.state.dtype, to);
  }

  // For token `t`, which is number `i` in the window.
  void FindSumGradient(int64_t t, int64_t i) const {
    float* const d_sum = d_sums_ + (past_ + i) * kPitch;
    WidenOrZero(d_.y && t < s_.length ? Token(d_.y, t) : nullptr, d_.y.dtype, d_sum);
    if (t >= s_.length) return;
    LoadInput(t + past_, inputs_ + (past_ + i) * kPitch);
    if (!a_.silu) return;
    float* const row = row_;
    WithTaps(a_.taps, [&](auto taps) {
      Convolve<kPitch>(inputs_ + i * kPitch, weights_, bias_, taps, false, count_, row);
    });
    ForEachVector(count_, [&](int64_t c, auto lanes) __attribute__((always_inline)) {
      const Floats sum = Load(row + c, lanes);
      Store(Load(d_sum + c, lanes) * SiluSlope(sum, Sigmoid(sum)), d_sum + c, lanes);
    });
  }

  void AddParameterGradients(int64_t tokens, float* sums) const {
    const float *const inputs = inputs_, *const d_sums = d_sums_ + past_ * kPitch;
    const int64_t taps = a_.taps;
    for (int64_t first = 0; first < taps; first += kUsualTaps) {
      WithConstant<kUsualTaps>(taps - first, [&](auto some) {
        constexpr int kSome = some;
        ForEachVector(count_, [&](int64_t c, auto lanes) {
          Floats of_taps[kSome] = {}, of_bias = {};
          for (int64_t i = 0; i < tokens; ++i) {
            const Floats d = Load(d_sums + i * kPitch + c, lanes);
            of_bias += d;
            JAXOPS_UNROLL
            for (int k = 0; k < kSome; ++k) {
              const Floats input = Load(inputs + (i + first + k) * kPitch + c, lanes);
              of_taps[k] = MulAdd(d, input, of_taps[k]);
            }
          }
          const auto add = [&](int64_t row, Floats x) {
            Store(Load(sums + row * kPitch + c) + x, sums + row * kPitch + c);
          };
          JAXOPS_UNROLL
          for (int k = 0; k < kSome; ++k) add(first + k, of_taps[k]);
          if (first == 0) add(taps, of_bias);
        });
      });
    }
  }

  // The new state holds the last inputs, so its cotangent is where their gradients start.
  void StoreInputGradient(int64_t input, int64_t i) const {
    const bool is_token = input >= past_;
    void* const to = !is_token ? d_.state.OfFirst(s_, input * a_.channels + first_)
                     : d_.x    ? Token(d_.x, input - past_)
                               : nullptr;
    if (!to) return;
    const int64_t column = input - s_.length;
    const void* kept = column < 0 ? nullptr : d_.state.OfLast(s_, column * a_.channels + first_);
    const float* start = kept ? AsFloats(kept, a_.state.dtype, count_, row_) : kZeros;
    WithFloat(is_token ? d_.x.dtype : DType::kF32, [&]<typename T>(T*) {
      WithTaps(a_.taps, [&](auto taps) {
        Convolve<kPitch>(d_sums_ + i * kPitch, reversed_, start, taps, false, count_,
                         static_cast<T*>(to));
      });
    });
  }

  static constexpr float kZeros[kBlock] = {};
  const ConvArgs& a_;
  const Gradients& d_;
  const int64_t past_, first_, count_;
  const Scratch<float> weights_{a_.taps * kPitch}, reversed_{a_.taps * kPitch};
  const Scratch<float> bias_{kPitch}, row_{kPitch};
  const Scratch<float> inputs_{(past_ + kWindow) * kPitch}, d_sums_{(past_ + kWindow) * kPitch};
  Sequence s_;
};

void CausalConv1dBackward(Call& call, Threads& threads) {
  const ConvArgs a = ReadConvOperands(call);
  const Sequences& sequences = a.sequences;
  Require(!sequences.speculative(), "the backward pass takes no drafts");
  const Pieces pieces(sequences, kPiece);
  const StateGradient d_state(call, sequences, pieces, (a.taps - 1) * a.channels, a.state,
                              a.columns, a.channels);
  const Gradients d = {
      call.OptionalInput("cotangent0", a.x.dtype, {a.x.dims[0], a.x.dims[1], a.channels}),
      call.Gradient("x", a.x), call.Gradient("weight", a.weight), call.Gradient("bias", a.bias),
      d_state};
  ZeroPaddingOfGradients({d.x}, sequences, threads);

  const int64_t blocks = CeilDiv(a.channels, kBlock), size = (a.taps + 1) * kPitch;
  const Scratch<float> sums(pieces.count() * blocks * size);
  const int64_t work = std::min(kBlock, a.channels) * std::min(kPiece, sequences.width);
  threads.ForRanges(pieces.count() * blocks, work, [&](int64_t task, int64_t end) {
    for (; task < end; ++task) {
      const Sequence& s = pieces.Owner(task / blocks);
      BlockBackward(a, d, task % blocks)
          .Run(s, (task / blocks - pieces.FirstOf(s)) * kPiece, sums + task * size);
    }
  });
  d_state.Finish(threads);

  threads.ForRanges(sequences.rows * blocks, size, [&](int64_t task, int64_t end) {
    const Scratch<float> total(size), joined(a.taps * kBlock);
    for (; task < end; ++task) {
      const int64_t row = task / blocks, block = task % blocks, first = block * kBlock;
      std::fill_n(total.data(), size, 0.0f);
      for (int64_t i = pieces.FirstOf(row); i < pieces.FirstOf(row + 1); ++i) {
        AddFloats(sums + (i * blocks + block) * size, size, total);
      }
      const int64_t count = std::min(kBlock, a.channels - first);
      if (d.bias) Narrow(total + a.taps * kPitch, count, d.bias.dtype, d.bias.Row(row, first));
      if (!d.weight) continue;
      for (int64_t c = 0; c < count; ++c) {
        for (int64_t k = 0; k < a.taps; ++k) joined[c * a.taps + k] = total[k * kPitch + c];
      }
      Narrow(joined, count * a.taps, d.weight.dtype, d.weight.Row(row, first * a.taps));
    }
  });
}

JAXOPS_HANDLER("causal_conv1d_backward", CausalConv1dBackward);

}  // namespace
}  // namespace jaxops
