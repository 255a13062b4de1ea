// The arguments of gated_delta_rule.
#pragma once

#include "common/ops/sequences.h"

namespace jaxops {

// Every float operand has a dtype of its own.
struct DeltaRuleArgs {
  static constexpr float kNormEpsilon = 1e-6f;

  Tensor q, k;     // [lines, width, key_heads, key_size]
  Tensor v, o;     // [lines, width, heads, value_size]
  Tensor g, beta;  // [lines, width, heads]
  Tensor state;    // [slots, heads, key_size, value_size], updated in place
  Sequences sequences;
  int64_t heads, value_size, key_heads, key_size;
  float scale;
  bool normalize;

  // Where a value head's entries start, in the operands of that shape.
  JAXOPS_HOST_DEVICE int64_t KeyAt(int64_t token, int64_t head) const {
    return (token * key_heads + head / (heads / key_heads)) * key_size;
  }
  JAXOPS_HOST_DEVICE int64_t GateAt(int64_t token, int64_t head) const {
    return token * heads + head;
  }
  JAXOPS_HOST_DEVICE int64_t ValueAt(int64_t token, int64_t head) const {
    return GateAt(token, head) * value_size;
  }
  JAXOPS_HOST_DEVICE int64_t StateAt(int64_t slot, int64_t head) const {
    return (slot * heads + head) * key_size * value_size;
  }
};

// All but the results.
inline DeltaRuleArgs ReadDeltaRuleOperands(Call& call) {
  DeltaRuleArgs a;
  a.v = call.Input("v", kFloats, {kAny, kAny, kAny, kAny});
  const int64_t lines = a.v.dims[0], width = a.v.dims[1];
  a.heads = a.v.dims[2];
  a.value_size = a.v.dims[3];
  a.q = call.Input("q", kFloats, {lines, width, kAny, kAny});
  a.key_heads = a.q.dims[2];
  a.key_size = a.q.dims[3];
  Require(a.key_heads > 0 && a.heads % a.key_heads == 0, "the key heads must divide the heads");
  a.k = call.Input("k", kFloats, {lines, width, a.key_heads, a.key_size});
  a.g = call.Input("g", kFloats, {lines, width, a.heads});
  a.beta = call.Input("beta", kFloats, {lines, width, a.heads});
  a.state = ReadStates(call, a.heads, a.key_size, a.value_size);
  a.sequences = ReadSequences(call, a.v, a.state);
  a.scale = call.attributes().Float("scale");
  a.normalize = call.attributes().Int("normalize");
  return a;
}

inline DeltaRuleArgs ReadDeltaRuleArgs(Call& call) {
  DeltaRuleArgs a = ReadDeltaRuleOperands(call);
  a.o = call.Output(a.v.dtype, {a.v.dims[0], a.v.dims[1], a.heads, a.value_size});
  a.state = call.AliasedOutput(a.state);
  return a;
}

}  // namespace jaxops
