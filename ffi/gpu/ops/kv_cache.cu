// KVCache.append: a warp for each new key or value.
#include "common/ops/kv_cache.h"
#include "gpu/floats.h"
#include "gpu/kernel.h"

namespace jaxops::gpu {
namespace {

__device__ void StoreVector(Floats from, const Tensor& cache, const Tensor& scales, int64_t row,
                            int64_t slot) {
  const int64_t size = cache.dims[2];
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

__device__ void Commit(const AppendArgs& args, int64_t row, Placement place) {
  *args.filled.Row<int32_t>(row) = place.start + place.count;
  if (place.overflows) *args.overflowed.Row<uint8_t>(row) = 1;
}

__global__ void __launch_bounds__(kMaxThreads)
    StoreTokens(AppendArgs args, uint32_t blocks_per_row) {
  const int64_t row = blockIdx.x / blocks_per_row;
  const Placement place = args.Place(row);
  const int64_t job = int64_t{blockIdx.x % blocks_per_row} * Warps() + Warp(), vector = job / 2;
  if (vector < place.count * args.kv_heads) {
    const int64_t slot =
        vector % args.kv_heads * args.capacity + place.start + vector / args.kv_heads;
    if (job % 2 == 0) {
      StoreVector(FloatsOf(args.key, row, vector * args.key_dim), args.cached_key, args.key_scale,
                  row, slot);
    } else {
      StoreVector(FloatsOf(args.value, row, vector * args.value_dim), args.cached_value,
                  args.value_scale, row, slot);
    }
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

JAXOPS_HANDLER("kv_cache_append", Append);

}  // namespace
}  // namespace jaxops::gpu
