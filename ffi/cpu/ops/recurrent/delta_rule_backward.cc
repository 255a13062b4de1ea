// The gradients of gated_delta_rule. A token's excess is what its key reads, less its value, and
// its update is -beta times that. So in a chunk the updates solve a triangular system.
#include <cmath>

#include "common/ops/delta_rule.h"
#include "cpu/ops/recurrent/chunked_backward.h"

namespace jaxops::delta {
namespace {

struct GateGradients {
  Tensor g, beta;
};

class Backward final : public ChunkedBackward {
 public:
  Backward(const ChunkedCall& call, const DeltaRuleArgs& args, const GateGradients& gradients)
      : ChunkedBackward(call), a_(args), d_(gradients) {}

 private:
  float ScaleOf(const Reader& reader) const { return &reader == &queries_ ? a_.scale : 1; }
  float* InverseNormsOf(const Reader& reader) { return inverse_norms_[&reader == &queries_]; }

  void Prepare(const Reader& reader) override {
    float* const inverse_norms = InverseNormsOf(reader);
    if (a_.normalize) DotRows(reader.rows, reader.rows, inverse_norms);
    PerToken factors;
    for (int i = 0; i < kChunkTokens; ++i) {
      inverse_norms[i] = a_.normalize ? 1 / std::sqrt(inverse_norms[i] + a_.kNormEpsilon) : 1;
      factors[i] = ScaleOf(reader) * inverse_norms[i];
    }
    ScaleRows(reader.rows, factors, reader.rows);
  }

  void Unprepare(const Reader& reader, const Matrix& d_rows) override {
    const float scale = ScaleOf(reader), *inverse_norms = InverseNormsOf(reader);
    PerToken along = {};
    if (a_.normalize) DotRows(reader.rows, d_rows, along);
    for (int i = 0; i < kChunkTokens; ++i) {
      // Normalising ignores any change along the row, which has been scaled.
      const float factor = scale * inverse_norms[i];
      const float ignored = scale == 0 ? 0 : along[i] / scale * inverse_norms[i];
      float *const gradient = d_rows[i], *const row = reader.rows[i];
      for (int64_t j = 0, end = key_size_; j < end; j += kLanes) {
        Store(MulAdd(Load(row + j), Splat(-ignored), Load(gradient + j) * factor), gradient + j);
      }
    }
  }

  void LoadGatesOfHead() {
    PerToken logarithms;
    LoadGates(a_.g, logarithms);
    decays_.Load(logarithms);
    LoadGates(a_.beta, minus_betas_);
    for (float& beta : minus_betas_.values) beta = -beta;
  }

  // For each row i in turn: x[i] += sum over j < i of lower[i, j] scaled[j], and then
  // scaled[i] = factors[i] x[i].
  void Substitute(const Matrix lower, const Matrix factors, const Matrix x, const Matrix scaled) {
    for (int first = 0; first < kChunkTokens; first += kRowMultiple) {
      const Matrix rows = x.Rows(first, kRowMultiple);
      const Matrix weights = lower.Rows(first, kRowMultiple),
                   square = weights.Columns(first, rows.rows);
      if (first > 0) Multiply(weights.Columns(0, first), scaled.Rows(0, first), rows, {&rows});
      for (int64_t column = 0; column < x.columns; column += kLanes) {
        Floats solved[kRowMultiple];
        JAXOPS_UNROLL
        for (int i = 0; i < kRowMultiple; ++i) {
          Floats sum = Load(rows[i] + column);
          JAXOPS_UNROLL
          for (int j = 0; j < i; ++j) sum = MulAdd(Splat(square.at(i, j)), solved[j], sum);
          solved[i] = sum * *factors[first + i];
          Store(sum, rows[i] + column);
          Store(solved[i], scaled[first + i] + column);
        }
      }
    }
  }

  void FindUpdates() override {
    LoadGatesOfHead();
    const Matrix excess = kept_, values = spare_;
    ReadState(keys_, excess);
    LoadTokens(a_.v, head_, values);
    excess.ForEach([&](int64_t i, int64_t j) {
      Store(Load(excess[i] + j) - Load(values[i] + j), excess[i] + j);
    });
    Mix(keys_);
    Substitute(mixing_, {minus_betas_, kChunkTokens, 1}, excess, updates_);
  }

  void Retreat() override {
    LoadGatesOfHead();
    ScaleRows(kept_, minus_betas_, updates_);
    LoadTokens(c_.d_y, head_, spare_);
    RetreatThroughOutputs(spare_);

    // The transposed system is solved from the last token to the first.
    const Matrix d_excess = spare_;
    Mix(keys_);
    Substitute(mixing_.UpsideDown().Transposed().UpsideDown(),
               Matrix{minus_betas_, kChunkTokens, 1}.UpsideDown(), d_updates_.UpsideDown(),
               d_excess.UpsideDown());
    RetreatThroughReading(keys_, of_keys_, d_excess);
    AddToStateGradient(keys_, d_excess, 1);

    PerToken gradients;
    terms_.SumForEachToken(gradients);
    StoreGates(gradients, d_.g);
    DotRows(d_updates_, kept_, gradients);
    for (float& gradient : gradients.values) gradient = -gradient;
    StoreGates(gradients, d_.beta);
    d_excess.ForEach([&](int64_t i, int64_t j) { Store(-Load(d_excess[i] + j), d_excess[i] + j); });
    StoreTokens(d_excess, c_.d_values, head_);
  }

  const DeltaRuleArgs& a_;
  const GateGradients& d_;
  const ScratchMatrix spare_{kChunkTokens, value_size_};
  PerToken minus_betas_, inverse_norms_[2];
};

void GatedDeltaRuleBackward(Call& call, Threads& threads) {
  const DeltaRuleArgs a = ReadDeltaRuleOperands(call);
  Require(!a.sequences.speculative(), "the backward pass keeps no state for each token");
  const Pieces chunks(a.sequences, kChunkTokens);
  const StateGradient d_state(call, a.sequences, chunks, a.heads * a.key_size * a.value_size,
                              a.state, a.heads, a.key_size, a.value_size);
  const ChunkedCall c = {
      .chunks = chunks,
      .heads = a.heads,
      .groups = a.key_heads,
      .key_size = a.key_size,
      .value_size = a.value_size,
      .queries = a.q,
      .keys = a.k,
      .d_queries = call.Gradient("q", a.q),
      .d_keys = call.Gradient("k", a.k),
      .values = a.v,
      .d_values = call.Gradient("v", a.v),
      .d_y = call.OptionalInput("cotangent0", a.v.dtype,
                                {a.v.dims[0], a.v.dims[1], a.heads, a.value_size}),
      .state = a.state,
      .d_state = d_state,
      .state_is_transposed = false,
      .keys_read = true,
  };
  const GateGradients d = {call.Gradient("g", a.g), call.Gradient("beta", a.beta)};
  ZeroPaddingOfGradients({c.d_queries, c.d_keys, c.d_values, d.g, d.beta}, a.sequences, threads);
  ChunkedBackward::Run<Backward>(c, threads, a, d);
}

JAXOPS_HANDLER("gated_delta_rule_backward", GatedDeltaRuleBackward);

}  // namespace
}  // namespace jaxops::delta
