// The logits past a row's first rejection are never read.
#include "common/ops/speculative.h"

#include "cpu/ops/sampling/weights.h"

namespace jaxops {
namespace {

// Returns how many tokens it wrote.
int64_t VerifyRow(const SpeculativeArgs& args, int64_t row, int32_t* tokens) {
  const int64_t vocabulary = args.vocabulary;
  const Scratch<float> wide_target(vocabulary), wide_draft(vocabulary);
  const float* uniform = args.uniform.Row<float>(row);

  for (int64_t place = 0;; ++place) {
    const auto logits_of = [&](const Tensor& logits, float* spare) {
      return AsFloats(logits.Row(row, place * vocabulary), logits.dtype, vocabulary, spare);
    };
    const float* target = logits_of(args.target_logits, wide_target);
    const auto draw = [&](const auto& weights) {
      return Draw(target, vocabulary, uniform[args.drafts], weights);
    };
    const int32_t token = place < args.drafts ? *args.draft_tokens.Row<int32_t>(row, place) : -1;
    tokens[place] = token;
    int64_t drawn = -1;
    if (token >= 0 && token < vocabulary) {
      const Softmax p(target, vocabulary);
      if (args.draft_logits) {
        const float* draft = logits_of(args.draft_logits, wide_draft);
        const Softmax q(draft, vocabulary);
        if (uniform[place] * q.Of(draft + token) < p.Of(target + token)) continue;
        drawn = draw([=](int64_t i, auto lanes) {
          return Max(p(LoadLogits(target + i, lanes)) - q(LoadLogits(draft + i, lanes)), Floats{});
        });
      } else {
        if (uniform[place] < p.Of(target + token)) continue;
        drawn = draw([=](int64_t i, auto lanes) {
          return IndicesFrom(i) == token ? Floats{} : p.weights(LoadLogits(target + i, lanes));
        });
      }
    }
    // The draft has ended, or rounding has left no residual.
    if (drawn < 0) drawn = draw(WeightsOf(target, Weights::Of(target, vocabulary)));
    tokens[place] = std::max<int64_t>(drawn, 0);
    return place + 1;
  }
}

void SpeculativeVerify(Call& call, Threads& threads) {
  const SpeculativeArgs args = ReadSpeculativeArgs(call);
  threads.ForRanges(args.rows, args.target_logits.row_size, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      int32_t* tokens = args.tokens.Row<int32_t>(row);
      const int64_t count = VerifyRow(args, row, tokens);
      std::fill(tokens + count, tokens + args.drafts + 1, -1);
      *args.count.Row<int32_t>(row) = count;
    }
  });
}

JAXOPS_HANDLER("speculative_verify", SpeculativeVerify);

}  // namespace
}  // namespace jaxops
