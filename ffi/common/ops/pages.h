// Where the tokens of packed sequences lie in a pool of pages, and the arguments of
// `PagedKVCache.write`. jaxops/_ops/pages.py says the same for the references.
//
// Whatever the integers are, every token and slot given out here is in range. The methods read the
// operands, so on a GPU they are for device code.
#pragma once

#include "common/ops/kv_cache.h"

namespace jaxops {

// The slot of a token whose page is outside the pool, or outside the table.
constexpr int64_t kNowhere = -1;

struct PagedSequence {
  int64_t row;
  int64_t begin, end;    // Its new tokens, among those of its row.
  int64_t length;        // Of all its tokens, of which the new ones are the last.
  const int32_t* pages;  // Its line of the table.

  // Negative if `length` is too short to count this new token.
  JAXOPS_HOST_DEVICE int64_t Position(int64_t token) const { return length - end + token; }
};

struct PageTable {
  int64_t tokens, sequences;  // In each row.
  int64_t capacity;           // The positions that a line of the table has pages for.
  int64_t pages, kv_heads, page_size;
  Tensor page_indices;  // int32 [sequences, any]
  Tensor kv_lengths;    // int32 [sequences]
  Tensor cu_seqlens;    // int32 [sequences + 1]. Where it decreases, sequences share tokens.

  JAXOPS_HOST_DEVICE explicit operator bool() const { return page_indices.present; }

  // Where sequence `index` begins, for an index up to `sequences`.
  JAXOPS_HOST_DEVICE int64_t Bound(int64_t row, int64_t index) const {
    return Clamp(*cu_seqlens.Row<int32_t>(row, index), 0, tokens);
  }

  JAXOPS_HOST_DEVICE PagedSequence Sequence(int64_t row, int64_t index) const {
    const int64_t begin = Bound(row, index);
    return {row, begin, Clamp(Bound(row, index + 1), begin, tokens),
            Clamp(*kv_lengths.Row<int32_t>(row, index), 0, INT32_MAX),
            page_indices.Row<int32_t>(row, index * page_indices.dims[1])};
  }

  // The sequence that has this new token, or for padding one with no tokens at all.
  JAXOPS_HOST_DEVICE PagedSequence Owner(int64_t row, int64_t token) const {
    const int32_t* bounds = cu_seqlens.Row<int32_t>(row);
    int64_t low = 0, high = sequences;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (bounds[middle] <= token ? low : high) = middle;
    }
    const bool owned = low < high && bounds[low] <= token && token < bounds[high];
    return owned ? Sequence(row, low) : PagedSequence{row, 0, 0, 0, nullptr};
  }

  // A slot counts the vectors of the pool [pages, kv_heads, page_size], and is that of KV head 0.
  // Each further head's is `page_size` more. All fit int32.
  JAXOPS_HOST_DEVICE int64_t FirstSlot(int32_t page) const {
    return page >= 0 && page < pages ? page * kv_heads * page_size : kNowhere;
  }
  JAXOPS_HOST_DEVICE int64_t Slot(const int32_t* line, int64_t position) const {
    if (position < 0 || position >= capacity) return kNowhere;
    const uint32_t index = uint32_t(position) / uint32_t(page_size);
    const int64_t first = FirstSlot(line[index]);
    return first == kNowhere ? kNowhere : first + position - index * page_size;
  }
};

// For `tokens` new ones, and a `pool` that starts with [pages, kv_heads, page_size].
inline PageTable ReadPageTable(Call& call, int64_t tokens, const Tensor& pool) {
  PageTable table{};
  table.tokens = tokens;
  table.pages = pool.dims[0];
  table.kv_heads = pool.dims[1];
  table.page_size = pool.dims[2];
  Require(table.page_size > 0 && table.page_size <= INT32_MAX, "the page size is out of range");
  Require(table.pages * table.kv_heads <= INT32_MAX / table.page_size, "the pool is too large");
  table.page_indices = call.Shared("page_indices", DType::kS32, {kAny, kAny});
  table.sequences = table.page_indices.dims[0];
  const int64_t columns = Clamp(table.page_indices.dims[1], 0, INT32_MAX);
  table.capacity = Clamp(columns * table.page_size, 0, INT32_MAX);
  table.kv_lengths = call.Shared("kv_lengths", DType::kS32, {table.sequences});
  table.cu_seqlens = call.Shared("cu_seqlens", DType::kS32, {table.sequences + 1});
  return table;
}

// The first five tensors are the pool, which is updated in place.
struct PagedWriteArgs {
  int64_t rows, key_dim, value_dim;
  PageTable table;

  Tensor cached_key, cached_value;  // [pages, kv_heads, page_size, dim], of one dtype.
  Tensor key_scale, value_scale;    // float32 [pages, kv_heads, page_size], exactly with int8.
  // With int8, uint32 [pages, kv_heads, page_size, words]: a bit for each channel that a token's
  // key uses, or that of a token before it in its sequence.
  Tensor key_channels;
  Tensor key, value;     // [tokens, kv_heads, dim], of any float dtypes.
  Tensor used_channels;  // With int8, uint32 [tokens, kv_heads, words]: each new key's own bits.

  // Brings one word of one head's `key_channels` up to date for a sequence's new tokens.
  JAXOPS_HOST_DEVICE void NoteChannels(const PagedSequence& sequence, int64_t kv_head,
                                       int64_t word) const {
    if (sequence.begin == sequence.end) return;
    const int64_t words = key_channels.dims[3], first = sequence.Position(sequence.begin);
    uint32_t* pool = key_channels.Row<uint32_t>(sequence.row);
    const uint32_t* used = used_channels.Row<uint32_t>(sequence.row);
    const auto noted = [&](int64_t slot) -> uint32_t& {
      return pool[(slot + kv_head * table.page_size) * words + word];
    };
    const int64_t before = table.Slot(sequence.pages, first - 1);
    uint32_t bits = first <= 0 ? 0 : before == kNowhere ? ~0u : noted(before);
    for (int64_t token = sequence.begin; token < sequence.end; ++token) {
      bits |= used[(token * table.kv_heads + kv_head) * words + word];
      const int64_t slot = table.Slot(sequence.pages, sequence.Position(token));
      if (slot != kNowhere) noted(slot) = bits;
    }
  }
};

inline PagedWriteArgs ReadPagedWriteArgs(Call& call) {
  PagedWriteArgs args{};
  const auto state = [&](std::string_view name, DTypes dtypes, Core core) {
    return call.AliasedOutput(call.Input(name, dtypes, core));
  };
  args.cached_key = state("cached_key", kCacheDTypes, {kAny, kAny, kAny, kAny});
  args.rows = call.rows();
  const int64_t pages = args.cached_key.dims[0], kv_heads = args.cached_key.dims[1];
  const int64_t page_size = args.cached_key.dims[2];
  args.key_dim = args.cached_key.dims[3];
  args.cached_value =
      state("cached_value", args.cached_key.dtype, {pages, kv_heads, page_size, kAny});
  NameBFloat16(args.cached_key, args.cached_value);
  args.value_dim = args.cached_value.dims[3];
  args.key = call.Input("key", kFloats, {kAny, kv_heads, args.key_dim});
  const int64_t tokens = args.key.dims[0];
  args.value = call.Input("value", kFloats, {tokens, kv_heads, args.value_dim});
  if (args.cached_key.dtype == DType::kS8) {
    const int64_t words = CeilDiv(args.key_dim, 32);
    args.key_scale = state("key_scale", DType::kF32, {pages, kv_heads, page_size});
    args.value_scale = state("value_scale", DType::kF32, {pages, kv_heads, page_size});
    args.key_channels = state("key_channels", DType::kU32, {pages, kv_heads, page_size, words});
    args.used_channels = call.Input("used_channels", DType::kU32, {tokens, kv_heads, words});
  }
  args.table = ReadPageTable(call, tokens, args.cached_key);
  return args;
}

}  // namespace jaxops
