#include "common/ops/mirostat.h"

#include <numbers>
#include <tuple>

#include "cpu/ops/sampling/steps.h"
#include "cpu/ops/sampling/survivors.h"

namespace jaxops {
namespace {

using std::numbers::ln2;

// A logit less the row's maximum, which may be infinite.
double Below(float maximum, float logit) { return logit == maximum ? 0 : double{logit} - maximum; }

// Version 1: the k for which a Zipf law, fitted to the best tokens, has surprise `mu`.
int64_t ZipfCount(const float* logits, int64_t vocabulary, float mu) {
  constexpr int64_t kFittedTokens = 100;
  const int64_t fitted = std::min(kFittedTokens, vocabulary);
  float best[kFittedTokens];
  int32_t tokens[kFittedTokens];
  BestLogits(logits, vocabulary, fitted, best, tokens);
  double products = 0, squares = 0;
  for (int64_t i = 1; i < fitted && Below(best[0], best[i]) >= -FLT_MAX; ++i) {
    const double step = std::log1p(1.0 / i);
    products += step * (Below(best[0], best[i - 1]) - Below(best[0], best[i]));
    squares += step * step;
  }
  const double exponent = products / squares, excess = exponent == 1 ? 1e-9 : exponent - 1;
  const double ratio = excess / -std::expm1(-excess * std::log(vocabulary));
  const double count = std::exp((std::log(ratio) + mu * ln2) / exponent);
  return count > 1 ? std::min<double>(count, vocabulary) : 1;
}

void RunMirostat(Call& call, Threads& threads) {
  const MirostatArgs args = ReadMirostatArgs(call);
  threads.ForRanges(args.rows, args.vocabulary, [&](int64_t begin, int64_t end) {
    const Scratch<float> wide(args.vocabulary);
    for (int64_t row = begin; row < end; ++row) {
      const Mirostat own = {static_cast<int>(args.version), *args.tau.Row<float>(row),
                            *args.eta.Row<float>(row)};
      std::tie(*args.token.Row<int32_t>(row), *args.next_mu.Row<float>(row)) =
          own.Draw(LogitsOf(args.logits, row, wide), args.vocabulary, *args.mu.Row<float>(row),
                   *args.uniform.Row<float>(row));
    }
  });
}

JAXOPS_HANDLER("mirostat", RunMirostat);

}  // namespace

std::pair<int32_t, float> Mirostat::Draw(const float* logits, int64_t vocabulary, float mu,
                                         float uniform) const {
  // Version 2 keeps the weights whose logarithm reaches this, or else only the best token.
  const float least = version == 2 ? std::log(Softmax(logits, vocabulary).total) - mu * ln2 : 0;
  const int64_t top_k = version == 1 ? ZipfCount(logits, vocabulary, mu)
                        : least <= 0 ? vocabulary
                                     : 1;
  Survivors kept(logits, vocabulary, top_k);
  if (version == 2 && least <= 0) kept.KeepAtLeast(least);

  const int32_t token = kept.Draw(uniform);
  const Softmax softmax(kept.logits(), kept.count());
  const double surprise =
      kept.count() ? (std::log(softmax.total) - Below(softmax.weights.maximum, logits[token])) / ln2
                   : 0;
  return {token, mu - eta * (surprise - tau)};
}

}  // namespace jaxops
