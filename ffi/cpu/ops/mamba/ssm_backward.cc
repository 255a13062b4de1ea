// The gradients of mamba_chunk_scan. C is the queries, B the keys, and Δ x the updates.
#include "cpu/ops/mamba/ssm_head.h"
#include "cpu/ops/recurrent/chunked_backward.h"

namespace jaxops {
namespace {

// The slope of max(x, bound), which at the corner is a half, as in JAX.
JAXOPS_INLINE Floats SlopeAbove(Floats x, float bound) {
  return x > bound ? Splat(1.0f) : x == bound ? Splat(0.5f) : Floats{};
}

// The derivative of StepSize.
JAXOPS_INLINE Floats StepSlope(const SsmArgs& a, Floats dt) {
  const Floats step = a.dt_softplus ? Softplus(dt) : dt;
  const Floats clipped =
      SlopeAbove(step, a.dt_min) * SlopeAbove(-Max(step, Splat(a.dt_min)), -a.dt_max);
  return a.dt_softplus ? clipped * Sigmoid(dt) : clipped;
}

// The gradient of an operand [heads, size] that all sequences share. Each sums its own first.
class SharedGradient {
 public:
  SharedGradient(const Tensor& result, const Pieces& pieces)
      : result_(result), pieces_(pieces), sums_(pieces.sequences().size() * result.row_size) {
    std::fill_n(sums_.data(), pieces.sequences().size() * result.row_size, 0.0f);
  }

  explicit operator bool() const { return result_.present; }
  float* Of(const Sequence& s, int64_t head) const {
    return sums_ + pieces_.NumberOf(s) * result_.row_size + head * result_.dims[1];
  }

  void Finish(int64_t rows) const {
    if (!result_) return;
    const int64_t size = result_.row_size;
    const Scratch<float> total(size);
    for (int64_t row = 0, i = 0; row < rows; ++row) {
      std::fill_n(total.data(), size, 0.0f);
      for (const int64_t end = pieces_.Before(row + 1); i < end; ++i)
        AddFloats(sums_ + i * size, size, total);
      Narrow(total, size, result_.dtype, result_.Row(row));
    }
  }

 private:
  const Tensor result_;
  const Pieces& pieces_;
  const Scratch<float> sums_;
};

struct Gradients {
  Tensor dt, z;
  SharedGradient A, D, dt_bias;
};

class Backward final : public ChunkedBackward {
 public:
  Backward(const ChunkedCall& call, const SsmArgs& args, const Gradients& gradients)
      : ChunkedBackward(call), a_(args), d_(gradients) {}

 private:
  // `x` at the chunk's tokens, and zero past them.
  Floats OfTokens(int first, Floats x) const {
    return Iota() + first < int(tokens_) ? x : Floats{};
  }

  void FindUpdates() override {
    LoadGates(a_.dt, biased_);
    rate_ = ReadFloat(a_.A, s_.row, head_);
    const float bias = a_.dt_bias ? ReadFloat(a_.dt_bias, s_.row, head_) : 0.0f;
    PerToken logarithms;
    for (int i = 0; i < kChunkTokens; i += kLanes) {
      const Floats dt = Load(biased_ + i) + bias, step = StepSize(a_, dt);
      Store(dt, biased_ + i);
      Store(OfTokens(i, step), steps_ + i);
      Store(OfTokens(i, step * rate_), logarithms + i);
    }
    decays_.Load(logarithms);
    LoadTokens(a_.x, head_, x_);
    ScaleRows(x_, steps_, updates_);
  }

  void Retreat() override {
    FindUpdates();
    std::fill_n(skip_.data(), value_size_, 0.0f);
    if (a_.D) ReadBroadcast(a_.D, s_.row, head_, a_.D.dims[1], a_.head_size, skip_);
    LoadTokens(c_.d_y, head_, d_y_);
    if (a_.z) RetreatThroughGate();
    RetreatThroughOutputs(d_y_);
    RetreatThroughSteps();
    RetreatThroughInputs();
  }

  void RetreatThroughGate() {
    const Matrix x = x_, z = z_, d_y = d_y_, sums = d_updates_;
    const float* const skip = skip_;
    const bool wanted = d_.z.present;
    if (wanted) {
      ReadState(queries_, sums);
      Mix(queries_);
      Multiply(mixing_, updates_, sums, {.plus = &sums, .triangle = Triangle::kLowerFactor});
    }
    LoadTokens(a_.z, head_, z);
    z.ForEach([&](int64_t i, int64_t p) {
      const Floats gate = Load(z[i] + p), sigmoid = Sigmoid(gate), d = Load(d_y[i] + p);
      Store(d * (gate * sigmoid), d_y[i] + p);
      if (!wanted) return;
      const Floats ungated = MulAdd(Load(skip + p), Load(x[i] + p), Load(sums[i] + p));
      Store(d * ungated * SiluSlope(gate, sigmoid), z[i] + p);
    });
    StoreTokens(z, d_.z, head_);
  }

  void RetreatThroughSteps() {
    PerToken d_logarithms, d_steps;
    terms_.SumForEachToken(d_logarithms);
    DotRows(d_updates_, x_, d_steps);
    Floats d_rate = {}, d_bias = {};
    for (int i = 0; i < kChunkTokens; i += kLanes) {
      const Floats d_logarithm = OfTokens(i, Load(d_logarithms + i));
      d_rate = MulAdd(d_logarithm, Load(steps_ + i), d_rate);
      // An infinite rate leaves nothing of the state, and so has no effect here.
      const Floats by_decay = d_logarithm == 0 ? Floats{} : d_logarithm * rate_;
      const Floats d_dt = (Load(d_steps + i) + by_decay) * StepSlope(a_, Load(biased_ + i));
      Store(d_dt, d_steps + i);
      d_bias += OfTokens(i, d_dt);
    }
    StoreGates(d_steps, d_.dt);
    if (d_.A) *d_.A.Of(s_, head_) += Sum(d_rate);
    if (d_.dt_bias) *d_.dt_bias.Of(s_, head_) += Sum(d_bias);
  }

  void RetreatThroughInputs() {
    const Matrix x = x_, d_y = d_y_, d_x = d_updates_;
    float* const d_skip = d_.D ? d_.D.Of(s_, head_) : nullptr;
    Floats total = {};
    ForEachVector(a_.head_size, [&](int64_t p, auto lanes) {
      const Floats skip = Load(skip_ + p);
      Floats sum = {};
      for (int i = 0; i < kChunkTokens; ++i) {
        const Floats d = Load(d_y[i] + p);
        Store(MulAdd(Load(d_x[i] + p), Splat(steps_[i]), d * skip), d_x[i] + p);
        sum = MulAdd(d, Load(x[i] + p), sum);
      }
      total += sum;
      if (d_skip && a_.D.dims[1] != 1) Store(Load(d_skip + p, lanes) + sum, d_skip + p, lanes);
    });
    if (d_skip && a_.D.dims[1] == 1) *d_skip += Sum(total);
    StoreTokens(d_x, c_.d_values, head_);
  }

  const SsmArgs& a_;
  const Gradients& d_;
  const ScratchMatrix x_{kChunkTokens, value_size_}, z_{kChunkTokens, value_size_};
  const ScratchMatrix d_y_{kChunkTokens, value_size_};
  const Scratch<float> skip_{value_size_};
  PerToken biased_, steps_;  // dt plus its bias, and Δ.
  float rate_;
};

void MambaChunkScanBackward(Call& call, Threads& threads) {
  const SsmArgs a = ReadSsmOperands(call);
  RequireChunkedForm(a);
  const Pieces chunks(a.sequences, kChunkTokens);
  const StateGradient d_state(call, a.sequences, chunks, a.heads * a.head_size * a.state_size,
                              a.state, a.heads, a.head_size, a.state_size);
  const ChunkedCall c = {
      .chunks = chunks,
      .heads = a.heads,
      .groups = a.groups,
      .key_size = a.state_size,
      .value_size = a.head_size,
      .queries = a.C,
      .keys = a.B,
      .d_queries = call.Gradient("C", a.C),
      .d_keys = call.Gradient("B", a.B),
      .values = a.x,
      .d_values = call.Gradient("x", a.x),
      .d_y = call.OptionalInput("cotangent0", a.x.dtype,
                                {a.x.dims[0], a.x.dims[1], a.heads, a.head_size}),
      .state = a.state,
      .d_state = d_state,
      .state_is_transposed = true,
      .keys_read = false,
  };
  const Gradients d = {call.Gradient("dt", a.dt),
                       call.Gradient("z", a.z),
                       {call.Gradient("A", a.A), chunks},
                       {call.Gradient("D", a.D), chunks},
                       {call.Gradient("dt_bias", a.dt_bias), chunks}};
  ZeroPaddingOfGradients({c.d_queries, c.d_keys, c.d_values, d.dt, d.z}, a.sequences, threads);
  ChunkedBackward::Run<Backward>(c, threads, a, d);
  for (const SharedGradient* shared : {&d.A, &d.D, &d.dt_bias}) shared->Finish(call.rows());
}

JAXOPS_HANDLER("mamba_chunk_scan_backward", MambaChunkScanBackward);

}  // namespace
}  // namespace jaxops
