// The arguments of causal_conv1d and of causal_conv1d_update, which are the same.
#pragma once

#include "common/ops/sequences.h"

namespace jaxops {

// A sequence's inputs are `taps - 1` columns of history and then its tokens.
struct ConvArgs {
  Tensor x, y;    // [lines, width, channels]
  Tensor state;   // [slots, columns, channels], updated in place
  Tensor weight;  // [channels, taps], shared
  Tensor bias;    // [channels], shared and optional
  Sequences sequences;
  int64_t channels, taps, columns;
  bool silu;

  // The column of the source slot at which the history starts.
  JAXOPS_HOST_DEVICE int64_t HistoryColumn(const Sequence& s) const {
    return Clamp(s.accepted, 0, columns - (taps - 1));
  }
  // The first KeptCount columns of the destination get the inputs from number FirstKept on.
  JAXOPS_HOST_DEVICE int64_t FirstKept(const Sequence& s) const {
    return sequences.speculative() ? 1 : s.length;
  }
  JAXOPS_HOST_DEVICE int64_t KeptCount(const Sequence& s) const {
    return Clamp(taps - 1 + s.length - FirstKept(s), 0, columns);
  }
};

// All but the results.
inline ConvArgs ReadConvOperands(Call& call) {
  ConvArgs a;
  a.x = call.Input("x", kFloats, {kAny, kAny, kAny});
  a.channels = a.x.dims[2];
  a.state = ReadStates(call, kAny, a.channels);
  a.columns = a.state.dims[1];
  a.weight = call.Shared("weight", kFloats, {a.channels, kAny});
  a.taps = a.weight.dims[1];
  Require(a.taps > 0 && a.columns >= a.taps - 1, "the state is too narrow for the weight");
  a.bias = call.OptionalShared("bias", kFloats, {a.channels});
  a.sequences = ReadSequences(call, a.x, a.state);
  a.silu = call.attributes().Int("silu");
  return a;
}

inline ConvArgs ReadConvArgs(Call& call) {
  ConvArgs a = ReadConvOperands(call);
  a.y = call.Output(a.x.dtype, {a.x.dims[0], a.x.dims[1], a.channels});
  a.state = call.AliasedOutput(a.state);
  return a;
}

}  // namespace jaxops
