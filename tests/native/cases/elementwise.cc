// rms_norm and rope.
#include "cases/suite.h"

namespace jaxops::test {
namespace {

void RmsNorm(Builder& b, DType dtype, int64_t run) {
  const int64_t rows = b.Pick({0, 1, 2, 3, 5, 40}),
                width = run * b.SetInt("groups", b.Between(1, 3));
  const bool with_nan = b.OneIn(6);
  b.Floats("x", dtype, {rows, width}, [&] { return with_nan && b.OneIn(200) ? kNaN : b.Normal(); });
  if (!b.OneIn(4)) b.Normals("weight", b.FloatType(), {width});
  if (b.OneIn(2)) b.Normals("gate", b.FloatType(), {rows, width}, 4);
  b.SetFloat("eps", 1e-5);
  b.Output("out", dtype, {rows, width});
}

void Rope(Builder& b, DType dtype, int64_t pairs, int64_t kv_heads, const char* x = "x") {
  const int64_t tokens = b.Between(0, 9), heads = b.Between(1, 3);
  const int64_t width = 2 * pairs + b.Pick({0, 0, 1, 6});
  b.Normals(x, dtype, {2, tokens, heads + 2 * kv_heads, width});
  if (b.OneIn(3)) {
    b.Normals("positions", kF32, {tokens}, 1000);
  } else {
    b.Ints("positions", {tokens}, [&] { return b.Wild(200'000); });
  }
  b.Floats("frequencies", b.FloatType(), {pairs}, [&] { return b.Uniform(0, 1); }).free_axis = 0;
  b.SetInt("interleaved", b.OneIn(2));
  b.Output("out", dtype, {2, tokens, heads, width});
  if (kv_heads == 0) return;
  b.SetInt("kv_heads", kv_heads);
  b.SetFloat("eps", 1e-5);
  for (const char* norm : {"query_norm", "key_norm"}) {
    // 16-bit heads are rounded between the steps, where instruction sets may differ by a unit.
    if (dtype == kF32 && b.OneIn(2)) b.Normals(norm, b.FloatType(), {width});
  }
  for (const char* name : {"key", "value"}) b.Output(name, dtype, {2, tokens, kv_heads, width});
}

void SelfTest(Builder& b) {
  b.RandomBits("x", kS32, {3});
  b.Output("out", kS32, {3});
}

}  // namespace

void AddElementwiseCases(Suite& suite) {
  suite.Add("self_test", kExact, SelfTest);
  for (const DType dtype : kFloatTypes) {
    for (const int64_t size : kAwkwardSizes) {
      suite.Add("rms_norm", kRounding, [&](Builder& b) { RmsNorm(b, dtype, size); });
      suite.Add("rope", kRounding, [&](Builder& b) { Rope(b, dtype, size, 0); });
      suite.Add("rope_qkv", kRounding, [&](Builder& b) { Rope(b, dtype, size, 2); });
    }
    suite.Add("rope_backward", kRounding, [&](Builder& b) { Rope(b, dtype, 17, 0, "cotangent0"); });
  }
}

}  // namespace jaxops::test
