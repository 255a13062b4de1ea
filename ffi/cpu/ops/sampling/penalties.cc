#include "common/registry.h"
#include "cpu/ops/sampling/steps.h"
#include "cpu/threads.h"

namespace jaxops {
namespace {

void ApplyPenalties(Call& call, Threads& threads) {
  const PenaltiesArgs args = ReadPenaltiesArgs(call);
  threads.ForRanges(args.rows, 4 * args.length, [&](int64_t begin, int64_t end) {
    const Scratch<int32_t> counts(args.vocabulary);
    for (int64_t row = begin; row < end; ++row) {
      Penalise(args.PenaltiesOf(row), args.history.Row<int32_t>(row), args.length, args.vocabulary,
               counts, args.logits.Row<float>(row));
    }
  });
}

JAXOPS_HANDLER("apply_penalties", ApplyPenalties);

}  // namespace
}  // namespace jaxops
