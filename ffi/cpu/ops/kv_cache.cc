// KVCache.append.
#include "common/ops/kv_cache.h"

#include "cpu/kernel.h"
#include "cpu/simd/int8.h"

namespace jaxops {
namespace {

// Returns the scale.
float Quantize(const float* x, int64_t count, int8_t* codes) {
  Ints largest = {};  // As integers, magnitudes keep their order and NaN is above them all.
  ForEachVector(
      count, [&](int64_t i, auto lanes) { largest = Max(largest, (Ints)Abs(Load(x + i, lanes))); });
  const Int8Scaling scaling = Int8Scaling::For(((Floats)Splat(MaxOf(largest)))[0]);
  ForEachVector(count, [&](int64_t i, auto lanes) {
    const Floats scaled = Load(x + i, lanes) * scaling.multiplier;
    StoreInt8(scaling.multiplier == 0 ? Floats{} : scaled, codes + i, lanes);
  });
  return scaling.scale;
}

void Round(const float* x, int64_t count, DType dtype, void* to) {
  WithFloat(dtype, [&, overflow = OverflowOf(dtype)]<typename T>(T*) {
    ForEachVector(count, [&](int64_t i, auto lanes) {
      const Floats values = Load(x + i, lanes), size = Abs(values);
      const Floats marked = ((size >= overflow) & (size < kInfinity)) ? Splat(NAN) : values;
      Store(marked, static_cast<T*>(to) + i, lanes);
    });
  });
}

// Stores every head of one key or value.
void StoreToken(const void* token, DType dtype, const Tensor& cached, const Tensor& scales,
                int64_t row, int64_t slot, float* spare) {
  const int64_t heads = cached.dims[0], capacity = cached.dims[1], width = cached.dims[2];
  for (int64_t head = 0; head < heads; ++head) {
    const void* from = static_cast<const char*>(token) + head * width * SizeOf(dtype);
    const int64_t index = head * capacity + slot;
    void* to = cached.Row(row, index * width);
    if (dtype == cached.dtype) {
      std::memcpy(to, from, width * SizeOf(cached.dtype));
    } else if (const float* wide = AsFloats(from, dtype, width, spare); scales) {
      *scales.Row<float>(row, index) = Quantize(wide, width, static_cast<int8_t*>(to));
    } else {
      Round(wide, width, cached.dtype, to);
    }
  }
}

void UpdateLengths(const AppendArgs& args) {
  for (int64_t row = 0; row < args.rows; ++row) {
    const Placement place = args.Place(row);
    *args.filled.Row<int32_t>(row) = place.start + place.count;
    if (place.overflows) *args.overflowed.Row<uint8_t>(row) = 1;
  }
}

void Append(Call& call, Threads& threads) {
  const AppendArgs args = ReadAppendArgs(call);
  const int64_t work = args.kv_heads * (args.key_dim + args.value_dim);
  threads.ForRanges(args.rows * args.tokens, work, [&](int64_t begin, int64_t end) {
    const Scratch<float> spare(std::max(args.key_dim, args.value_dim));
    for (int64_t item = begin; item < end; ++item) {
      const int64_t row = item / args.tokens, token = item % args.tokens;
      const Placement place = args.Place(row);
      if (token >= place.count) continue;
      const auto store = [&](const Tensor& tokens, const Tensor& cached, const Tensor& scales) {
        StoreToken(tokens.Row(row, token * args.kv_heads * tokens.dims[2]), tokens.dtype, cached,
                   scales, row, place.start + token, spare);
      };
      store(args.key, args.cached_key, args.key_scale);
      store(args.value, args.cached_value, args.value_scale);
    }
  });
  UpdateLengths(args);
}

JAXOPS_HANDLER("kv_cache_append", Append);

}  // namespace
}  // namespace jaxops
