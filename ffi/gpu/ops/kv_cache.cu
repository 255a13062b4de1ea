// KVCache.append and PagedKVCache.write: a warp for each new key or value.
#include "common/ops/pages.h"
#include "gpu/floats.h"
#include "gpu/kernel.h"

namespace jaxops::gpu {
namespace {

__device__ void StoreVector(Floats from, const Tensor& cache, const Tensor& scales, int64_t row,
                            int64_t slot, int64_t size) {
  if (!scales) {
    const Floats to = FloatsOf(cache, row, slot * size);
    for (int64_t i = Lane(); i < size; i += kWarp) {
      const float x = from[i];
      to.Set(i, fabsf(x) >= OverflowOf(cache.dtype) && fabsf(x) < INFINITY ? NAN : x);
    }
    return;
  }
  uint32_t largest = 0;  // Compared as bits, a NaN beats every number.
  for (int64_t i = Lane(); i < size; i += kWarp) {
    largest = Max(largest, __float_as_uint(from[i]) & INT_MAX);
  }
  const auto scaling = Int8Scaling::For(__uint_as_float(WarpMax(largest)));
  int8_t* codes = cache.Row<int8_t>(row, slot * size);
  for (int64_t i = Lane(); i < size; i += kWarp) {
    codes[i] = scaling.multiplier == 0 ? 0 : __float2int_rn(from[i] * scaling.multiplier);
  }
  if (Lane() == 0) *scales.Row<float>(row, slot) = scaling.scale;
}

// Stores the key, or else the value, that is number `vector` of its row's new ones.
template <typename Args>
__device__ void StoreNew(const Args& args, bool is_key, int64_t row, int64_t vector, int64_t slot) {
  const int64_t size = is_key ? args.key_dim : args.value_dim;
  StoreVector(FloatsOf(is_key ? args.key : args.value, row, vector * size),
              is_key ? args.cached_key : args.cached_value,
              is_key ? args.key_scale : args.value_scale, row, slot, size);
}

__device__ void Commit(const AppendArgs& args, int64_t row, Placement place) {
  *args.filled.Row<int32_t>(row) = place.start + place.count;
  if (place.overflows) *args.overflowed.Row<uint8_t>(row) = 1;
}

__global__ void __launch_bounds__(kMaxThreads)
    StoreTokens(const __grid_constant__ AppendArgs args, uint32_t blocks_per_row) {
  const int64_t row = blockIdx.x / blocks_per_row;
  const Placement place = args.Place(row);
  const int64_t job = int64_t{blockIdx.x % blocks_per_row} * Warps() + Warp(), vector = job / 2;
  if (vector < place.count * args.kv_heads) {
    const int64_t slot =
        vector % args.kv_heads * args.capacity + place.start + vector / args.kv_heads;
    StoreNew(args, job % 2 == 0, row, vector, slot);
  }
  // A decoding step's row is one block, which knows when the old length is no longer needed.
  if (blocks_per_row > 1) return;
  __syncthreads();
  if (threadIdx.x == 0) Commit(args, row, place);
}

__global__ void CommitRows(AppendArgs args) {
  if (const int64_t row = GlobalThread(); row < args.rows) Commit(args, row, args.Place(row));
}

void Append(Call& call, Stream& stream) {
  CopyMovedStates(call, stream);
  const AppendArgs args = ReadAppendArgs(call);
  const int64_t jobs = Max<int64_t>(2 * args.tokens * args.kv_heads, 1);
  const int warps = jobs <= kMaxWarps ? jobs : 8;
  const int64_t blocks_per_row = CeilDiv(jobs, warps);
  Launch(stream, StoreTokens, {args.rows * blocks_per_row, warps * kWarp}, args, blocks_per_row);
  if (blocks_per_row > 1) Launch(stream, CommitRows, {CeilDiv(args.rows, kWarp), kWarp}, args);
}

// `PagedWriteArgs::NoteChannels`, for 32 tokens at a time.
__device__ void NoteChannels(const PagedWriteArgs& args, const PagedSequence& sequence,
                             int64_t kv_head, int64_t word) {
  if (sequence.begin == sequence.end) return;
  const PageTable& table = args.table;
  const int64_t words = args.key_channels.dims[3], first = sequence.Position(sequence.begin);
  uint32_t* noted =
      args.key_channels.Row<uint32_t>(sequence.row, kv_head * table.page_size * words + word);
  const uint32_t* used = args.used_channels.Row<uint32_t>(sequence.row, kv_head * words + word);
  const int64_t before = table.Slot(sequence.pages, first - 1);
  uint32_t bits = first <= 0 ? 0 : before == kNowhere ? ~0u : noted[before * words];
  __syncwarp();  // In a ring, a new token may take that slot.
  for (int64_t token = sequence.begin + Lane(); token - Lane() < sequence.end; token += kWarp) {
    const bool is_real = token < sequence.end;
    const int64_t slot = is_real ? table.Slot(sequence.pages, sequence.Position(token)) : kNowhere;
    bits = Shuffle(bits, kWarp - 1) | (is_real ? used[token * table.kv_heads * words] : 0);
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) bits |= Shuffle(bits, Max(Lane() - step, 0));
    if (slot != kNowhere) noted[slot * words] = bits;
  }
}

constexpr int kWriteWarps = 8;

// A row's first warps each note a word of one sequence's and head's channels, which takes longest.
__global__ void __launch_bounds__(kWriteWarps* kWarp)
    WritePages(const __grid_constant__ PagedWriteArgs args, int64_t notes,
               uint32_t blocks_per_row) {
  const PageTable& table = args.table;
  const int64_t row = blockIdx.x / blocks_per_row;
  const int64_t job = int64_t{blockIdx.x % blocks_per_row} * kWriteWarps + Warp();
  if (job < notes) {
    const int64_t words = args.key_channels.dims[3], head = job / words;
    NoteChannels(args, table.Sequence(row, head / table.kv_heads), head % table.kv_heads,
                 job % words);
    return;
  }
  const int64_t vector = (job - notes) / 2, token = vector / table.kv_heads;
  if (token >= table.tokens) return;
  const PagedSequence sequence = table.Owner(row, token);
  if (sequence.begin == sequence.end) return;
  const int64_t slot = table.Slot(sequence.pages, sequence.Position(token));
  if (slot == kNowhere) return;
  StoreNew(args, (job - notes) % 2 == 0, row, vector,
           slot + vector % table.kv_heads * table.page_size);
}

void Write(Call& call, Stream& stream) {
  CopyMovedStates(call, stream);
  const PagedWriteArgs args = ReadPagedWriteArgs(call);
  const PageTable& table = args.table;
  const int64_t notes = table.sequences * table.kv_heads * args.key_channels.dims[3];
  const int64_t blocks_per_row = CeilDiv(notes + 2 * table.tokens * table.kv_heads, kWriteWarps);
  Launch(stream, WritePages, {args.rows * blocks_per_row, kWriteWarps * kWarp}, args, notes,
         blocks_per_row);
}

JAXOPS_HANDLER("kv_cache_append", Append);
JAXOPS_HANDLER("paged_kv_cache_write", Write);

}  // namespace
}  // namespace jaxops::gpu
