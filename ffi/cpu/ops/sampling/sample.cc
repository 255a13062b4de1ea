#include "cpu/ops/sampling/survivors.h"

namespace jaxops {
namespace {

// Calls `finish(row, filters, survivors)` for each row.
template <typename Finish>
void ForFilteredRows(const SamplingArgs& args, const Threads& threads, const Finish& finish) {
  threads.ForRanges(args.rows, args.vocabulary, [&](int64_t begin, int64_t end) {
    const Scratch<float> wide(args.vocabulary);
    for (int64_t row = begin; row < end; ++row) {
      const Filters filters = args.FiltersOf(row);
      finish(row, filters, Survivors(LogitsOf(args.logits, row, wide), args.vocabulary, filters));
    }
  });
}

void FilterLogits(Call& call, Threads& threads) {
  const SamplingArgs args = ReadFilterLogitsArgs(call);
  ForFilteredRows(args, threads, [&](int64_t row, const Filters& filters, const Survivors& kept) {
    kept.Write(filters.temperature, args.out.Row<float>(row));
  });
}

void Sample(Call& call, Threads& threads) {
  const SamplingArgs args = ReadSampleArgs(call);
  ForFilteredRows(args, threads, [&](int64_t row, const Filters& filters, const Survivors& kept) {
    *args.out.Row<int32_t>(row) = kept.Draw(*args.uniform.Row<float>(row), filters.draw_scale);
  });
}

JAXOPS_HANDLER("filter_logits", FilterLogits);
JAXOPS_HANDLER("sample", Sample);

}  // namespace
}  // namespace jaxops
