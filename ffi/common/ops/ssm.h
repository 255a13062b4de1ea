// The arguments of mamba_chunk_scan and of selective_state_update.
#pragma once

#include <limits>

#include "common/ops/sequences.h"

namespace jaxops {

// Every float operand has a dtype of its own. A dimension marked ? may also be 1.
struct SsmArgs {
  Tensor x, y, z;     // [lines, width, heads, head_size]; z is optional
  Tensor dt;          // [lines, width, heads, head_size?]
  Tensor B, C;        // [lines, width, groups, state_size]
  Tensor state;       // [slots, heads, head_size, state_size], updated in place
  Tensor A;           // [heads, head_size?, state_size?], shared
  Tensor D, dt_bias;  // [heads, head_size?], shared and optional
  Sequences sequences;
  int64_t heads, head_size, groups, state_size;
  bool dt_softplus;
  float dt_min, dt_max;  // Infinite without a limit. A NaN must stay NaN.

  JAXOPS_HOST_DEVICE int64_t GroupOf(int64_t head) const { return head / (heads / groups); }

  // Whether a head has one step size and one decay for each token, as in Mamba-2.
  JAXOPS_HOST_DEVICE bool decays_per_head() const {
    return dt.dims[3] == 1 && A.dims[1] == 1 && A.dims[2] == 1 &&
           (!dt_bias || dt_bias.dims[1] == 1);
  }
};

// All but the results.
inline SsmArgs ReadSsmOperands(Call& call) {
  SsmArgs a;
  a.x = call.Input("x", kFloats, {kAny, kAny, kAny, kAny});
  const int64_t lines = a.x.dims[0], width = a.x.dims[1];
  a.heads = a.x.dims[2];
  a.head_size = a.x.dims[3];
  a.z = call.OptionalInput("z", kFloats, {lines, width, a.heads, a.head_size});
  a.dt = call.Input("dt", kFloats, {lines, width, a.heads, kAny});
  a.B = call.Input("B", kFloats, {lines, width, kAny, kAny});
  a.groups = a.B.dims[2];
  a.state_size = a.B.dims[3];
  Require(a.groups > 0 && a.heads % a.groups == 0, "the groups must divide the heads");
  a.C = call.Input("C", kFloats, {lines, width, a.groups, a.state_size});
  a.state = ReadStates(call, a.heads, a.head_size, a.state_size);
  a.A = call.Shared("A", kFloats, {a.heads, kAny, kAny});
  a.D = call.OptionalShared("D", kFloats, {a.heads, kAny});
  a.dt_bias = call.OptionalShared("dt_bias", kFloats, {a.heads, kAny});
  const auto fits = [](const Tensor& tensor, int axis, int64_t size) {
    return !tensor || tensor.dims[axis] == 1 || tensor.dims[axis] == size;
  };
  Require(fits(a.dt, 3, a.head_size) && fits(a.A, 1, a.head_size) && fits(a.A, 2, a.state_size) &&
              fits(a.D, 1, a.head_size) && fits(a.dt_bias, 1, a.head_size),
          "dt, A, D and dt_bias must have a value per head or per channel");
  a.sequences = ReadSequences(call, a.x, a.state);

  const Attributes& attributes = call.attributes();
  const float unlimited = std::numeric_limits<float>::infinity();
  a.dt_softplus = attributes.Int("dt_softplus");
  a.dt_min = attributes.Has("dt_min") ? attributes.Float("dt_min") : -unlimited;
  a.dt_max = attributes.Has("dt_max") ? attributes.Float("dt_max") : unlimited;
  return a;
}

inline SsmArgs ReadSsmArgs(Call& call) {
  SsmArgs a = ReadSsmOperands(call);
  a.y = call.Output(a.x.dtype, {a.x.dims[0], a.x.dims[1], a.heads, a.head_size});
  a.state = call.AliasedOutput(a.state);
  return a;
}

inline void RequireChunkedForm(const SsmArgs& a) {
  Require(a.decays_per_head(), "the chunked form needs dt, A and dt_bias per head");
  Require(!a.sequences.speculative(), "the chunked form keeps no state for each token");
}

inline SsmArgs ReadChunkScanArgs(Call& call) {
  const SsmArgs a = ReadSsmArgs(call);
  RequireChunkedForm(a);
  return a;
}

}  // namespace jaxops
