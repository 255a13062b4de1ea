// The arguments of `attention` and `paged_attention`, and the rules that every kernel shares.
#pragma once

#include "common/ops/pages.h"

namespace jaxops {

// The keys [low, high). It is empty when low >= high.
struct KeyRange {
  int64_t low, high;
};

// Queries and the keys that they attend to: a row of `attention`, or one of the sequences packed
// in a row of `paged_attention`. Queries are counted through the row.
struct AttentionSequence {
  int64_t row;
  int64_t begin, end;              // Its real queries.
  int64_t keys;                    // Clamped to the buffers, or to the table of pages.
  int64_t shift;                   // From a query's index to its position among the keys.
  const int32_t* pages = nullptr;  // Its line of the table, if there is one.
  int64_t left = 0,
          right = 0;  // The window's reach from the query; causal attention has right == 0.
  float scale = 0;

  JAXOPS_HOST_DEVICE bool Has(int64_t query) const { return begin <= query && query < end; }

  // It fits int32 if the query sees any key.
  JAXOPS_HOST_DEVICE int64_t Position(int64_t query) const { return query + shift; }

  // What the lengths and the window leave to one query. Both ends are within [0, keys].
  JAXOPS_HOST_DEVICE KeyRange Visible(int64_t query) const {
    if (!Has(query)) return {0, 0};
    return {Clamp(Position(query) - left, 0, keys), Clamp(Position(query) + right + 1, 0, keys)};
  }
};

// A bias or mask, whose core [heads, queries, keys] may have 1 for any of them.
struct ScoreTensor : Tensor {
  JAXOPS_HOST_DEVICE int64_t key_stride() const { return dims[2] != 1; }

  // The entry of key 0.
  template <typename T = void>
  JAXOPS_HOST_DEVICE T* Keys(int64_t row, int64_t head, int64_t query) const {
    const int64_t line = (dims[0] == 1 ? 0 : head) * dims[1] + (dims[1] == 1 ? 0 : query);
    return Row<T>(row, line * dims[2]);
  }
};

// A score is scale * query . key, capped, plus the bias, less slope * |position - key|. The methods
// that take a row or a sequence read the operands, so on a GPU they are for device code.
struct AttentionArgs {
  // Further than any key is from any query.
  static constexpr int64_t kUnbounded = INT32_MAX;

  int64_t rows, queries, heads, kv_heads, capacity, key_dim, value_dim;
  int64_t group;  // Query heads per KV head; neighbours share one.
  // Keys and values are [capacity, kv_heads, dim], or in a cache [kv_heads, capacity, dim], or with
  // a table [pages, kv_heads, page_size, dim]. The strides count vectors of `dim`.
  int64_t head_stride, slot_stride;
  PageTable table;  // Optional.

  Tensor query;                   // [queries, heads, key_dim]
  Tensor key, value;              // Floats of any two dtypes, or both int8.
  Tensor key_scale, value_scale;  // float32 for each vector, present exactly with int8.
  Tensor slopes, sinks;           // Optional float32 [heads].
  Tensor out;                     // [queries, heads, value_dim], in the query's dtype.
  Tensor residual;                // Optional float32 [queries, heads].

  // All optional, and absent with a table.
  ScoreTensor bias, mask;               // Floats, and bytes that are 0 to hide a key.
  Tensor query_lengths, key_lengths;    // int32, not yet clamped.
  Tensor overflowed;                    // A byte; a row that has it set gives NaN.
  Tensor indices;                       // int32 [queries, any]; skip those not `Visible`.
  Tensor query_segments, key_segments;  // int32 [queries] and [capacity]; only equal ids attend.

  float softcap;  // 0 for none.
  // Kernels take these from their sequence. Each operand, if present, stands for the number.
  float static_scale;
  int64_t static_left, static_right;
  Tensor traced_scale, traced_left, traced_right;

  JAXOPS_HOST_DEVICE int64_t sequences_per_row() const { return table ? table.sequences : 1; }

  JAXOPS_HOST_DEVICE AttentionSequence Sequence(int64_t row, int64_t index) const {
    return table ? Paged(table.Sequence(row, index)) : Whole(row);
  }

  // The sequence that `Has` this query, unless that is padding.
  JAXOPS_HOST_DEVICE AttentionSequence Owner(int64_t row, int64_t query) const {
    return table ? Paged(table.Owner(row, query)) : Whole(row);
  }

  // Where a key in [0, sequence.keys) lies. One that is kNowhere is hidden.
  JAXOPS_HOST_DEVICE int64_t Slot(const AttentionSequence& sequence, int64_t key) const {
    return table ? table.Slot(sequence.pages, key) : key;
  }

  // Which vector of its row of `key`, `value` or their scales a slot is.
  JAXOPS_HOST_DEVICE int64_t VectorIndex(int64_t kv_head, int64_t slot) const {
    return kv_head * head_stride + slot * slot_stride;
  }

  JAXOPS_HOST_DEVICE bool Overflowed(int64_t row) const {
    return overflowed && *overflowed.Row<uint8_t>(row);
  }

  // These two finish a softmax whose keys have this `total` of exp(score - peak). The first is what
  // divides the weighted values. If it is 0 the result is zeros, even where those are NaN.
  JAXOPS_HOST_DEVICE float Divisor(int64_t row, int64_t head, float peak, float total) const {
    if (Overflowed(row)) return NAN;
    return sinks && total != 0 ? total + expf(*sinks.Row<float>(row, head) - peak) : total;
  }
  JAXOPS_HOST_DEVICE float Residual(int64_t row, int64_t head, float peak, float total,
                                    bool is_padding) const {
    if (Overflowed(row)) return NAN;
    const float keys = peak + logf(total);
    const float sink = sinks && !is_padding ? *sinks.Row<float>(row, head) : -INFINITY;
    if (sink == -INFINITY) return keys;
    return (keys > sink ? keys : sink) + log1pf(expf(-fabsf(keys - sink)));
  }

 private:
  JAXOPS_HOST_DEVICE AttentionSequence Whole(int64_t row) const {
    const int64_t real =
        query_lengths ? Clamp(*query_lengths.Row<int32_t>(row), 0, queries) : queries;
    const int64_t keys =
        key_lengths ? Clamp(*key_lengths.Row<int32_t>(row), 0, capacity) : capacity;
    const bool lined_up = !key_lengths && queries == capacity;
    return WithSettings({row, 0, real, keys, lined_up ? 0 : Clamp(keys - real, 0, keys)});
  }

  JAXOPS_HOST_DEVICE AttentionSequence Paged(const PagedSequence& paged) const {
    const int64_t keys = Clamp(paged.length, 0, capacity);
    return WithSettings({paged.row, paged.begin, paged.end, keys, paged.Position(0), paged.pages});
  }

  JAXOPS_HOST_DEVICE AttentionSequence WithSettings(AttentionSequence sequence) const {
    const auto reach = [row = sequence.row](const Tensor& traced, int64_t otherwise) {
      const int64_t size = traced ? *traced.Row<int32_t>(row) : otherwise;
      return size < 0 ? int64_t{kUnbounded} : size;
    };
    sequence.left = reach(traced_left, static_left);
    sequence.right = reach(traced_right, static_right);
    sequence.scale = traced_scale ? *traced_scale.Row<float>(sequence.row) : static_scale;
    return sequence;
  }
};

inline ScoreTensor ReadScoreTensor(Call& call, std::string_view name, DTypes dtypes,
                                   const AttentionArgs& args) {
  const ScoreTensor tensor{call.OptionalShared(name, dtypes, {kAny, kAny, kAny})};
  const int64_t full[] = {args.heads, args.queries, args.capacity};
  for (int i = 0; tensor && i < 3; ++i) {
    Require(tensor.dims[i] == 1 || tensor.dims[i] == full[i],
            "bias and mask must broadcast to [heads, queries, keys]");
  }
  return tensor;
}

inline AttentionArgs ReadQuery(Call& call) {
  AttentionArgs args{};
  args.query = call.Input("query", kFloats, {kAny, kAny, kAny});
  args.rows = call.rows();
  args.queries = args.query.dims[0];
  args.heads = args.query.dims[1];
  args.key_dim = args.query.dims[2];
  return args;
}

inline void ReadArrays(Call& call, AttentionArgs& args) {
  args.key = call.Shared("key", kFloats, {kAny, kAny, args.key_dim});
  args.capacity = args.key.dims[0];
  args.kv_heads = args.slot_stride = args.key.dims[1];
  args.head_stride = 1;
  args.value = call.Shared("value", kFloats, {args.capacity, args.kv_heads, kAny});
  args.value_dim = args.value.dims[2];
}

// A cache [kv_heads, slots, dim], or as many of them as `pages` says.
template <typename... Pages>
void ReadCache(Call& call, AttentionArgs& args, Pages... pages) {
  constexpr int kHeadAxis = sizeof...(pages);
  args.key = call.Shared("cached_key", kCacheDTypes, {pages..., kAny, kAny, args.key_dim});
  ((pages = args.key.dims[0]), ...);
  const int64_t heads = args.key.dims[kHeadAxis], slots = args.key.dims[kHeadAxis + 1];
  args.value = call.Shared("cached_value", args.key.dtype, {pages..., heads, slots, kAny});
  NameBFloat16(args.key, args.value);
  if (args.key.dtype == DType::kS8) {
    args.key_scale = call.Shared("key_scale", DType::kF32, {pages..., heads, slots});
    args.value_scale = call.Shared("value_scale", DType::kF32, {pages..., heads, slots});
  }
  args.kv_heads = heads;
  args.capacity = args.head_stride = slots;
  args.slot_stride = 1;
  args.value_dim = args.value.dims[kHeadAxis + 2];
}

// What both ops read after their keys and values.
inline void ReadSettings(Call& call, AttentionArgs& args) {
  Require(args.kv_heads > 0 && args.heads % args.kv_heads == 0,
          "the KV heads must divide the query heads");
  Require(args.capacity <= INT32_MAX && args.queries <= INT32_MAX, "a sequence is too long");
  args.group = args.heads / args.kv_heads;
  args.slopes = call.OptionalShared("alibi_slopes", DType::kF32, {args.heads});
  args.sinks = call.OptionalShared("sinks", DType::kF32, {args.heads});
  args.traced_scale = call.OptionalShared("traced_scale", DType::kF32, {});
  args.traced_left = call.OptionalShared("traced_left", DType::kS32, {});

  const Attributes& attributes = call.attributes();
  const auto reach = [&](std::string_view side) {
    constexpr int64_t kUnbounded = AttentionArgs::kUnbounded;
    return attributes.Has(side) ? Clamp(attributes.Int(side), 0, kUnbounded) : kUnbounded;
  };
  args.static_scale = args.traced_scale ? 0 : attributes.Float("scale");
  args.softcap = attributes.Has("softcap") ? attributes.Float("softcap") : 0;
  args.static_left = reach("left");
  args.static_right = args.table ? 0 : reach("right");
}

inline void ReadResults(Call& call, AttentionArgs& args) {
  args.out = call.Output(args.query.dtype, {args.queries, args.heads, args.value_dim});
  if (call.attributes().Int("residual")) {
    args.residual = call.Output(DType::kF32, {args.queries, args.heads});
  }
}

inline AttentionArgs ReadAttentionOperands(Call& call) {
  AttentionArgs args = ReadQuery(call);
  call.Has("cached_key") ? ReadCache(call, args) : ReadArrays(call, args);
  args.bias = ReadScoreTensor(call, "bias", kFloats, args);
  args.mask = ReadScoreTensor(call, "mask", DType::kBool, args);
  args.query_lengths = call.OptionalShared("query_seq_lengths", DType::kS32, {});
  args.key_lengths = call.OptionalShared("key_value_seq_lengths", DType::kS32, {});
  args.overflowed = call.OptionalShared("overflowed", DType::kBool, {});
  args.indices = call.OptionalInput("kv_indices", DType::kS32, {args.queries, kAny});
  args.query_segments = call.OptionalShared("query_segment_ids", DType::kS32, {args.queries});
  if (args.query_segments) {
    args.key_segments = call.Shared("key_segment_ids", DType::kS32, {args.capacity});
  }
  args.traced_right = call.OptionalShared("traced_right", DType::kS32, {});
  ReadSettings(call, args);
  return args;
}

inline AttentionArgs ReadAttentionArgs(Call& call) {
  AttentionArgs args = ReadAttentionOperands(call);
  ReadResults(call, args);
  return args;
}

inline AttentionArgs ReadPagedAttentionArgs(Call& call) {
  AttentionArgs args = ReadQuery(call);
  ReadCache(call, args, kAny);
  args.table = ReadPageTable(call, args.queries, args.key);
  args.capacity = args.table.capacity;
  ReadSettings(call, args);
  ReadResults(call, args);
  return args;
}

}  // namespace jaxops
