// The arguments that `rope` and `rope_qkv` share. Each token is a row.
#pragma once

#include "common/call.h"

namespace jaxops {

struct RopeArgs {
  int64_t rows, heads, width, pairs;
  bool interleaved;    // Channel 2i pairs with 2i + 1; otherwise i pairs with i + pairs.
  Tensor x;            // [heads, width]
  Tensor positions;    // int32 or float32
  Tensor frequencies;  // [pairs]
  bool backwards;
};

// The backward pass turns the cotangent the other way.
inline RopeArgs ReadRopeArgs(Call& call, bool backwards = false) {
  RopeArgs args{};
  args.backwards = backwards;
  args.x = call.Input(backwards ? "cotangent0" : "x", kFloats, {kAny, kAny});
  args.rows = call.rows();
  args.heads = args.x.dims[0];
  args.width = args.x.dims[1];
  args.positions = call.Shared("positions", DType::kS32 | DType::kF32, {});
  args.frequencies = call.Shared("frequencies", kFloats, {kAny});
  args.pairs = args.frequencies.dims[0];
  Require(2 * args.pairs <= args.width, "there are more frequencies than pairs of channels");
  args.interleaved = call.attributes().Int("interleaved");
  return args;
}

}  // namespace jaxops
