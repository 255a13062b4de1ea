// Exact top-k for CUDA and ROCm. The launches depend on n and k alone.
#include <utility>

#include "common/ops/top_k.h"
#include "gpu/ops/top_k/segments.h"
#include "gpu/ops/top_k/short_rows.h"
#include "gpu/ops/top_k/sort.h"

namespace jaxops::gpu::top_k {
namespace {

template <typename Bits>
Order<Bits> OrderOf(DType dtype, bool largest) {
  constexpr Bits kTop = Order<Bits>::kTop, kAll = ~Bits{0};
  const Bits reverse = largest ? 0 : kAll;
  if (kFloats.Has(dtype)) {
    return {Bits(kTop ^ reverse), Bits(kAll ^ reverse), dtype == DType::kBF16};
  }
  const bool is_signed = (DType::kS8 | DType::kS16 | DType::kS32 | DType::kS64).Has(dtype);
  const Bits flip = (is_signed ? kTop : 0) ^ reverse;
  return {flip, flip};
}

template <typename Bits>
List<Bits> TakeList(Arena& arena, int64_t rows, int width) {
  return {arena.Take<Bits>(rows * width), arena.Take<int>(rows * width), width};
}

// Few winners come from small blocks, whose bounds are tight. Many need large ones, so that each
// step keeps a quarter of a row at most.
int SegmentLength(int n, int k) {
  const int64_t longest = k <= 64 ? kMaxTile / 4 : RoundUp(4 * int64_t{k}, kMaxTile);
  if (n <= (k <= kMaxRanked ? kMaxTile : 2 * longest)) return n;
  return RoundUp(CeilDiv(n, CeilDiv(n, longest)), kItems * kWarp);
}

template <typename Bits>
void SelectUnsorted(List<Bits> in, Tensor lengths, List<Bits> out, int64_t rows, Arena& arena,
                    Stream& stream) {
  while (true) {
    Step<Bits> step = {in, out, lengths, nullptr, out.width, SegmentLength(in.width, out.width)};
    step.segments = CeilDiv(in.width, step.segment);
    if (step.segments > 1) {
      step.out = TakeList<Bits>(arena, rows, step.Winners(in.width));
      if (lengths) step.next_lengths = arena.Take<int>(rows);
    }
    const int threads = Min<int64_t>(RoundUp(CeilDiv(step.segment, kItems), kWarp), kMaxThreads);
    Launch(stream, SelectInBlock<Bits>, {rows * step.segments, threads}, step);
    if (step.segments == 1) return;
    in = step.out;
    lengths.data = reinterpret_cast<char*>(step.next_lengths);
    lengths.map = {};
  }
}

template <typename Bits>
void Sort(List<Bits> in, List<Bits> out, int64_t rows, Arena& arena, Stream& stream) {
  const Grid grid = {rows * CeilDiv(in.width, kFirstRun), kFirstRun};
  List<Bits> runs = TakeList<Bits>(arena, rows, in.width);
  Launch(stream, SortRuns<Bits>, grid, in, runs);
  for (int64_t run = kFirstRun; run < out.width; run *= kFanIn) {
    Launch(stream, MergeRuns<Bits>, grid, runs, run * kFanIn < out.width ? in : out, run);
    std::swap(in, runs);
  }
}

template <typename Bits>
void Select(const TopKArgs& args, Arena& arena, Stream& stream) {
  const Order<Bits> order = OrderOf<Bits>(args.x.dtype, args.largest);
  const List<Bits> in = {reinterpret_cast<Bits*>(args.x.data), nullptr, int(args.n), order};
  const List<Bits> out = {reinterpret_cast<Bits*>(args.values.data),
                          reinterpret_cast<int*>(args.indices.data), int(args.k), order,
                          Bits(WorstBits(args.x.dtype, args.largest))};
  if (args.n <= 8 * kWarp && args.k <= kWarp) {
    const auto kernel = args.n <= 2 * kWarp ? SelectInWarp<Bits, 2> : SelectInWarp<Bits, 8>;
    Launch(stream, kernel, {CeilDiv(args.rows, 8), 8 * kWarp}, in, args.lengths, out, args.rows);
  } else if (args.k <= kMaxRanked || !args.sorted) {
    SelectUnsorted(in, args.lengths, out, args.rows, arena, stream);
  } else {
    const List<Bits> winners = TakeList<Bits>(arena, args.rows, args.k);
    SelectUnsorted(in, args.lengths, winners, args.rows, arena, stream);
    Sort(winners, out, args.rows, arena, stream);
  }
}

void Run(const TopKArgs& args, Arena& arena, Stream& stream) {
  if (args.rows == 0 || args.k == 0) return;
  const int size = SizeOf(args.x.dtype);
  if (size == 1) Select<uint8_t>(args, arena, stream);
  if (size == 2) Select<uint16_t>(args, arena, stream);
  if (size == 4) Select<uint32_t>(args, arena, stream);
  if (size == 8) Select<uint64_t>(args, arena, stream);
}

void TopK(Call& call, Stream& stream) { RunWithScratch(Run, ReadTopKArgs(call), call, stream); }

int64_t TopKScratch(const Sizes& sizes) {
  TopKArgs args = {};
  const int64_t size = sizes.at("itemsize");
  args.x.dtype = size > 4 ? DType::kU64 : size > 2 ? DType::kU32 : DType::kU16;
  args.lengths.present = true;
  args.rows = sizes.at("rows");
  args.n = sizes.at("n");
  args.k = sizes.at("k");
  args.sorted = sizes.at("sorted");
  return ScratchBytes(Run, args);
}

JAXOPS_HANDLER("top_k", TopK);
JAXOPS_SCRATCH("top_k", TopKScratch);

}  // namespace
}  // namespace jaxops::gpu::top_k
