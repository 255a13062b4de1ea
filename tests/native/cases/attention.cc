// Both attention ops, and the writes to their caches.
#include <algorithm>

#include "cases/suite.h"

namespace jaxops::test {
namespace {

constexpr int64_t kHeadSizes[] = {1, 3, 4, 8, 16, 20, 32, 33, 64, 80};

struct CacheShape {
  int64_t rows, kv_heads, capacity, key_dim, value_dim;
};

CacheShape CacheShapeOf(Builder& b, int64_t capacity) {
  const int64_t rows = b.Between(1, 2), kv_heads = b.Between(1, 2), key_dim = b.Pick(kHeadSizes);
  return {rows, kv_heads, capacity, key_dim, b.OneIn(3) ? b.Pick(kHeadSizes) : key_dim};
}

// `slots` is the shape of the scales.
void AddStores(Builder& b, const CacheShape& s, const Shape& slots, DType dtype) {
  const auto add = [&](const std::string& name, int64_t dim) {
    Shape shape = slots;
    shape.push_back(dim);
    if (dtype != kS8) return void(b.Normals("cached_" + name, dtype, shape));
    for (char& code : b.RandomBits("cached_" + name, kS8, shape).bytes) code = b.Between(-127, 127);
    b.Floats(name + "_scale", kF32, slots, [&] { return b.Uniform(0.005f, 0.02f); });
  };
  add("key", s.key_dim);
  add("value", s.value_dim);
}

void AddCache(Builder& b, const CacheShape& s, DType dtype) {
  AddStores(b, s, {s.rows, s.kv_heads, s.capacity}, dtype);
}

// Each axis is whole or broadcast.
Shape Broadcast(Builder& b, Shape shape) {
  for (int64_t& size : shape) size = b.OneIn(3) ? 1 : size;
  return shape;
}

// Distinct keys for each query, and some that do not exist.
void AddIndices(Builder& b, int64_t rows, int64_t queries, int64_t capacity) {
  const int64_t count = b.Between(0, capacity);
  std::vector<int32_t> left;
  const auto next = [&] {
    if (left.empty()) (left = b.Shuffled(capacity)).resize(count);
    const int32_t key = left.back();
    left.pop_back();
    return b.OneIn(8) ? b.Pick({-1, INT32_MIN, INT32_MAX}) : key;
  };
  b.Ints("kv_indices", {rows, queries, count}, next).free_axis = 2;
}

// Runs of a few ids, any of which may come back.
void AddSegments(Builder& b, int64_t rows, int64_t queries, int64_t capacity) {
  const int64_t run = b.Pick({1, 10, 100});
  int32_t id = 0;
  const auto next = [&] { return b.OneIn(run) ? id = b.Pick({0, 7, INT32_MIN, INT32_MAX}) : id; };
  b.Ints("query_segment_ids", {rows, queries}, next);
  b.Ints("key_segment_ids", {rows, capacity}, next);
}

void AddRestrictions(Builder& b, const Shape& scores) {
  const int64_t rows = scores[0], queries = scores[2], capacity = scores[3];
  if (b.OneIn(4)) {
    const DType dtype = b.FloatType();
    b.Floats("bias", dtype, Broadcast(b, scores), [&] { return b.OneIn(20) ? -kInf : b.Normal(); });
  }
  if (b.OneIn(4)) b.Bools("mask", Broadcast(b, scores));
  if (b.OneIn(5)) b.Ints("query_seq_lengths", {rows}, [&] { return b.Wild(queries); });
  if (b.OneIn(3)) b.Ints("key_value_seq_lengths", {rows}, [&] { return b.Wild(capacity); });
  if (b.OneIn(6)) AddIndices(b, rows, queries, capacity);
  if (b.OneIn(3)) AddSegments(b, rows, queries, capacity);
  if (b.OneIn(2)) b.SetInt("right", b.Pick({0, 0, 3}));
  if (b.OneIn(6)) b.Ints("traced_right", {rows}, [&] { return b.Wild(3); });
}

// What both ops take. `out` is [rows, queries, heads, value_dim].
void AddSettingsAndResults(Builder& b, DType dtype, const Shape& out, int64_t capacity) {
  const int64_t rows = out[0], heads = out[2];
  if (b.OneIn(5)) b.SetInt("left", b.Between(0, capacity));
  if (b.OneIn(6)) b.Ints("traced_left", {rows}, [&] { return b.Wild(capacity); });
  if (b.OneIn(5)) b.SetFloat("softcap", 2);
  if (b.OneIn(4)) b.Floats("alibi_slopes", kF32, {heads}, [&] { return b.Uniform(0, 0.1f); });
  if (b.OneIn(4)) b.Normals("sinks", kF32, {heads});
  if (b.OneIn(4)) {
    b.Normals("traced_scale", kF32, {rows}, 0.2f);
  } else {
    b.SetFloat("scale", 0.3);
  }
  b.Output("out", dtype, out);
  if (b.SetInt("residual", b.OneIn(2))) b.Output("residual", kF32, {rows, out[1], heads});
}

void Attention(Builder& b, DType stored, int64_t queries, int64_t capacity) {
  const CacheShape s = CacheShapeOf(b, capacity);
  const int64_t heads = s.kv_heads * (queries > 8 ? b.Between(1, 2) : b.Pick({1, 2, 3, 4, 5, 9}));
  const DType dtype = stored != kS8 && b.OneIn(2) ? stored : b.FloatType();
  b.Normals("query", dtype, {s.rows, queries, heads, s.key_dim});
  if (stored == kS8 || b.OneIn(2)) {
    AddCache(b, s, stored);
  } else {
    b.Normals("key", stored, {s.rows, capacity, s.kv_heads, s.key_dim});
    b.Normals("value", b.FloatType(), {s.rows, capacity, s.kv_heads, s.value_dim});
  }
  AddRestrictions(b, {s.rows, heads, queries, capacity});
  if (b.OneIn(8)) b.Bools("overflowed", {s.rows});
  AddSettingsAndResults(b, dtype, {s.rows, queries, heads, s.value_dim}, capacity);
}

void AttentionBackward(Builder& b, const Case& forward) {
  b.Follow(forward);
  const Array &out = forward.results[0], &residual = forward.results[1];
  if (!b.OneIn(8)) b.Normals("cotangent0", out.dtype, out.shape);
  // Without it, a query with one key would have only rounding errors for a gradient.
  b.Normals("cotangent1", kF32, residual.shape);
  std::string wanted;
  for (const Array& x : forward.operands) {
    if (!kFloats.Has(x.dtype) || x.name == "key_scale" || x.name == "value_scale") continue;
    if (x.name != "query" && b.OneIn(5)) continue;
    Shape shape = x.shape;
    if (x.name == "alibi_slopes" || x.name == "sinks") shape.insert(shape.begin(), 0);
    shape[0] = out.shape[0];
    b.Output("d_" + x.name, shape == x.shape ? x.dtype : kF32, shape);
    wanted += (wanted.empty() ? "" : ",") + x.name;
  }
  b.SetString("wanted", wanted);
}

// A pool and a table for sequences of up to `s.capacity` tokens. Returns the shape of the scales.
Shape AddPages(Builder& b, const CacheShape& s, DType stored, int64_t tokens) {
  const int64_t page_size = b.Pick({1, 3, 16, 150}), sequences = b.Between(0, 4);
  const int64_t columns = CeilDiv(s.capacity, page_size), pages = sequences * columns + 1;
  const Shape slots = {s.rows, pages, s.kv_heads, page_size};
  AddStores(b, s, slots, stored);
  std::vector<int32_t> left;
  const bool has_holes = b.OneIn(2);
  b.Ints("page_indices", {s.rows, sequences, columns}, [&] {
     if (left.size() <= 1) left = b.Shuffled(pages);
     const int32_t page = left.back();
     left.pop_back();
     return has_holes && b.OneIn(6) ? b.Pick({-1, int32_t(pages), INT32_MIN, INT32_MAX}) : page;
   }).free_axis = 2;
  b.Ints("kv_lengths", {s.rows, sequences}, [&] { return b.Wild(s.capacity); });
  const bool is_sorted = !b.OneIn(4);
  b.Ints("cu_seqlens", {s.rows, sequences + 1}, [&, bounds = std::vector<int32_t>()]() mutable {
    if (bounds.empty()) {
      for (int i = 0; i <= sequences; ++i) bounds.push_back(b.Wild(tokens));
      if (is_sorted) std::sort(bounds.rbegin(), bounds.rend());
    }
    const int32_t bound = bounds.back();
    bounds.pop_back();
    return bound;
  });
  return slots;
}

void PagedAttention(Builder& b, DType stored, int64_t tokens, int64_t capacity) {
  const CacheShape s = CacheShapeOf(b, capacity);
  const int64_t heads = s.kv_heads * b.Between(1, 4);
  const DType dtype = b.FloatType();
  b.Normals("query", dtype, {s.rows, tokens, heads, s.key_dim});
  AddPages(b, s, stored, tokens);
  AddSettingsAndResults(b, dtype, {s.rows, tokens, heads, s.value_dim}, capacity);
}

void PagedWrite(Builder& b, DType stored, int64_t tokens) {
  const CacheShape s = CacheShapeOf(b, 20);
  Shape slots = AddPages(b, s, stored, tokens);
  b.Normals("key", b.FloatType(), {s.rows, tokens, s.kv_heads, s.key_dim});
  b.Normals("value", b.FloatType(), {s.rows, tokens, s.kv_heads, s.value_dim});
  b.AliasedOutput("cached_key");
  b.AliasedOutput("cached_value");
  if (stored != kS8) return;
  slots.push_back(CeilDiv(s.key_dim, 32));
  b.RandomBits("key_channels", kU32, slots);
  b.RandomBits("used_channels", kU32, {s.rows, tokens, s.kv_heads, slots.back()});
  for (const char* state : {"key_scale", "value_scale", "key_channels"}) b.AliasedOutput(state);
}

void AddState(Builder& b, const CacheShape& s, DType stored, int64_t tokens) {
  AddCache(b, s, stored);
  b.Ints("filled", {s.rows}, [&] { return b.Wild(s.capacity / 2); });
  b.Bools("overflowed", {s.rows});
  if (b.OneIn(2)) b.Ints("lengths", {s.rows}, [&] { return b.Wild(tokens); });
  for (const char* state : {"cached_key", "cached_value", "filled", "overflowed"}) {
    b.AliasedOutput(state);
  }
  if (stored != kS8) return;
  b.AliasedOutput("key_scale");
  b.AliasedOutput("value_scale");
}

void Append(Builder& b, DType stored, int64_t tokens) {
  const CacheShape s = CacheShapeOf(b, 9);
  AddState(b, s, stored, tokens);
  b.Normals("key", b.FloatType(), {s.rows, tokens, s.kv_heads, s.key_dim});
  b.Normals("value", b.FloatType(), {s.rows, tokens, s.kv_heads, s.value_dim});
}

}  // namespace

void AddAttentionCases(Suite& suite) {
  for (const DType stored : {kF32, kBF16, kF16, kS8}) {
    // With int8, queries and weights may be rounded to 16 bits, in tiles that follow the lanes.
    const double tolerance = stored == kS8 ? 3e-4 : kRounding;
    const auto add = [&](int64_t queries, int64_t capacity) {
      suite.Add("attention", tolerance,
                [&](Builder& b) { Attention(b, stored, queries, capacity); });
    };
    for (const int64_t capacity : kAwkwardSizes) add(1, capacity);
    for (const int64_t capacity : {300, 700}) add(1, capacity);
    for (const int64_t queries : {0, 2, 5, 16, 17, 31}) {
      for (const int64_t capacity : {1, 18, 101}) add(queries, capacity);
    }
    add(50, 200);
    for (const int64_t queries : {0, 1, 3, 17, 60}) {
      for (const int64_t capacity : {0, 5, 31, 110}) {
        Case forward;
        while (forward.results.size() < 2) {
          forward =
              suite.Make("attention", [&](Builder& b) { Attention(b, stored, queries, capacity); });
        }
        // The gradients of a scale, a sink or a slope are long sums whose terms cancel.
        suite.Add("attention_backward", 10 * kRounding,
                  [&](Builder& b) { AttentionBackward(b, forward); });
      }
    }
    for (const int64_t tokens : {0, 1, 4, 30, 30, 90}) {
      for (const int64_t capacity : {17, 290}) {
        suite.Add("paged_attention", tolerance,
                  [&](Builder& b) { PagedAttention(b, stored, tokens, capacity); });
      }
    }
    for (const int64_t tokens : {0, 1, 1, 1, 2, 3, 5, 12}) {
      suite.Add("kv_cache_append", kExact, [&](Builder& b) { Append(b, stored, tokens); });
      suite.Add("paged_kv_cache_write", kExact,
                [&](Builder& b) { PagedWrite(b, stored, 2 * tokens); });
    }
  }
}

}  // namespace jaxops::test
