// The arguments of apply_guidance.
#pragma once

#include "common/ops/sampling.h"

namespace jaxops {

struct GuidanceArgs {
  Tensor logits, guidance_logits;  // [vocabulary]
  Tensor scale;                    // float32 []
  Tensor out;                      // float32 [vocabulary]
  int64_t rows, vocabulary;

  // Finite, so that no product with it is NaN.
  JAXOPS_HOST_DEVICE float ScaleOf(int64_t row) const {
    const float s = *scale.Row<float>(row);
    return s != s ? 1 : s > FLT_MAX ? FLT_MAX : s < -FLT_MAX ? -FLT_MAX : s;
  }
};

inline GuidanceArgs ReadGuidanceArgs(Call& call) {
  GuidanceArgs args;
  args.logits = ReadLogits(call);
  args.rows = call.rows();
  args.vocabulary = args.logits.dims[0];
  args.guidance_logits = call.Shared("guidance_logits", kFloats, {args.vocabulary});
  args.scale = call.Shared("scale", DType::kF32, {});
  args.out = call.Output(DType::kF32, {args.vocabulary});
  return args;
}

}  // namespace jaxops
