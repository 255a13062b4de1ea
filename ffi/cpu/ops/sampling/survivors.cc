#include "cpu/ops/sampling/survivors.h"

#include <tuple>

#include "cpu/ops/select/selector.h"

namespace jaxops {
namespace {

// Maps a float's bits to an integer of the same order, and back.
JAXOPS_INLINE Ints FlipNegatives(Ints bits) { return bits ^ ((bits >> 31) & INT32_MAX); }

struct LogitsRow {
  static constexpr int64_t kStep = kLanes;
  const float* logits;

  template <typename Lanes>
  JAXOPS_INLINE Ints Keys(int64_t i, Lanes lanes) const {
    return FlipNegatives((Ints)LoadLogits(logits + i, lanes));
  }

  JAXOPS_INLINE Ints Maxima(int64_t first, int64_t steps) const {
    const Floats best = MaxOver(steps, Splat(-kInfinity),
                                [&](int64_t step) { return Load(logits + first + step * kStep); });
    return FlipNegatives((Ints)(best + 0.0f));
  }
};

// Where a filter stops: it keeps the higher scores, and this one until `missing` weight is made up.
struct Cut {
  float score;
  double missing;
};

// Quickselect by weight, in place. The weights are positive, and there is at least one.
Cut SelectCut(float* scores, float* weights, int64_t count, double missing) {
  for (Pivots pivots;;) {
    const Floats pivot = Splat(pivots.MedianOfThree(scores, count));
    double above = 0, tied = 0;
    for (int64_t first = 0; first < count; first += kSumBlock) {
      Floats block_above = {}, block_tied = {};
      ForEachVector(std::min(kSumBlock, count - first), [&](int64_t i, auto lanes) {
        const Floats score = Load(scores + first + i);
        const Floats weight = Padded(Load(weights + first + i), 0.0f, lanes);
        block_above += score > pivot ? weight : Floats{};
        block_tied += score == pivot ? weight : Floats{};
      });
      above += Sum(block_above);
      tied += Sum(block_tied);
    }
    const bool higher = above >= missing;
    if (!higher && above + tied >= missing) return {pivot[0], missing - above};
    if (!higher) missing -= above + tied;

    int64_t kept = 0;
    ForEachVector(count, [&](int64_t i, auto lanes) {
      const Floats score = Load(scores + i), weight = Load(weights + i);
      const uint32_t side = higher ? GreaterBits(score, pivot) : GreaterBits(pivot, score);
      Append(score, side & BitsOf(lanes), scores + kept);
      kept += Append(weight, side & BitsOf(lanes), weights + kept);
    });
    if (kept == 0) return {pivot[0], kInfinity};  // Rounding left the target just out of reach.
    count = kept;
  }
}

// Two scores that nearly always enclose the cut, below which lies about `excess` of the weight.
std::pair<float, float> GuessBounds(const float* scores, const float* weights, int64_t count,
                                    double excess) {
  constexpr int kSamples = 256, kMargin = 22;
  std::pair<float, float> samples[kSamples];
  Pivots pivots;
  for (auto& sample : samples) {
    const int64_t place = pivots.Place(count);
    sample = {scores[place], weights[place]};
  }
  std::ranges::sort(samples, {}, [](auto sample) { return sample.first; });
  int rank = 0;
  for (double left = excess * kSamples / count; rank < kSamples; ++rank) {
    if ((left -= samples[rank].second) < 0) break;
  }
  return {rank >= kMargin ? samples[rank - kMargin].first : -kInfinity,
          rank + kMargin < kSamples ? samples[rank + kMargin].first : kInfinity};
}

// As SelectCut, but a long list is first narrowed in one pass. Its weight is at most `total`.
Cut FindCut(float* scores, float* weights, int64_t count, double missing, double total) {
  constexpr int64_t kMinSampled = 8192;
  if (count < kMinSampled) return SelectCut(scores, weights, count, missing);
  float low, high;  // Before clang 16, a lambda cannot capture a structured binding.
  std::tie(low, high) = GuessBounds(scores, weights, count, total - missing);
  const Scratch<float> near_score_list(count + kSlack), near_weight_list(count + kSlack);
  float *const near_scores = near_score_list, *const near_weights = near_weight_list;
  int64_t near = 0;
  // SumOver skips no block, since no weight is -inf.
  const double above = SumOver(weights, count, [&](int64_t i, auto lanes) {
    const Floats score = Load(scores + i), weight = Padded(Load(weights + i), 0.0f, lanes);
    const uint32_t outside = GreaterBits(score, Splat(high)) | GreaterBits(Splat(low), score);
    Append(score, ~outside & BitsOf(lanes), near_scores + near);
    near += Append(weight, ~outside & BitsOf(lanes), near_weights + near);
    return score > high ? weight : Floats{};
  });
  const double between = SumOver(near_weights, near, [&](int64_t i, auto lanes) {
    return Padded(Load(near_weights + i), 0.0f, lanes);
  });
  return above < missing && missing <= above + between && near < count / 2
             ? FindCut(near_scores, near_weights, near, missing - above, between)
             : SelectCut(scores, weights, count, missing);
}

}  // namespace

Survivors::Survivors(const float* row, int64_t vocabulary, int64_t top_k, float scale)
    : vocabulary_(vocabulary),
      kept_logits_(vocabulary + kSlack),
      kept_tokens_(vocabulary + kSlack),
      logits_(row),
      count_(vocabulary) {
  if (top_k < vocabulary) KeepBest(top_k);
  weights_ = {LargestLogit(logits_, count_), scale};
  if (weights_.maximum == -kInfinity) count_ = 0;
}

Survivors::Survivors(const float* row, int64_t vocabulary, const Filters& filters)
    : Survivors(row, vocabulary, filters.top_k, filters.filter_scale) {
  if (count_ <= 1) return;
  if (filters.typical_p < 1) KeepTypical(filters.typical_p);
  if (filters.top_p < 1) KeepLeading(filters.top_p, true, [](Floats logits) { return logits; });
  if (filters.min_p > 0) KeepAtLeast(std::log(filters.min_p));
}

template <typename Kept>
void Survivors::Keep(const Kept& kept) {
  const float* const logits = logits_;
  const int32_t* const tokens = tokens_;
  float* const kept_logits = kept_logits_;
  int32_t* const kept_tokens = kept_tokens_;
  int64_t count = 0;
  ForEachVector(count_, [&](int64_t i, auto lanes) {
    const Floats x = LoadLogits(logits + i, lanes);
    const Ints token = tokens ? LoadBits<Ints>(tokens + i) : IndicesFrom(i);
    const uint32_t bits = kept(x, lanes) & BitsOf(lanes);
    Append(x, bits, kept_logits + count);
    count += Append(token, bits, kept_tokens + count);
  });
  logits_ = kept_logits;
  tokens_ = kept_tokens;
  count_ = count;
}

void Survivors::KeepBest(int64_t k) {
  Selector selector(count_);
  selector.Scan(LogitsRow{logits_}, count_, k);
  selector.Keep(k);
  for (int64_t i = 0; i < k; i += kLanes) {
    StoreBits(FlipNegatives(LoadBits<Ints>(selector.keys() + i)), kept_logits_ + i);
  }
  std::copy_n(selector.indices(), k, kept_tokens_.data());
  logits_ = kept_logits_;
  tokens_ = kept_tokens_;
  count_ = k;
}

template <typename Score>
void Survivors::KeepLeading(float share, bool score_is_weight, const Score& score) {
  const Scratch<float> score_list(count_ + kSlack), weight_list(count_ + kSlack);
  float *const scores = score_list, *const weights = weight_list;
  const float* const logits = logits_;
  const Weights weigh = weights_;

  // Tokens this light weigh less, all together, than what is dropped, since the total is 1 or more.
  // That leaves few of a peaked row.
  const Floats light = Splat(score_is_weight ? (1 - std::max(share, 0.0f)) / 2 / count_ : 0.0f);
  int64_t candidates = 0;
  double total = 0;
  for (int64_t first = 0; first < count_; first += kSumBlock) {
    // Two passes, since the processor overlaps short chains better than one long one.
    float block[kSumBlock];
    const float sum = BlockSum(logits, first, count_, [&](int64_t i, auto lanes) {
      const Floats weight = weigh(LoadLogits(logits + i, lanes));
      Store(weight, block + (i - first));
      return weight;
    });
    if (sum == 0) continue;
    total += sum;
    ForEachVector(std::min(kSumBlock, count_ - first), [&](int64_t i, auto lanes) {
      const Floats weight = Load(block + i);
      const uint32_t bits = GreaterBits(weight, light);
      Append(score(LoadLogits(logits + first + i, lanes)), bits, scores + candidates);
      candidates += Append(weight, bits, weights + candidates);
    });
  }

  const Cut cut =
      FindCut(scores, weights, candidates, std::max<double>(share * total, FLT_MIN), total);
  const Floats last = Splat(cut.score);
  double missing = cut.missing;
  Keep([&](Floats x, auto lanes) {
    uint32_t bits = GreaterBits(score(x), last);
    uint32_t tied = ~(bits | GreaterBits(last, score(x))) & BitsOf(lanes);
    if (!tied || missing <= 0) [[likely]]
      return bits;
    const Floats weight = weigh(x);
    if (const float all = Sum(score(x) == last ? weight : Floats{}); all < missing) {
      missing -= all;
      return bits | tied;
    }
    for (; tied && missing > 0; tied &= tied - 1) {
      bits |= tied & -tied;
      missing -= weight[__builtin_ctz(tied)];
    }
    return bits;
  });
}

// A token's surprise less the entropy is the mean logarithm of the weights less its own.
void Survivors::KeepTypical(float share) {
  const float* const logits = logits_;
  const Weights weigh = weights_;
  const double weighted = SumOver(logits, count_, [=](int64_t i, auto lanes) {
    const Floats x = LoadLogits(logits + i, lanes), weight = weigh(x);
    return weight > 0 ? weight * weigh.Logarithms(x) : Floats{};
  });
  const float mean = weighted / SumOver(logits, count_, WeightsOf(logits, weigh));
  KeepLeading(share, false, [=](Floats x) { return -Abs(weigh.Logarithms(x) - mean); });
  weights_.maximum = LargestLogit(logits_, count_);
}

void Survivors::KeepAtLeast(float logarithm) {
  Keep([weigh = weights_, least = Splat(logarithm)](Floats x, auto) {
    return ~GreaterBits(least, weigh.Logarithms(x));
  });
}

int32_t Survivors::Draw(float uniform, float scale) const {
  if (count_ == 0) return 0;
  const int64_t place =
      jaxops::Draw(logits_, count_, uniform, WeightsOf(logits_, {weights_.maximum, scale}));
  return tokens_ ? tokens_[place] : place;
}

void Survivors::Write(float temperature, float* out) const {
  const float* const logits = logits_;
  const int32_t* const tokens = tokens_;
  if (count_ < vocabulary_) {
    ForEachVector(vocabulary_,
                  [=](int64_t i, auto lanes) { Store(Splat(-kInfinity), out + i, lanes); });
  }
  ForEachVector(count_, [=](int64_t i, auto lanes) {
    const Floats scaled = LoadLogits(logits + i, lanes) / temperature;
    if (!tokens) return Store(scaled, out + i, lanes);
    for (int lane = 0; lane < lanes.count; ++lane) out[tokens[i + lane]] = scaled[lane];
  });
}

void BestLogits(const float* row, int64_t vocabulary, int64_t k, float* out, int32_t* tokens) {
  Selector selector(vocabulary);
  selector.Scan(LogitsRow{row}, vocabulary, k);
  std::copy_n(selector.Sorted(k), k, tokens);
  for (int64_t i = 0; i < k; ++i) out[i] = Max(row[tokens[i]], -kInfinity);
}

}  // namespace jaxops
