// The arguments of `KVCache.append`, and the rules that every kernel shares.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/call.h"

namespace jaxops {

// A cache holds bfloat16 as uint16. This gives its keys and values their real dtype.
constexpr DTypes kCacheDTypes = kFloats | DType::kU16 | DType::kS8;
inline void NameBFloat16(Tensor& keys, Tensor& values) {
  if (keys.dtype == DType::kU16) keys.dtype = values.dtype = DType::kBF16;
}

// Where one row's new tokens go.
struct Placement {
  int64_t start;   // The slot of the first.
  int64_t count;   // How many are stored; the row's new length is start + count.
  bool overflows;  // Whether any is not.
};

// How a key or value becomes int8: code = round(x * multiplier), with ties to even.
struct Int8Scaling {
  float scale;       // Stored beside the codes.
  float multiplier;  // If this is 0 every code is 0, whatever x is.

  // `magnitude` is the vector's largest, or NaN if it holds one.
  JAXOPS_HOST_DEVICE static Int8Scaling For(float magnitude) {
    const bool usable = magnitude > 1e-30f && magnitude <= FLT_MAX;
    return {magnitude * (1.0f / 127), usable ? 127 / magnitude : 0};
  }
};

// The least magnitude that this float dtype rounds to infinity. A number that reaches it is stored
// as NaN, since a score of -inf would drop its token without a trace.
JAXOPS_HOST_DEVICE inline float OverflowOf(DType dtype) {
  return dtype == DType::kF16 ? 0x1.ffep15f : dtype == DType::kBF16 ? 0x1.ffp127f : INFINITY;
}

// The first six tensors are the cache. All are updated in place, so a kernel must be done with
// `Place` for a row before it writes that row's `filled`.
struct AppendArgs {
  int64_t rows, tokens, kv_heads, capacity, key_dim, value_dim;

  Tensor cached_key, cached_value;  // [kv_heads, capacity, dim], of one float dtype or int8.
  Tensor filled;                    // int32, not yet clamped.
  Tensor overflowed;                // A byte that is set, but never cleared.
  Tensor key_scale, value_scale;    // float32 [kv_heads, capacity], present exactly with int8.
  Tensor key, value;                // [tokens, kv_heads, dim], of any float dtypes.
  Tensor lengths;                   // Optional int32, not yet clamped.

  // Reads the operands, so on a GPU it is for device code.
  JAXOPS_HOST_DEVICE Placement Place(int64_t row) const {
    const int64_t start = Clamp(*filled.Row<int32_t>(row), 0, capacity);
    const int64_t wanted = lengths ? Clamp(*lengths.Row<int32_t>(row), 0, tokens) : tokens;
    const int64_t count = Clamp(wanted, 0, capacity - start);
    return {start, count, count < wanted};
  }
};

// All but the new tokens.
inline AppendArgs ReadCacheArgs(Call& call) {
  AppendArgs args{};
  const auto state = [&](std::string_view name, DTypes dtypes, Core core) {
    return call.AliasedOutput(call.Input(name, dtypes, core));
  };
  args.cached_key = state("cached_key", kCacheDTypes, {kAny, kAny, kAny});
  args.rows = call.rows();
  args.kv_heads = args.cached_key.dims[0];
  args.capacity = args.cached_key.dims[1];
  args.key_dim = args.cached_key.dims[2];
  Require(args.capacity <= INT32_MAX, "the capacity is too large");
  args.cached_value =
      state("cached_value", args.cached_key.dtype, {args.kv_heads, args.capacity, kAny});
  NameBFloat16(args.cached_key, args.cached_value);
  args.value_dim = args.cached_value.dims[2];
  args.filled = state("filled", DType::kS32, {});
  args.overflowed = state("overflowed", DType::kBool, {});
  if (args.cached_key.dtype == DType::kS8) {
    args.key_scale = state("key_scale", DType::kF32, {args.kv_heads, args.capacity});
    args.value_scale = state("value_scale", DType::kF32, {args.kv_heads, args.capacity});
  }
  args.lengths = call.OptionalShared("lengths", DType::kS32, {});
  return args;
}

inline AppendArgs ReadAppendArgs(Call& call) {
  AppendArgs args = ReadCacheArgs(call);
  args.key = call.Input("key", kFloats, {kAny, args.kv_heads, args.key_dim});
  args.tokens = args.key.dims[0];
  args.value = call.Input("value", kFloats, {args.tokens, args.kv_heads, args.value_dim});
  return args;
}

}  // namespace jaxops
