#include "cpu/ops/rope.h"

#include "common/ops/rope.h"

namespace jaxops {
namespace {

void Rope(Call& call, Threads& threads) {
  const RopeArgs args = ReadRopeArgs(call);
  const int64_t turning = 2 * args.pairs, passing = args.width - turning;
  threads.ForRanges(args.rows, args.x.row_size, [&](int64_t begin, int64_t end) {
    const Scratch<float> spare(turning);
    const Scratch<Rotation> table(CeilDiv(turning, kLanes));
    for (int64_t row = begin; row < end; ++row) {
      Tabulate(args.frequencies, row, *args.positions.Row<int32_t>(row), args.interleaved, spare,
               table);
      WithFloat(args.x.dtype, [&]<typename T>(T*) {
        const T* x = args.x.Row<T>(row);
        T* out = args.out.Row<T>(row);
        for (int64_t head = 0; head < args.heads; ++head, x += args.width, out += args.width) {
          (args.interleaved ? TurnNeighbours<T> : TurnHalves<T>)(x, table, args.pairs, out);
          if (passing) std::memcpy(out + turning, x + turning, passing * sizeof(T));
        }
      });
    }
  });
}

JAXOPS_HANDLER("rope", Rope);

}  // namespace
}  // namespace jaxops
