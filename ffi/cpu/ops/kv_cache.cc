// KVCache.append and PagedKVCache.write.
#include "common/ops/kv_cache.h"

#include "common/ops/pages.h"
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

// Stores one head of a key or value as vector `index` of its row of the cache.
void StoreVector(const void* from, DType dtype, int64_t width, const Tensor& cached,
                 const Tensor& scales, int64_t row, int64_t index, float* spare) {
  void* to = cached.Row(row, index * width);
  if (dtype == cached.dtype) {
    std::memcpy(to, from, width * SizeOf(dtype));
  } else if (const float* wide = AsFloats(from, dtype, width, spare); scales) {
    *scales.Row<float>(row, index) = Quantize(wide, width, static_cast<int8_t*>(to));
  } else {
    Round(wide, width, cached.dtype, to);
  }
}

// Stores every head of one key or value.
void StoreToken(const void* token, DType dtype, const Tensor& cached, const Tensor& scales,
                int64_t row, int64_t slot, float* spare) {
  const int64_t heads = cached.dims[0], capacity = cached.dims[1], width = cached.dims[2];
  for (int64_t head = 0; head < heads; ++head) {
    StoreVector(static_cast<const char*>(token) + head * width * SizeOf(dtype), dtype, width,
                cached, scales, row, head * capacity + slot, spare);
  }
}

void UpdateLengths(const AppendArgs& args) {
  for (int64_t row = 0; row < args.rows; ++row) {
    const Placement place = args.Place(row);
    *args.filled.Row<int32_t>(row) = place.start + place.count;
    if (place.overflows) *args.overflowed.Row<uint8_t>(row) = 1;
  }
}

void WriteHead(const PagedWriteArgs& args, const PagedSequence& sequence, int64_t head,
               float* spare) {
  const PageTable& table = args.table;
  for (int64_t token = sequence.begin; token < sequence.end; ++token) {
    const int64_t slot = table.Slot(sequence.pages, sequence.Position(token));
    if (slot == kNowhere) continue;
    const auto store = [&](const Tensor& tokens, const Tensor& cached, const Tensor& scales) {
      const int64_t width = tokens.dims[2];
      StoreVector(tokens.Row(sequence.row, (token * table.kv_heads + head) * width), tokens.dtype,
                  width, cached, scales, sequence.row, slot + head * table.page_size, spare);
    };
    store(args.key, args.cached_key, args.key_scale);
    store(args.value, args.cached_value, args.value_scale);
  }
  for (int64_t word = 0; word < args.key_channels.dims[3]; ++word) {
    args.NoteChannels(sequence, head, word);
  }
}

// Threads divide the heads, so two tokens that name one slot cannot race.
void PagedWrite(Call& call, Threads& threads) {
  const PagedWriteArgs args = ReadPagedWriteArgs(call);
  const PageTable& table = args.table;
  const int64_t work = table.tokens * (args.key_dim + args.value_dim);
  threads.ForRanges(args.rows * table.kv_heads, work, [&](int64_t begin, int64_t end) {
    const Scratch<float> spare(std::max(args.key_dim, args.value_dim));
    for (int64_t item = begin; item < end; ++item) {
      for (int64_t i = 0; i < table.sequences; ++i) {
        WriteHead(args, table.Sequence(item / table.kv_heads, i), item % table.kv_heads, spare);
      }
    }
  });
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
JAXOPS_HANDLER("paged_kv_cache_write", PagedWrite);

}  // namespace
}  // namespace jaxops
