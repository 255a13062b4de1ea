// The arguments of apply_penalties.
#pragma once

#include <cfloat>

#include "common/call.h"

namespace jaxops {

struct Penalties {
  float repetition, frequency, presence;

  // The logit of a token that was seen `count` > 0 times.
  JAXOPS_HOST_DEVICE float Apply(float logit, int32_t count) const {
    if (!(logit >= -FLT_MAX && logit <= FLT_MAX)) return logit;
    return (logit > 0 ? logit / repetition : logit * repetition) - (count * frequency + presence);
  }
};

struct PenaltiesArgs {
  Tensor logits;                           // float32 [vocabulary], updated in place
  Tensor history;                          // int32 [length]
  Tensor repetition, frequency, presence;  // float32 []
  int64_t rows, vocabulary, length;

  JAXOPS_HOST_DEVICE Penalties PenaltiesOf(int64_t row) const {
    const float factor = *repetition.Row<float>(row);
    return {factor > 0 ? factor : 1, *frequency.Row<float>(row), *presence.Row<float>(row)};
  }
};

inline PenaltiesArgs ReadPenaltiesArgs(Call& call) {
  PenaltiesArgs args;
  args.logits = call.AliasedOutput(call.Input("logits", DType::kF32, {kAny}));
  args.history = call.Shared("history", DType::kS32, {kAny});
  args.repetition = call.Shared("repetition", DType::kF32, {});
  args.frequency = call.Shared("frequency", DType::kF32, {});
  args.presence = call.Shared("presence", DType::kF32, {});
  args.rows = call.rows();
  args.vocabulary = args.logits.dims[0];
  args.length = args.history.dims[0];
  return args;
}

}  // namespace jaxops
