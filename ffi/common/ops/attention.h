// The arguments of `attention`, and the rules on lengths and windows that every kernel shares.
#pragma once

#include "common/ops/kv_cache.h"

namespace jaxops {

// The keys [low, high). It is empty when low >= high.
struct KeyRange {
  int64_t low, high;
};

// The lengths of one row, clamped to its buffers.
struct SequenceLengths {
  int64_t queries, keys;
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

struct AttentionArgs {
  // Further than any key is from any query.
  static constexpr int64_t kUnbounded = INT32_MAX;

  int64_t rows, queries, heads, kv_heads, capacity, key_dim, value_dim;
  int64_t group;    // Query heads per KV head; neighbours share one.
  bool head_major;  // Keys and values are [kv_heads, capacity, dim], not [capacity, kv_heads, dim].

  Tensor query;                       // [queries, heads, key_dim]
  Tensor key, value;                  // Floats of any two dtypes, or both int8.
  Tensor key_scale, value_scale;      // float32 [kv_heads, capacity], present exactly with int8.
  ScoreTensor bias, mask;             // Optional; floats, and bytes that are 0 to hide a key.
  Tensor query_lengths, key_lengths;  // Optional int32, not yet clamped.
  Tensor overflowed;                  // Optional byte; a row that has it set gives NaN.
  Tensor indices;                     // Optional int32 [queries, any]; skip those not `Visible`.
  Tensor out;                         // [queries, heads, value_dim], in the query's dtype.
  Tensor residual;                    // Optional float32 [queries, heads].

  float scale;
  float softcap;        // 0 for none.
  int64_t left, right;  // The window's reach from the query; causal attention has right == 0.

  // Which vector of its row of `key` or `value` a token is, and the step to the next token's.
  JAXOPS_HOST_DEVICE int64_t VectorIndex(int64_t kv_head, int64_t token) const {
    return head_major ? kv_head * capacity + token : token * kv_heads + kv_head;
  }
  JAXOPS_HOST_DEVICE int64_t token_stride() const { return head_major ? 1 : kv_heads; }

  // Reads the operands, so on a GPU it is for device code.
  JAXOPS_HOST_DEVICE SequenceLengths Lengths(int64_t row) const {
    return {query_lengths ? Clamp(*query_lengths.Row<int32_t>(row), 0, queries) : queries,
            key_lengths ? Clamp(*key_lengths.Row<int32_t>(row), 0, capacity) : capacity};
  }

  JAXOPS_HOST_DEVICE bool Overflowed(int64_t row) const {
    return overflowed && *overflowed.Row<uint8_t>(row);
  }

  // What the lengths and the window leave to one query. Both ends are within [0, lengths.keys].
  JAXOPS_HOST_DEVICE KeyRange Visible(SequenceLengths lengths, int64_t query_index) const {
    if (query_index >= lengths.queries) return {0, 0};
    const bool lined_up = !key_lengths && queries == capacity;
    const int64_t position =
        query_index + (lined_up ? 0 : Clamp(lengths.keys - lengths.queries, 0, lengths.keys));
    return {Clamp(position - left, 0, lengths.keys), Clamp(position + right + 1, 0, lengths.keys)};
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

inline void ReadKeysAndValues(Call& call, AttentionArgs& args) {
  args.head_major = call.Has("cached_key");
  if (!args.head_major) {
    args.key = call.Shared("key", kFloats, {kAny, kAny, args.key_dim});
    args.capacity = args.key.dims[0];
    args.kv_heads = args.key.dims[1];
    args.value = call.Shared("value", kFloats, {args.capacity, args.kv_heads, kAny});
    return;
  }
  args.key = call.Shared("cached_key", kCacheDTypes, {kAny, kAny, args.key_dim});
  args.kv_heads = args.key.dims[0];
  args.capacity = args.key.dims[1];
  args.value = call.Shared("cached_value", args.key.dtype, {args.kv_heads, args.capacity, kAny});
  NameBFloat16(args.key, args.value);
  if (args.key.dtype == DType::kS8) {
    args.key_scale = call.Shared("key_scale", DType::kF32, {args.kv_heads, args.capacity});
    args.value_scale = call.Shared("value_scale", DType::kF32, {args.kv_heads, args.capacity});
  }
}

inline AttentionArgs ReadAttentionArgs(Call& call) {
  AttentionArgs args{};
  args.query = call.Input("query", kFloats, {kAny, kAny, kAny});
  args.rows = call.rows();
  args.queries = args.query.dims[0];
  args.heads = args.query.dims[1];
  args.key_dim = args.query.dims[2];
  ReadKeysAndValues(call, args);
  args.value_dim = args.value.dims[2];
  Require(args.kv_heads > 0 && args.heads % args.kv_heads == 0,
          "the KV heads must divide the query heads");
  Require(args.capacity <= INT32_MAX && args.queries <= INT32_MAX, "a sequence is too long");
  args.group = args.heads / args.kv_heads;

  args.bias = ReadScoreTensor(call, "bias", kFloats, args);
  args.mask = ReadScoreTensor(call, "mask", DType::kBool, args);
  args.query_lengths = call.OptionalShared("query_seq_lengths", DType::kS32, {});
  args.key_lengths = call.OptionalShared("key_value_seq_lengths", DType::kS32, {});
  args.overflowed = call.OptionalShared("overflowed", DType::kBool, {});
  args.indices = call.OptionalInput("kv_indices", DType::kS32, {args.queries, kAny});

  const Attributes& attributes = call.attributes();
  const auto reach = [&](std::string_view side) {
    constexpr int64_t kUnbounded = AttentionArgs::kUnbounded;
    return attributes.Has(side) ? Clamp(attributes.Int(side), 0, kUnbounded) : kUnbounded;
  };
  args.scale = attributes.Float("scale");
  args.softcap = attributes.Has("softcap") ? attributes.Float("softcap") : 0;
  args.left = reach("left");
  args.right = reach("right");

  args.out = call.Output(args.query.dtype, {args.queries, args.heads, args.value_dim});
  if (attributes.Int("residual")) {
    args.residual = call.Output(DType::kF32, {args.queries, args.heads});
  }
  return args;
}

}  // namespace jaxops
