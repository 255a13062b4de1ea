// The arguments of attention's backward kernel, and a block of its queries.
#pragma once

#include "cpu/matrix/matrix.h"
#include "cpu/ops/attention/attention.h"

namespace jaxops::attention {

// `out` and `residual` are what the forward pass gave. All the rest is optional.
struct BackwardArgs : AttentionArgs {
  Tensor d_out, d_residual;
  Tensor d_query, d_key, d_value, d_bias, d_slopes, d_sinks, d_scale;
};

inline BackwardArgs ReadBackwardArgs(Call& call) {
  BackwardArgs a;
  static_cast<AttentionArgs&>(a) = ReadAttentionOperands(call);
  a.out = call.Input("result0", a.query.dtype, {a.queries, a.heads, a.value_dim});
  a.residual = call.Input("result1", DType::kF32, {a.queries, a.heads});
  a.d_out = call.OptionalInput("cotangent0", a.query.dtype, {a.queries, a.heads, a.value_dim});
  a.d_residual = call.OptionalInput("cotangent1", DType::kF32, {a.queries, a.heads});
  const bool is_cache = call.Has("cached_key");
  a.d_query = call.Gradient("query", a.query);
  a.d_key = call.Gradient(is_cache ? "cached_key" : "key", a.key);
  a.d_value = call.Gradient(is_cache ? "cached_value" : "value", a.value);
  a.d_bias = call.Gradient("bias", a.bias);
  a.d_slopes = call.Gradient("alibi_slopes", a.slopes);
  a.d_sinks = call.Gradient("sinks", a.sinks);
  a.d_scale = call.Gradient("traced_scale", a.traced_scale);
  Require(a.key.dtype != DType::kS8 || !(a.d_key || a.d_value), "int8 has no gradient");
  return a;
}

// What one column adds to the gradients that are sums over queries. `bias` is for one that is the
// same for all keys.
struct ColumnTerms {
  float slope, sink, scale, bias;
};

constexpr int64_t kBlockColumns = 96;

inline int64_t InWholeTiles(int64_t columns) { return RoundUp(columns, kColumnMultiple); }

// For a product with the scores' gradients. Those are NaN wherever a vector that is not finite
// takes part, and zero where it is hidden, which must stay so.
inline void KeepFinite(const Matrix& from, const Matrix& to) {
  from.ForEach([=](int64_t i, int64_t j) {
    const Floats x = Load(from[i] + j);
    Store(Abs(x) < kInfinity ? x : Floats{}, to[i] + j);
  });
}

// Some columns of one KV head. In its last vector, the last column repeats.
struct Block {
  Block(const BackwardArgs& args, const Sequence& sequence, int64_t kv_head, int64_t first,
        int64_t count)
      : a(args), sequence(sequence), columns(count) {
    ListColumns(a, sequence.row, kv_head, first, columns, at);
    std::fill(at + columns, at + Padded(columns), at[columns - 1]);
    for (int64_t i = 0; i < Padded(columns); ++i) Start(i);
    const auto transpose = [&](const Matrix& from, const Matrix& to) {
      CopyTransposed(from.Rows(0, Padded(columns)), to);
    };
    transpose(query, query_transposed);
    transpose(d_out, d_out_transposed);
    KeepFinite(query.Rows(0, columns), query);
  }

  // Stores the queries' gradients, and their `terms` [queries, heads] unless that is null.
  void Finish(ColumnTerms* terms) const {
    for (int64_t i = 0; i < columns; ++i) {
      const int64_t index = at[i].Index(a);
      if (terms) terms[index] = TermsOf(i);
      if (!a.d_query) continue;
      WidenPadded(d_query[i], a.key_dim, sequence.scale, d_query[i]);
      Narrow(d_query[i], a.key_dim, a.query.dtype, a.d_query.Row(sequence.row, index * a.key_dim));
    }
  }

  float Sink(int64_t column) const {
    const bool has_sink = a.sinks && sequence.Has(at[column].query);
    return has_sink ? *a.sinks.Row<float>(sequence.row, at[column].head) : -kInfinity;
  }

  float DResidual(int64_t column) const {
    const int64_t index = at[column].Index(a);
    const bool counts = a.d_residual && *a.residual.Row<float>(sequence.row, index) != -kInfinity;
    return counts ? *a.d_residual.Row<float>(sequence.row, index) : 0;
  }

  const BackwardArgs& a;
  const Sequence& sequence;
  const int64_t columns;
  QueryHead at[kBlockColumns];
  KeyRange seen_by_any = {}, seen_by_all = {0, INT32_MAX};
  bool sees_other_ids = false;

  int32_t low[kBlockColumns], high[kBlockColumns], ids[kBlockColumns], positions[kBlockColumns];
  float slopes[kBlockColumns];
  // A key's weight is exp(score - origin) / total.
  float origin[kBlockColumns], total[kBlockColumns];
  // A score's gradient is its weight times (d_out . value - baseline).
  float baseline[kBlockColumns];
  float d_slopes[kBlockColumns] = {};

  // A column in each row. `query` has been multiplied by the scale, and `d_query` has yet to be.
  const ScratchMatrix query{kBlockColumns, InWholeTiles(a.key_dim)};
  const ScratchMatrix d_query{kBlockColumns, query.columns};
  const ScratchMatrix d_out{kBlockColumns, InWholeTiles(a.value_dim)};
  const ScratchMatrix query_transposed{query.columns, kBlockColumns};
  const ScratchMatrix d_out_transposed{d_out.columns, kBlockColumns};

 private:
  template <typename F>
  void WithVector(const Tensor& tensor, int64_t column, F f) const {
    WithFloat(tensor.dtype, [&]<typename T>(T*) {
      f(tensor.Row<const T>(sequence.row, at[column].Index(a) * tensor.dims[2]));
    });
  }

  float Dot(const float* x, const Tensor& tensor, int64_t column) const {
    Floats sum = {};
    WithVector(tensor, column, [&](auto* y) {
      ForEachVector(tensor.dims[2], [&](int64_t i, auto lanes) {
        const Floats factor = Load(x + i, lanes);
        sum = factor == 0 ? sum : MulAdd(factor, Load(y + i, lanes), sum);
      });
    });
    return Sum(sum);
  }

  void Start(int64_t i) {
    const int64_t row = sequence.row, token = at[i].query;
    const float residual = *a.residual.Row<float>(row, at[i].Index(a));
    const bool is_empty = !sequence.Has(token) || residual == -kInfinity;
    const KeyRange seen = is_empty ? KeyRange{} : sequence.Visible(token);
    low[i] = seen.low;
    high[i] = seen.high;
    seen_by_any = Hull(seen_by_any, seen);
    seen_by_all = Intersection(seen_by_all, seen);
    sees_other_ids |= !is_empty && sequence.SeesOtherIds(token);
    ids[i] = a.query_segments ? *a.query_segments.Row<int32_t>(row, token) : 0;
    positions[i] = static_cast<int32_t>(sequence.Position(token));
    slopes[i] = a.slopes ? *a.slopes.Row<float>(row, at[i].head) : 0;
    origin[i] = is_empty ? 0 : residual;
    total[i] = 1;
    baseline[i] = -DResidual(i);

    // A query that sees no key may hold NaN, and so may its cotangent.
    for (const Matrix* x : {&query, &d_query, &d_out}) std::fill_n((*x)[i], x->columns, 0.0f);
    if (seen.low >= seen.high) return;
    WithVector(a.query, i, [&](auto* x) { WidenPadded(x, a.key_dim, sequence.scale, query[i]); });
    if (!a.d_out) return;
    WithVector(a.d_out, i, [&](auto* x) { WidenPadded(x, a.value_dim, 1, d_out[i]); });
    baseline[i] += Dot(d_out[i], a.out, i);
  }

  ColumnTerms TermsOf(int64_t i) const {
    const float sink = Sink(i);
    const float d_sink = sink == -kInfinity ? 0 : -baseline[i] * expf(sink - origin[i]) / total[i];
    return {.slope = d_slopes[i],
            .sink = d_sink,
            .scale = a.d_scale ? Dot(d_query[i], a.query, i) : 0,
            .bias = DResidual(i) - d_sink};  // Raising every score would raise only the residual.
  }
};

}  // namespace jaxops::attention
