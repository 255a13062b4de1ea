// Deals the queries of one KV head, counted by token and then by head, into tiles.
#pragma once

#include "gpu/ops/attention/keys.h"

namespace jaxops::gpu::attention {

constexpr int kTileQueries = 8;

// Queries that read the same keys.
struct Tile {
  AttentionSequence sequence;
  uint32_t first;
  int count;  // There may be none.
};

// Queries are cut into runs that read the same keys, and those into tiles. A run is a row, or with
// `kv_indices` a token, or with pages a sequence or the padding at either end.
class Tiling {
 public:
  explicit Tiling(const AttentionArgs& args)
      : run_(args.indices ? args.group : args.group * args.queries),
        tiles_per_run_(CeilDiv(run_, kTileQueries)) {
    tiles = busy_tiles = tiles_per_run_ * (args.indices ? args.queries : 1);
    if (!args.table) return;
    // The sequences' bounds are not known yet, so there are tiles to spare: one for each run, or
    // if that makes fewer, whole tiles for each token.
    const int64_t per_token = CeilDiv(args.group, kTileQueries);
    const int64_t by_run = run_ / kTileQueries + args.table.sequences + 2;
    spare_ = by_run < per_token * args.queries;
    token_pitch_ = spare_ ? args.group : per_token * kTileQueries;
    tiles = Min(by_run, per_token * args.queries);
    busy_tiles = Max<int64_t>(busy_tiles, per_token * Min(args.table.sequences, args.queries));
  }

  __device__ Tile At(const AttentionArgs& args, uint32_t row, uint32_t tile) const {
    if (args.table) return Packed(args, row, tile);
    const uint32_t in_run = tile % tiles_per_run_ * kTileQueries;
    return {args.Sequence(row, 0), tile / tiles_per_run_ * run_ + in_run,
            Min<int>(kTileQueries, run_ - in_run)};
  }

  uint32_t tiles, busy_tiles;  // In each row; the second is an estimate.

 private:
  __device__ Tile Packed(const AttentionArgs& args, uint32_t row, uint32_t tile) const {
    const int32_t* bounds = args.table.cu_seqlens.Row<int32_t>(row);
    const auto first_tile = [&](uint32_t run, uint32_t token) {
      return token * token_pitch_ / kTileQueries + run * spare_;
    };
    // The last run that starts by this tile. Run i + 1 is sequence i, and it has [begin, end).
    uint32_t low = 0, high = args.table.sequences + 2, begin = 0, end = args.queries;
    while (high - low > 1) {
      const uint32_t middle = (low + high) / 2;
      const uint32_t bound = Clamp(bounds[middle - 1], begin, end);
      const bool has_started = first_tile(middle, bound) <= tile;
      (has_started ? low : high) = middle;
      (has_started ? begin : end) = bound;
    }
    const uint32_t group = args.group;
    const uint32_t first = begin * group + (tile - first_tile(low, begin)) * kTileQueries;
    Tile found = {{}, first, Min<int>(kTileQueries, end * group - first)};
    if (low > 0 && low <= args.table.sequences) found.sequence = args.Sequence(row, low - 1);
    return found;
  }

  uint32_t run_, tiles_per_run_, token_pitch_ = 0, spare_ = 0;
};

}  // namespace jaxops::gpu::attention
