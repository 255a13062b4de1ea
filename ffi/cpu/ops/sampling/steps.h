// What the sampling ops do to one row, for the kernel that does it all at once.
#pragma once

#include <utility>

#include "common/ops/penalties.h"
#include "cpu/scratch.h"

namespace jaxops {

// `out` may be `logits`.
void Guide(const float* logits, const float* guidance, int64_t count, float scale, float* out);

// Touches only the tokens of the history, so the vocabulary's size is no cost. `counts` is working
// memory of that size.
inline void Penalise(const Penalties& penalties, const int32_t* history, int64_t length,
                     int64_t vocabulary, int32_t* counts, float* logits) {
  const auto for_tokens = [&](const auto& visit) {
    for (int64_t i = 0; i < length; ++i) {
      if (history[i] >= 0 && history[i] < vocabulary) visit(history[i]);
    }
  };
  for_tokens([&](int32_t token) { counts[token] = 0; });
  for_tokens([&](int32_t token) { ++counts[token]; });
  for_tokens([&](int32_t token) {
    const int32_t count = std::exchange(counts[token], 0);
    if (count) logits[token] = penalties.Apply(logits[token], count);
  });
}

struct Mirostat {
  int version;
  float tau, eta;

  // Gives a token, and the next `mu`.
  std::pair<int32_t, float> Draw(const float* logits, int64_t vocabulary, float mu,
                                 float uniform) const;
};

}  // namespace jaxops
