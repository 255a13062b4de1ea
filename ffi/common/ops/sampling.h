// The arguments of filter_logits and sample.
//
// Tokens rank by their raw logits, with NaN as -inf, -0 as +0, and ties to the lower index. A
// token's weight is exp((logit - maximum) * scale); logits of +inf weigh 1 each, and -inf weighs 0.
// The draw is the first survivor, by index, at which the running weight exceeds `uniform` of the
// total, and token 0 if there is no survivor.
#pragma once

#include <cfloat>

#include "common/call.h"

namespace jaxops {

// One row's settings, in range whatever came in.
struct Filters {
  float temperature;   // What the surviving logits are divided by; 1 for a greedy row.
  float filter_scale;  // The scale of the weights that the filters see.
  float draw_scale;    // The scale of the weights that are drawn from.
  int64_t top_k;       // From 1 to the vocabulary's size, where it is off. 1 for a greedy row.
  float typical_p;     // Off at 1.
  float top_p;         // Off at 1.
  float min_p;         // Off at 0.

  JAXOPS_HOST_DEVICE static Filters Of(float t, int64_t k, float typical, float top, float least,
                                       bool temperature_last, int64_t vocabulary) {
    const bool greedy = !(t > 0);
    Filters filters;
    filters.temperature = greedy ? 1 : t < FLT_MAX ? t : FLT_MAX;
    const float scale = 1 / filters.temperature;
    filters.draw_scale = scale < FLT_MIN ? FLT_MIN : scale < FLT_MAX ? scale : FLT_MAX;
    filters.filter_scale = temperature_last ? 1 : filters.draw_scale;
    filters.top_k = greedy ? 1 : k > 0 && k < vocabulary ? k : vocabulary;
    filters.typical_p = typical < 1 ? typical : 1;
    filters.top_p = top < 1 ? top : 1;
    filters.min_p = least > 1 ? 1 : least > 0 ? least : 0;
    return filters;
  }
};

struct SamplingArgs {
  Tensor logits;                                       // [vocabulary]
  Tensor uniform;                                      // float32 [] in [0, 1); sample only
  Tensor temperature, top_k, typical_p, top_p, min_p;  // []; top_k is int32, the others float32
  Tensor out;  // float32 [vocabulary] for filter_logits, int32 [] for sample
  int64_t rows, vocabulary;
  bool temperature_last;

  JAXOPS_HOST_DEVICE Filters FiltersOf(int64_t row) const {
    return Filters::Of(*temperature.Row<float>(row), *top_k.Row<int32_t>(row),
                       *typical_p.Row<float>(row), *top_p.Row<float>(row), *min_p.Row<float>(row),
                       temperature_last, vocabulary);
  }
};

// The logits of a sampling op, which have a token for every int32 index and no more.
inline Tensor ReadLogits(Call& call) {
  const Tensor logits = call.Input("logits", kFloats, {kAny});
  Require(logits.dims[0] > 0 && logits.dims[0] <= INT32_MAX,
          "the vocabulary is empty or too large");
  return logits;
}

inline SamplingArgs ReadFilters(Call& call) {
  SamplingArgs args;
  args.logits = ReadLogits(call);
  args.rows = call.rows();
  args.vocabulary = args.logits.dims[0];
  args.temperature = call.Shared("temperature", DType::kF32, {});
  args.top_k = call.Shared("top_k", DType::kS32, {});
  args.typical_p = call.Shared("typical_p", DType::kF32, {});
  args.top_p = call.Shared("top_p", DType::kF32, {});
  args.min_p = call.Shared("min_p", DType::kF32, {});
  args.temperature_last = call.attributes().Int("temperature_last");
  return args;
}

inline SamplingArgs ReadFilterLogitsArgs(Call& call) {
  SamplingArgs args = ReadFilters(call);
  args.out = call.Output(DType::kF32, {args.vocabulary});
  return args;
}

inline SamplingArgs ReadSampleArgs(Call& call) {
  SamplingArgs args = ReadFilters(call);
  args.uniform = call.Input("uniform", DType::kF32, {});
  args.out = call.Output(DType::kS32, {});
  return args;
}

}  // namespace jaxops
