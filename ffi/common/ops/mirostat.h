// The arguments of mirostat. sampling.h says how tokens are ranked, weighed and drawn.
#pragma once

#include "common/ops/sampling.h"

namespace jaxops {

struct MirostatArgs {
  Tensor logits;                 // [vocabulary]
  Tensor uniform, mu, tau, eta;  // float32 []
  Tensor token, next_mu;         // int32 [] and float32 []
  int64_t rows, vocabulary, version;
};

inline MirostatArgs ReadMirostatArgs(Call& call) {
  MirostatArgs args;
  args.logits = ReadLogits(call);
  args.uniform = call.Input("uniform", DType::kF32, {});
  args.mu = call.Shared("mu", DType::kF32, {});
  args.tau = call.Shared("tau", DType::kF32, {});
  args.eta = call.Shared("eta", DType::kF32, {});
  args.token = call.Output(DType::kS32, {});
  args.next_mu = call.Output(DType::kF32, {});
  args.rows = call.rows();
  args.vocabulary = args.logits.dims[0];
  args.version = call.attributes().Int("version");
  Require(args.version == 1 || args.version == 2, "version must be 1 or 2");
  return args;
}

}  // namespace jaxops
