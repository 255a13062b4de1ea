#include "common/ops/guidance.h"

#include "cpu/ops/sampling/steps.h"
#include "cpu/ops/sampling/weights.h"

namespace jaxops {
namespace {

// `f(i, lanes)` gives the log-softmax of `logits` from i on.
auto LogSoftmax(const float* logits, int64_t count) {
  const Softmax softmax(logits, count);
  return [=, log_total = std::log(softmax.total)](int64_t i, auto lanes) {
    return softmax.weights.Logarithms(LoadLogits(logits + i, lanes)) - log_total;
  };
}

}  // namespace

void Guide(const float* logits, const float* guidance, int64_t count, float scale, float* out) {
  const auto conditional = LogSoftmax(logits, count), unconditional = LogSoftmax(guidance, count);
  ForEachVector(count, [&](int64_t i, auto lanes) {
    const Floats c = conditional(i, lanes), u = unconditional(i, lanes);
    // Starting from the nearer end keeps scales 0 and 1 exact, however far away the other end is.
    const Floats guided = scale < 0.5f ? u + scale * (c - u) : c + (scale - 1) * (c - u);
    Store(Min(c, u) > -kInfinity ? guided : c, out + i, lanes);
  });
}

namespace {

void ApplyGuidance(Call& call, Threads& threads) {
  const GuidanceArgs args = ReadGuidanceArgs(call);
  threads.ForRanges(args.rows, args.vocabulary, [&](int64_t begin, int64_t end) {
    const Scratch<float> wide(args.vocabulary), wide_guidance(args.vocabulary);
    for (int64_t row = begin; row < end; ++row) {
      Guide(LogitsOf(args.logits, row, wide), LogitsOf(args.guidance_logits, row, wide_guidance),
            args.vocabulary, args.ScaleOf(row), args.out.Row<float>(row));
    }
  });
}

JAXOPS_HANDLER("apply_guidance", ApplyGuidance);

}  // namespace
}  // namespace jaxops
