// The convolution, the state-space ops and the gated delta rule, each over prompts and in single
// steps, and backwards.
#include <cmath>
#include <utility>

#include "cases/suite.h"

namespace jaxops::test {
namespace {

struct Layout {
  int64_t lines, width, slots;
};

// Adds the sequence keywords. No slot is used twice, since the order of writes would then matter.
Layout AddSequences(Builder& b, int64_t width, bool speculative, int64_t slot_columns) {
  const int64_t count = b.Between(1, 3);
  const bool packed = b.OneIn(3), pooled = speculative || b.OneIn(2);
  if (packed) {
    int32_t bound = 0;
    const auto next = [&] { return std::exchange(bound, bound + b.Between(0, width / 2 + 1)); };
    b.Ints("cu_seqlens", {count + 1}, next).free_axis = 0;
  } else if (b.OneIn(3)) {
    b.Ints("lengths", {count}, [&] { return b.Wild(width); });
  }
  const int64_t slots = pooled ? 2 * count * slot_columns : count;
  std::vector<int32_t> unused = b.Shuffled(slots);
  const auto take = [&] {
    const int32_t slot = unused.back();
    unused.pop_back();
    return b.OneIn(8) ? b.Pick({-1, INT32_MIN, INT32_MAX}) : slot;
  };
  if (pooled) b.Ints("slots", {count, slot_columns}, take).free_axis = 1;
  if (pooled && b.OneIn(3)) b.Ints("dst_slots", {count, slot_columns}, take);
  if (b.OneIn(3)) b.Bools("has_initial_state", {count});
  if (speculative) b.Ints("num_accepted", {count}, [&] { return b.Wild(width); });
  return {packed ? 1 : count, width, slots};
}

// Adds the results of the op itself.
void Forward(Builder& b, const Array tokens, std::initializer_list<const char*> /*shared*/) {
  b.Output("y", tokens.dtype, tokens.shape);
  b.AliasedOutput("state");
}

// Adds cotangents, and asks for the gradients of most float operands.
void Backward(Builder& b, const Array tokens, std::initializer_list<const char*> shared) {
  std::string wanted;
  for (const Array& x : std::vector(b.operands())) {
    if (!kFloats.Has(x.dtype)) continue;
    if (x.name == "state" && b.OneIn(2)) {
      b.Normals("cotangent1", x.dtype, x.shape);
      if (b.OneIn(3)) continue;
    } else if (x.name != "state" && x.name != tokens.name && b.OneIn(6)) {
      continue;
    }
    const bool is_shared = std::count(shared.begin(), shared.end(), x.name);
    b.Output("d_" + x.name, is_shared ? kF32 : x.dtype, x.shape);
    wanted += (wanted.empty() ? "" : ",") + x.name;
  }
  if (!b.OneIn(8)) b.Normals("cotangent0", tokens.dtype, tokens.shape);
  b.SetString("wanted", wanted);
}

using Direction = decltype(&Forward);

void Conv(Builder& b, DType dtype, int64_t width, int64_t channels, bool speculative,
          Direction finish = Forward) {
  const Layout s = AddSequences(b, width, speculative, 1);
  const int64_t taps = b.Pick({1, 2, 3, 4, 4, 4, 7});
  const Array x = b.Normals("x", dtype, {s.lines, width, channels});
  b.Normals("state", b.FloatType(), {s.slots, taps - 1 + (speculative ? width : 0), channels});
  b.Normals("weight", b.FloatType(), {channels, taps}).free_axis = 1;
  if (b.OneIn(2)) b.Normals("bias", b.FloatType(), {channels});
  b.SetInt("silu", b.OneIn(2));
  finish(b, x, {"weight", "bias"});
}

void Ssm(Builder& b, DType dtype, int64_t width, bool is_update, Direction finish = Forward) {
  const bool speculative = is_update && b.OneIn(4), per_channel = is_update && b.OneIn(3);
  const Layout s = AddSequences(b, width, speculative, speculative ? width : 1);
  const int64_t groups = b.Between(1, 2);
  const bool many_heads = finish == Backward && width == 2;
  const int64_t heads = groups * (many_heads ? 35 : b.Between(1, width > 40 ? 2 : 5));
  const int64_t head_size = many_heads ? 3 : b.Pick({1, 3, 8, 17, 32, 64});
  const int64_t state_size =
      width > 40 || many_heads ? b.Pick({3, 16, 20}) : b.Pick({1, 5, 16, 33, 128});
  const int64_t channels = per_channel ? head_size : 1;
  const Shape tokens = {s.lines, width, heads, head_size};
  const Array x = b.Normals("x", dtype, tokens);
  if (b.OneIn(2)) b.Normals("z", b.FloatType(), tokens);
  const bool softplus = b.SetInt("dt_softplus", b.OneIn(2));
  b.Floats("dt", b.FloatType(), {s.lines, width, heads, channels},
           [&] { return softplus ? 2 * b.Normal() - 2 : b.Uniform(0, 0.3f); });
  b.Normals("B", b.FloatType(), {s.lines, width, groups, state_size});
  b.Normals("C", b.FloatType(), {s.lines, width, groups, state_size});
  b.Normals("state", b.FloatType(), {s.slots, heads, head_size, state_size});
  b.Floats("A", b.FloatType(), {heads, channels, per_channel ? state_size : 1},
           [&] { return b.Uniform(-2, -0.1f); });
  if (b.OneIn(2)) {
    const int64_t skips = b.OneIn(2) ? head_size : 1;
    b.Normals("D", b.FloatType(), {heads, skips});
  }
  if (b.OneIn(2)) {
    b.Floats("dt_bias", b.FloatType(), {heads, channels}, [&] { return b.Uniform(0, 0.2f); });
  }
  if (b.OneIn(4)) b.SetFloat("dt_min", 0.05);
  if (b.OneIn(4)) b.SetFloat("dt_max", 0.25);
  finish(b, x, {"A", "D", "dt_bias"});
}

void DeltaRule(Builder& b, DType dtype, int64_t width, Direction finish = Forward) {
  const bool speculative = finish == Forward && width > 0 && width < 5 && b.OneIn(3);
  const Layout s = AddSequences(b, width, speculative, speculative ? width : 1);
  const int64_t key_heads = b.Between(1, 2), heads = key_heads * b.Between(1, 2);
  const int64_t key_size = width > 4 ? b.Pick({1, 5, 16, 19}) : b.Pick({1, 5, 33, 128});
  const int64_t value_size = b.Pick({1, 17, 32, 32, 64, 70});
  const Shape keys = {s.lines, width, key_heads, key_size}, gates = {s.lines, width, heads};
  const Array v = b.Normals("v", dtype, {s.lines, width, heads, value_size});
  b.Normals("q", b.FloatType(), keys);
  // Long keys would make the state grow, and its rounding errors with it.
  // A lone channel that is normalised has only rounding errors for a gradient.
  const bool normalize = b.OneIn(2) && (finish == Forward || key_size > 1);
  const float length = b.SetInt("normalize", normalize) ? 3 : 1 / std::sqrt(float(key_size));
  b.Floats("k", b.FloatType(), keys, [&] { return b.Uniform(-length, length); });
  b.Floats("g", b.FloatType(), gates, [&] { return b.Uniform(-0.3f, 0); });
  b.Floats("beta", b.FloatType(), gates, [&] { return b.Uniform(0, 1); });
  b.Normals("state", b.FloatType(), {s.slots, heads, key_size, value_size});
  b.SetFloat("scale", 0.3);
  finish(b, v, {});
}

}  // namespace

void AddMambaCases(Suite& suite) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t channels : kAwkwardSizes) {
      suite.Add("causal_conv1d", kRounding, [&](Builder& b) {
        Conv(b, dtype, b.Pick({0, 1, 2, 3, 5, 18, 70}), channels, false);
      });
      suite.Add("causal_conv1d_update", kRounding, [&](Builder& b) {
        const int64_t width = b.Pick({1, 1, 2, 4});
        Conv(b, dtype, width, channels, b.OneIn(3));
      });
    }
    for (const int64_t width : {0, 1, 3, 11, 12, 13, 17, 31, 33, 64, 65, 131}) {
      suite.Add("mamba_chunk_scan", kRounding, [&](Builder& b) { Ssm(b, dtype, width, false); });
    }
    for (const int64_t width : {1, 1, 1, 1, 1, 1, 1, 1, 2, 3, 4, 14}) {
      suite.Add("selective_state_update", kRounding,
                [&](Builder& b) { Ssm(b, dtype, width, true); });
    }
    for (const int64_t width : {0, 1, 1, 1, 1, 1, 2, 4, 15, 16, 17, 50}) {
      suite.Add("gated_delta_rule", kRounding, [&](Builder& b) { DeltaRule(b, dtype, width); });
    }
    for (const int64_t channels : {0, 1, 9, 16, 33, 257}) {
      suite.Add("causal_conv1d_backward", kRounding, [&](Builder& b) {
        Conv(b, dtype, channels == 9 ? 259 : b.Pick({0, 1, 2, 5, 18}), channels, false, Backward);
      });
    }
    for (const int64_t width : {0, 2, 17, 33, 70}) {
      suite.Add("mamba_chunk_scan_backward", kRounding,
                [&](Builder& b) { Ssm(b, dtype, width, false, Backward); });
      suite.Add("gated_delta_rule_backward", kRounding,
                [&](Builder& b) { DeltaRule(b, dtype, width, Backward); });
    }
  }
}

}  // namespace jaxops::test
