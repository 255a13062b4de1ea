// The tokens of a row that are still in play, in the order of their indices. Each filter shortens
// the list, so the next one has less to do. Nothing is sorted.
#pragma once

#include "common/ops/sampling.h"
#include "cpu/ops/sampling/weights.h"

namespace jaxops {

class Survivors {
 public:
  // Starts with the `top_k` best of the row. The filters weigh tokens at `scale`.
  Survivors(const float* row, int64_t vocabulary, int64_t top_k, float scale = 1);
  // Starts with those that pass `filters`.
  Survivors(const float* row, int64_t vocabulary, const Filters& filters);

  // Keeps the tokens whose weight has at least this logarithm, which is 0 for the best.
  void KeepAtLeast(float logarithm);

  // Draws with weights at `scale`, and gives token 0 if there is no survivor.
  int32_t Draw(float uniform, float scale = 1) const;
  // Writes the whole row: the survivors over `temperature`, and -inf.
  void Write(float temperature, float* out) const;

  // The survivors' logits, which may be NaN or -inf. There are none if all of them are.
  const float* logits() const { return logits_; }
  int64_t count() const { return count_; }

 private:
  void KeepBest(int64_t k);
  void KeepTypical(float share);
  // Keeps the fewest tokens of the highest `score(logits)` that have `share` of the weight. With
  // `score_is_weight`, the heavier of two tokens scores higher.
  template <typename Score>
  void KeepLeading(float share, bool score_is_weight, const Score& score);
  // Keeps the lanes whose bits `kept(logits, lanes)` sets.
  template <typename Kept>
  void Keep(const Kept& kept);

  const int64_t vocabulary_;
  const Scratch<float> kept_logits_;
  const Scratch<int32_t> kept_tokens_;
  const float* logits_;
  const int32_t* tokens_ = nullptr;  // Null while the list is still the row.
  int64_t count_;
  Weights weights_;
};

// The best `k` tokens and their logits, best first.
void BestLogits(const float* row, int64_t vocabulary, int64_t k, float* out, int32_t* tokens);

}  // namespace jaxops
