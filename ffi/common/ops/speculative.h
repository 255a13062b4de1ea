// The arguments of speculative_verify. sampling.h says how tokens are weighed and drawn.
#pragma once

#include "common/call.h"

namespace jaxops {

struct SpeculativeArgs {
  Tensor target_logits;  // [drafts + 1, vocabulary]
  Tensor uniform;        // float32 [drafts + 1]: one to accept each draft, and one for the draw
  Tensor draft_tokens;   // int32 [drafts]
  Tensor draft_logits;   // [drafts, vocabulary], optional
  Tensor tokens, count;  // int32 [drafts + 1] and []
  int64_t rows, drafts, vocabulary;
};

inline SpeculativeArgs ReadSpeculativeArgs(Call& call) {
  SpeculativeArgs args;
  args.target_logits = call.Input("target_logits", kFloats, {kAny, kAny});
  args.rows = call.rows();
  args.drafts = args.target_logits.dims[0] - 1;
  args.vocabulary = args.target_logits.dims[1];
  Require(args.drafts >= 0 && args.vocabulary > 0 && args.vocabulary <= INT32_MAX,
          "target_logits is empty or too large");
  args.uniform = call.Input("uniform", DType::kF32, {args.drafts + 1});
  args.draft_tokens = call.Input("draft_tokens", DType::kS32, {args.drafts});
  args.draft_logits = call.OptionalInput("draft_logits", kFloats, {args.drafts, args.vocabulary});
  args.tokens = call.Output(DType::kS32, {args.drafts + 1});
  args.count = call.Output(DType::kS32, {});
  return args;
}

}  // namespace jaxops
