// Works in place and touches only the tokens of the history, so the vocabulary's size is no cost.
#include "common/ops/penalties.h"

#include <utility>

#include "common/registry.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"

namespace jaxops {
namespace {

void ApplyPenalties(Call& call, Threads& threads) {
  const PenaltiesArgs args = ReadPenaltiesArgs(call);
  threads.ForRanges(args.rows, 4 * args.length, [&](int64_t begin, int64_t end) {
    const Scratch<int32_t> counts(args.vocabulary);
    for (int64_t row = begin; row < end; ++row) {
      const int32_t* history = args.history.Row<int32_t>(row);
      const auto for_tokens = [&](const auto& visit) {
        for (int64_t i = 0; i < args.length; ++i) {
          if (history[i] >= 0 && history[i] < args.vocabulary) visit(history[i]);
        }
      };
      float* logits = args.logits.Row<float>(row);
      const Penalties penalties = args.PenaltiesOf(row);
      for_tokens([&](int32_t token) { counts[token] = 0; });
      for_tokens([&](int32_t token) { ++counts[token]; });
      for_tokens([&](int32_t token) {
        const int32_t count = std::exchange(counts[token], 0);
        if (count) logits[token] = penalties.Apply(logits[token], count);
      });
    }
  });
}

JAXOPS_HANDLER("apply_penalties", ApplyPenalties);

}  // namespace
}  // namespace jaxops
