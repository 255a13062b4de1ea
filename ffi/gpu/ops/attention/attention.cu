// Attention, plain or paged, split over the keys when there are too few queries to fill the GPU.
#include "gpu/ops/attention/scalar.h"
#include "gpu/ops/attention/tiles.h"

namespace jaxops::gpu::attention {
namespace {

bool FitsTiles(const AttentionArgs& args) {
  const auto fits = [](int64_t dim) { return dim > 0 && dim <= 128 && dim % 8 == 0; };
  return args.key.dtype == args.value.dtype && args.key.dtype != DType::kF32 &&
         fits(args.key_dim) && fits(args.value_dim) && args.queries * args.heads <= INT_MAX / 128;
}

// Scratch is sized while tracing, when it is not known which GPU will run the call. So it has room
// for the splits of any GPU, and a larger one than this counts as this large.
constexpr int kMaxMultiprocessors = 256;

// Splits `blocks` until they fill one wave, or if that leaves too much of it empty, several.
Partials Split(const AttentionArgs& args, int64_t blocks, int blocks_each, Arena& arena,
               const Stream& stream) {
  constexpr int kWaves = 4;
  const int64_t candidates = args.indices ? args.indices.dims[1] : args.capacity;
  const auto splits_for = [&](int multiprocessors) {
    const int64_t wave = multiprocessors * blocks_each;
    const int64_t wanted = (wave >= kWaves * blocks ? wave : kWaves * wave) / blocks;
    return int(Max<int64_t>(Min(wanted, candidates / 128), 1));
  };
  // Of the GPUs that take several waves, the largest splits most.
  const int with_several = Min<int64_t>((kWaves * blocks - 1) / blocks_each, kMaxMultiprocessors);
  const int most = Max(splits_for(with_several), splits_for(kMaxMultiprocessors));
  const int64_t count = most > 1 ? args.rows * args.queries * args.heads * most : 0;
  return {stream.rehearsal ? most : splits_for(Min(Multiprocessors(), kMaxMultiprocessors)),
          arena.Take<Softmax>(count), arena.Take<float>(count * args.value_dim),
          arena.Take<bool>(count / most)};
}

template <typename T>
auto TileKernel(const AttentionArgs& args) {
  return Max(args.key_dim, args.value_dim) <= 64 ? AttendTiles<T, 64> : AttendTiles<T, 128>;
}

void Run(const AttentionArgs& args, Arena& arena, Stream& stream) {
  const int64_t queries = args.rows * args.queries * args.heads;
  if (queries == 0) return;
  Require(Max(args.key_dim, args.value_dim) <= INT_MAX / 2 && args.heads <= INT_MAX &&
              args.indices.dims[1] <= INT_MAX && args.table.sequences <= INT_MAX / 16,
          "a dimension is too large");
  // A residual is due even if the values have no channels.
  const int64_t channels = Max<int64_t>(args.value_dim, 1);
  Partials partials;
  if (FitsTiles(args)) {
    const Tiling tiling(args);
    const int64_t blocks = args.rows * args.kv_heads * tiling.tiles;
    partials =
        Split(args, args.rows * args.kv_heads * tiling.busy_tiles, kTileBlocksEach, arena, stream);
    const auto kernel = args.key.dtype == DType::kS8    ? TileKernel<int8_t>(args)
                        : args.key.dtype == DType::kF16 ? TileKernel<Half>(args)
                                                        : TileKernel<BFloat16>(args);
    Launch(stream, kernel, {blocks * partials.splits, kTileWarps * kWarp}, args, partials, tiling);
  } else {
    const int64_t slabs = CeilDiv(channels, kScalarSlab);
    const int64_t blocks = CeilDiv(queries, kScalarWarps) * slabs;
    partials = Split(args, blocks, kScalarBlocksEach, arena, stream);
    Launch(stream, AttendScalar, {blocks * partials.splits, kScalarWarps * kWarp}, args, partials,
           slabs);
  }
  if (partials.splits == 1) return;
  const int64_t slabs = CeilDiv(channels, kWarp);
  Launch(stream, MergeSplits, {queries * slabs, kMergeWarps * kWarp}, args, partials, slabs);
}

void Attention(Call& call, Stream& stream) {
  RunWithScratch(Run, ReadAttentionArgs(call), call, stream);
}

void PagedAttention(Call& call, Stream& stream) {
  RunWithScratch(Run, ReadPagedAttentionArgs(call), call, stream);
}

AttentionArgs ArgsOf(const Sizes& sizes) {
  AttentionArgs args = {};
  args.rows = sizes.at("rows");
  args.queries = sizes.at("queries");
  args.heads = sizes.at("heads");
  args.kv_heads = sizes.at("kv_heads");
  args.group = args.heads / args.kv_heads;
  args.key_dim = sizes.at("key_dim");
  args.value_dim = sizes.at("value_dim");
  args.indices.present = sizes.at("sparse");
  args.indices.dims[1] = args.capacity = sizes.at("candidates");
  args.key.dtype = args.value.dtype = sizes.at("narrow") ? DType::kF16 : DType::kF32;
  return args;
}

int64_t AttentionScratch(const Sizes& sizes) { return ScratchBytes(Run, ArgsOf(sizes)); }

int64_t PagedAttentionScratch(const Sizes& sizes) {
  AttentionArgs args = ArgsOf(sizes);
  args.table.page_indices.present = true;
  args.table.sequences = sizes.at("sequences");
  return ScratchBytes(Run, args);
}

JAXOPS_HANDLER("attention", Attention);
JAXOPS_SCRATCH("attention", AttentionScratch);
JAXOPS_HANDLER("paged_attention", PagedAttention);
JAXOPS_SCRATCH("paged_attention", PagedAttentionScratch);

}  // namespace
}  // namespace jaxops::gpu::attention
