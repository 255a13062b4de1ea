// top_k and the sampling ops.
#include <bit>
#include <cstring>

#include "cases/suite.h"

namespace jaxops::test {
namespace {

void TopK(Builder& b, DType dtype, int64_t rows, int64_t n) {
  Array& x = b.RandomBits("x", dtype, {rows, n});
  x.free_axis = 1;
  if (b.OneIn(3)) {  // Ties: every entry becomes one of the first five.
    const int64_t size = SizeOf(dtype);
    for (int64_t i = 5; i < rows * n; ++i) {
      std::memcpy(&x.bytes[i * size], &x.bytes[b.Between(0, 4) * size], size);
    }
  }
  if (n < 100'000 && b.OneIn(3)) b.Ints("lengths", {rows}, [&] { return b.Wild(n); });
  const int64_t most = std::min<int64_t>(n, b.Pick({1, 8, 50, 3000}));
  const int64_t k = b.SetInt("k", b.OneIn(2) ? most : b.Between(0, most));
  b.SetInt("largest", b.OneIn(2));
  b.SetInt("sorted", b.OneIn(2));
  b.Output("values", dtype, {rows, k});
  b.Output("indices", kS32, {rows, k});
}

// Tokens must match exactly. Peaked rows keep the draws and cuts far from where rounding decides.
Array& AddLogits(Builder& b, const std::string& name, DType dtype, const Shape& shape) {
  const float special = b.Pick({0.0f, -0.0f, -kInf, -kInf, kNaN, kInf});
  return b.Floats(name, dtype, shape, [&] { return b.OneIn(12) ? special : 5 * b.Normal(); });
}

void AddSetting(Builder& b, const std::string& name, int64_t rows, float low, float high) {
  b.Floats(name, kF32, {rows}, [&] { return b.Uniform(low, high); });
}

void AddFilters(Builder& b, int64_t rows) {
  b.Floats("temperature", kF32, {rows}, [&] { return b.Pick({0.0f, 0.6f, 1.0f, 1.0f, 1.4f}); });
  b.Ints("top_k", {rows}, [&] { return b.OneIn(2) ? 0 : b.Wild(60); });
  b.Floats("typical_p", kF32, {rows}, [&] { return b.Pick({1.0f, 1.0f, 0.83f}); });
  b.Floats("top_p", kF32, {rows}, [&] { return b.Pick({1.0f, 0.91f, 0.47f}); });
  b.Floats("min_p", kF32, {rows}, [&] { return b.Pick({0.0f, 0.0f, 0.02f}); });
  b.SetInt("temperature_last", b.OneIn(2));
}

void FilterLogits(Builder& b, DType dtype, int64_t rows, int64_t vocabulary) {
  AddLogits(b, "logits", dtype, {rows, vocabulary});
  AddFilters(b, rows);
  b.Output("out", kF32, {rows, vocabulary});
}

void Sample(Builder& b, DType dtype, int64_t rows, int64_t vocabulary) {
  AddLogits(b, "logits", dtype, {rows, vocabulary}).free_axis = 1;
  AddFilters(b, rows);
  AddSetting(b, "uniform", rows, 0, 1);
  b.Output("token", kS32, {rows});
}

void Mirostat(Builder& b, DType dtype, int64_t rows, int64_t vocabulary) {
  AddLogits(b, "logits", dtype, {rows, vocabulary}).free_axis = 1;
  AddSetting(b, "uniform", rows, 0, 1);
  AddSetting(b, "mu", rows, -1, 10);
  AddSetting(b, "tau", rows, 2, 6);
  AddSetting(b, "eta", rows, 0.05f, 0.3f);
  b.SetInt("version", b.Between(1, 2));
  b.Output("token", kS32, {rows});
  b.Output("next_mu", kF32, {rows});
}

void Guidance(Builder& b, DType dtype, int64_t rows, int64_t vocabulary) {
  AddLogits(b, "logits", dtype, {rows, vocabulary});
  AddLogits(b, "guidance_logits", b.FloatType(), {rows, vocabulary});
  AddSetting(b, "scale", rows, -1, 3);
  b.Output("out", kF32, {rows, vocabulary});
}

void Penalties(Builder& b, DType, int64_t rows, int64_t vocabulary) {
  AddLogits(b, "logits", kF32, {rows, vocabulary});
  b.Ints("history", {rows, b.Between(0, 40)}, [&] { return b.Wild(vocabulary); }).free_axis = 1;
  AddSetting(b, "repetition", rows, 0.5f, 2);
  AddSetting(b, "frequency", rows, 0, 1);
  AddSetting(b, "presence", rows, 0, 1);
  b.AliasedOutput("logits");
}

void Verify(Builder& b, DType dtype, int64_t rows, int64_t vocabulary) {
  const int64_t drafts = b.Between(0, 3);
  AddLogits(b, "target_logits", dtype, {rows, drafts + 1, vocabulary}).free_axis = 2;
  // A tiny number accepts most drafts, so that later places are reached.
  b.Floats("uniform", kF32, {rows, drafts + 1},
           [&] { return b.OneIn(2) ? 1e-12f : b.Uniform(0, 1); });
  b.Ints("draft_tokens", {rows, drafts}, [&] { return b.Wild(vocabulary - 1); });
  if (b.OneIn(2)) AddLogits(b, "draft_logits", b.FloatType(), {rows, drafts, vocabulary});
  b.Output("tokens", kS32, {rows, drafts + 1});
  b.Output("count", kS32, {rows});
}

void DrawTokens(Builder& b, DType, int64_t rows, int64_t vocabulary) {
  const int64_t lines = 5, tables = 2, most = 3, top = std::min<int64_t>(vocabulary, 4);
  std::vector<int32_t> words;
  const auto number = [&](float low, float high, float off) {
    words.push_back(std::bit_cast<int32_t>(b.OneIn(2) ? off : b.Uniform(low, high)));
  };
  const auto integers = [&](int count, int32_t limit) {
    while (count--) words.push_back(b.Wild(limit));
  };
  for (int64_t row = 0; row < rows; ++row) {
    number(0.5f, 2, 0), integers(1, vocabulary);                           // temperature, top_k
    number(0.3f, 1, 1), number(0.3f, 1, 1), number(0, 0.2f, 0);            // The other filters.
    integers(1, 1), number(0.5f, 2, 1), number(0, 1, 0), number(0, 1, 0);  // Order; penalties.
    integers(3, 2), number(2, 6, 5), number(0.05f, 0.3f, 0);   // Window, logprobs; mirostat.
    number(-1, 3, 1), integers(2, 1 << 30), number(1, 10, 5);  // Guidance, seed, mu.
    integers(2, 9), integers(3, tables);                       // Lengths, and lines of the tables.
  }
  b.Ints("controls", {rows, 23}, [&, next = words.begin()]() mutable { return *next++; });
  b.Ints("firsts", {rows}, [&] { return b.Wild(lines); });
  b.Ints("spans", {rows}, [&] { return b.Wild(most); });
  b.Normals("logits", kF32, {lines, vocabulary + b.Between(vocabulary > 1 ? -1 : 0, 1)}, 3)
      .free_axis = 1;
  b.Ints("ids", {lines}, [&] { return b.Wild(1); });
  b.Normals("biases", kF32, {tables, vocabulary});
  b.Ints("histories", {tables, 9}, [&] { return b.Wild(vocabulary); }).free_axis = 1;
  b.RandomBits("masks", kS32, {tables, CeilDiv(vocabulary, 32)}).free_axis = 0;
  b.Ints("counts", {rows}, [&] { return b.Wild(1); });
  b.Ints("tokens", {rows, most}, [&] { return b.Wild(vocabulary); });
  b.Floats("mu", kF32, {rows, most}, [&] { return b.Uniform(1, 10); });
  b.Normals("logprobs", kF32, {rows, most});
  b.Ints("top_tokens", {rows, most, top}, [] { return 0; });
  b.Normals("top_logprobs", kF32, {rows, most, top});
  for (const char* name : {"counts", "tokens", "mu", "logprobs", "top_tokens", "top_logprobs"})
    b.AliasedOutput(name);
}

void AddSampling(Suite& suite, const std::string& kernel,
                 void (*build)(Builder&, DType, int64_t rows, int64_t vocabulary)) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t vocabulary : {1, 2, 3, 5, 15, 16, 17, 63, 129, 515, 4099}) {
      suite.Add(kernel, kRounding,
                [&](Builder& b) { build(b, dtype, b.Between(2, 5), vocabulary); });
    }
  }
  suite.Add(kernel, kRounding, [&](Builder& b) { build(b, kF32, 0, 7); });
}

}  // namespace

void AddSelectionCases(Suite& suite) {
  for (const DType dtype : {kF32, kBF16, kF16, kS8, kS16, kS32, kS64, kU8, kU16, kU32, kU64}) {
    for (const int64_t n : {0, 1, 3, 15, 16, 17, 63, 65, 129, 257, 1000, 1025, 4097, 20'011}) {
      suite.Add("top_k", kExact, [&](Builder& b) { TopK(b, dtype, b.Between(1, 3), n); });
    }
  }
  for (const DType dtype : {kF32, kBF16, kS8}) {
    for (const int64_t n : {1, 7, 8, 33, 64, 65, 255, 256}) {
      for (const int64_t rows : {9, 35}) {
        suite.Add("top_k", kExact, [&](Builder& b) { TopK(b, dtype, rows, n); });
      }
    }
  }
  // A row long enough for the threads to share.
  suite.Add("top_k", kExact, [](Builder& b) { TopK(b, kF32, 1, 300'007); });
  AddSampling(suite, "filter_logits", FilterLogits);
  AddSampling(suite, "sample", Sample);
  AddSampling(suite, "mirostat", Mirostat);
  AddSampling(suite, "apply_guidance", Guidance);
  AddSampling(suite, "apply_penalties", Penalties);
  AddSampling(suite, "speculative_verify", Verify);
  AddSampling(suite, "draw_tokens", DrawTokens);
}

}  // namespace jaxops::test
