// Attention for one query at a time. The heads of a group go through their keys together, so each
// is read once. A query's keys are cut into spans that threads take separately; the cuts depend
// only on how many keys it has, and so does the rounding.
#include <numeric>

#include "cpu/ops/attention/decode_products.h"

namespace jaxops::attention {
namespace {

constexpr int64_t kMinSpanTokens = 256;
constexpr int64_t kMaxSpans = 32;
// Spans are run in waves of about this much unmerged output, which bounds the memory.
constexpr int64_t kWaveFloats = 256 << 10;

// The heads of one query that share a KV head.
struct Group {
  int64_t row, query, kv_head;
  KeyRange visible;
  int64_t first_span, spans;
};

// Keys [low, high) of a group or, with `kv_indices`, those entries of its indices.
struct Span {
  const Group* group;
  int64_t low, high;
};

struct Softmax {
  float peak, total;
};

// Keys or values, in the form that the products read.
class Source {
 public:
  explicit Source(const Tokens& tokens)
      : tokens_(tokens),
        in_place_(tokens.width % kLanes == 0),
        copies_(in_place_ ? 0 : kTileTokens * width()) {}

  int64_t width() const { return Padded(tokens_.width); }
  DType dtype() const { return in_place_ ? tokens_.dtype : DType::kF32; }
  Listed Stored(const int32_t* list) const { return {tokens_.data, tokens_.stride, list}; }

  // Tokens that end inside a vector are copied and padded, which spares the products a tail.
  Listed Read(const int32_t* list, int64_t count) {
    if (in_place_) return Stored(list);
    std::iota(in_order_, in_order_ + kTileTokens, 0);
    for (int64_t i = 0; i < Padded(count); ++i) {
      WidenPadded(tokens_[list[i]], tokens_.dtype, tokens_.width, 1, copies_ + i * width());
    }
    return {reinterpret_cast<char*>(copies_.data()), width() * int{sizeof(float)}, in_order_};
  }

  // Multiplies each head's scores or weights by their tokens' scales, if there are any.
  void Rescale(const int32_t* list, int64_t count, int64_t heads, float* scores) const {
    if (!tokens_.scales) return;
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats scales = Scales(list + i);
      for (int64_t head = 0; head < heads; ++head) {
        float* at = scores + head * kTileTokens + i;
        Store(Load(at) * scales, at);
      }
    }
  }

  void PrefetchScales(const int32_t* list, int64_t step) const {
    for (int64_t i = 0; tokens_.scales && i < kTileTokens; i += step) {
      __builtin_prefetch(tokens_.scales + list[i]);
    }
  }

 private:
  Floats Scales(const int32_t* list) const {
    const Ints breaks = LoadBits<Ints>(list) - Iota() != list[0];
    if (!GreaterBits(Ints{}, breaks)) return Load(tokens_.scales + list[0]);
    Floats scales;
    JAXOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) scales[i] = tokens_.scales[list[i]];
    return scales;
  }

  const Tokens tokens_;
  const bool in_place_;
  const Scratch<float> copies_;
  int32_t in_order_[kTileTokens];
};

// Lists a span's keys, and returns how many there are. Two more tiles follow them: the next keys
// of the group where those are known, or else the last one again.
int64_t ListKeys(const AttentionArgs& args, const Span& span, int32_t* list) {
  const Group& group = *span.group;
  if (!args.indices) {
    const int64_t count = span.high - span.low;
    const Uints last = static_cast<uint32_t>(group.visible.high - 1) + Uints{};
    for (int64_t i = 0; i < count + 2 * kTileTokens; i += kLanes) {
      StoreBits(Min((Uints)Iota() + static_cast<uint32_t>(span.low + i), last), list + i);
    }
    return count;
  }
  const int32_t* indices = args.indices.Row<int32_t>(group.row, group.query * args.indices.dims[1]);
  int64_t count = 0;
  for (int64_t i = span.low; i < span.high; ++i) {
    list[count] = indices[i];
    count += (indices[i] >= group.visible.low) & (indices[i] < group.visible.high);
  }
  if (count > 0) std::fill_n(list + count, 2 * kTileTokens, list[count - 1]);
  return count;
}

// Applies the cap and the terms to one head's raw scores, and hides the rest of the last vector.
void Adjust(const AttentionArgs& args, QueryHead at, const int32_t* list, int64_t count,
            float* scores) {
  if (const float cap = args.softcap) {
    for (int64_t i = 0; i < count; i += kLanes) Store(Capped(Load(scores + i), cap), scores + i);
  }
  if (args.bias || args.mask) {
    float terms[kTileTokens];
    args.indices ? GatherTerms(args, at, list, count, terms)
                 : LoadTerms(args, at, list[0], count, terms);
    for (int64_t i = 0; i < count; i += kLanes) {
      Store(WithTerms(Load(scores + i), Load(terms + i)), scores + i);
    }
  } else if (const int rest = count % kLanes) {
    float* last = scores + count - rest;
    Store(Iota() < rest ? Load(last) : -kInfinity, last);
  }
}

// Turns scores into weights, and returns the factor by which earlier weights shrink.
float Advance(Softmax& softmax, float* scores, int64_t count) {
  Floats peaks = Splat(softmax.peak), totals = {};
  for (int64_t i = 0; i < count; i += kLanes) peaks = Max(Load(scores + i), peaks);
  const float peak = MaxOf(peaks);
  const Floats origin = Origin(Splat(peak));
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weights = ExpOfNonPositive(Load(scores + i) - origin);
    Store(weights, scores + i);
    totals += weights;
  }
  const float decay = ExpOfNonPositive(softmax.peak - origin)[0];
  softmax = {peak, softmax.total * decay + Sum(totals)};
  return decay;
}

// Calls `f(element type, head count, first head)` for even shares of a group's heads.
template <typename F>
void ForEachShare(DType dtype, int64_t heads, F f) {
  WithElement(dtype, [&](auto* type) {
    for (int64_t first = 0, left = CeilDiv(heads, kMaxHeads); left > 0; --left) {
      const int64_t share = left == 1 ? heads - first : (heads - first) / left;
      WithConstant<kMaxHeads>(share, [&](auto count) { f(type, count, first); });
      first += share;
    }
  });
}

// Leaves each head's softmax over the span in `result`, and its sum of values in `weighted`.
void Attend(const AttentionArgs& args, const Span& span, Softmax* result, float* weighted) {
  const Group& group = *span.group;
  const int64_t heads = args.group;
  const auto at = [&](int64_t head) {
    return QueryHead{group.row, group.query, group.kv_head * heads + head};
  };
  Source keys(KeysOf(args, group.row, group.kv_head));
  Source values(ValuesOf(args, group.row, group.kv_head));
  const Scratch<int32_t> listed(Padded(span.high - span.low) + 2 * kTileTokens);
  const Scratch<float> queries(heads * keys.width()), scores(heads * kTileTokens), decay(heads);
  const Scratch<Softmax> softmax(heads);  // `result` shares cache lines with other threads' spans.
  const int64_t total = ListKeys(args, span, listed);
  for (int64_t head = 0; head < heads; ++head) {
    LoadQuery(args, at(head), queries + head * keys.width());
    softmax[head] = {-kInfinity, 0};
  }
  std::fill_n(weighted, heads * values.width(), 0.0f);

  for (int64_t first = 0; first < total; first += kTileTokens) {
    const int32_t* list = listed + first;
    const int64_t count = std::min(kTileTokens, total - first);
    keys.PrefetchScales(list, args.indices ? 1 : kLanes);
    values.PrefetchScales(list, args.indices ? 1 : kLanes);

    const Listed tile_keys = keys.Read(list, count);
    ForEachShare(keys.dtype(), heads, [&]<typename T>(T*, auto share, int64_t head) {
      ScoreKeys<T, share>(queries + head * keys.width(), tile_keys, count, keys.width(),
                          values.Stored(list), scores + head * kTileTokens);
    });
    keys.Rescale(list, count, heads, scores);
    for (int64_t head = 0; head < heads; ++head) {
      Adjust(args, at(head), list, count, scores + head * kTileTokens);
      decay[head] = Advance(softmax[head], scores + head * kTileTokens, count);
    }
    values.Rescale(list, count, heads, scores);
    const Listed tile_values = values.Read(list, count);
    ForEachShare(values.dtype(), heads, [&]<typename T>(T*, auto share, int64_t head) {
      WeighValues<T, share>(scores + head * kTileTokens, tile_values, count, values.width(),
                            keys.Stored(list + kTileTokens), decay + head,
                            weighted + head * values.width());
    });
  }
  std::copy_n(softmax.data(), heads, result);
}

// Combines a group's spans, in order, and stores its results.
void Merge(const AttentionArgs& args, const Group& group, const Softmax* softmax, float* weighted) {
  const int64_t width = Padded(args.value_dim);
  for (int64_t head = 0; head < args.group; ++head) {
    const int64_t first = group.first_span * args.group + head;
    Softmax merged = softmax[first];
    float* sum = weighted + first * width;
    for (int64_t span = 1; span < group.spans; ++span) {
      const int64_t index = first + span * args.group;
      const float peak = std::max(merged.peak, softmax[index].peak);
      const Floats own = ExpOfNonPositive(merged.peak - Origin(Splat(peak)));
      const Floats other = ExpOfNonPositive(softmax[index].peak - Origin(Splat(peak)));
      merged = {peak, merged.total * own[0] + softmax[index].total * other[0]};
      for (int64_t i = 0; i < width; i += kLanes) {
        Store(MulAdd(Load(sum + i), own, Load(weighted + index * width + i) * other), sum + i);
      }
    }
    const QueryHead at = {group.row, group.query, group.kv_head * args.group + head};
    StoreResult(args, at, merged.peak, merged.total, sum);
  }
}

// Describes group `index`, and adds its spans to `spans`: at least one, which may be empty.
void Plan(const AttentionArgs& args, int64_t index, int64_t first_span, Group& group, Span* spans) {
  // The queries of a KV head are neighbours, so that they find each other's keys in the cache.
  const int64_t query = index % args.queries, head = index / args.queries;
  const int64_t row = head / args.kv_heads;
  const KeyRange visible = args.Visible(args.Lengths(row), query);
  const bool listed = args.indices && visible.low < visible.high;
  const auto [low, high] = listed ? KeyRange{0, args.indices.dims[1]} : visible;
  const int64_t tokens = std::max<int64_t>(high - low, 0);
  const int64_t size = std::max(kMinSpanTokens, RoundUp(CeilDiv(tokens, kMaxSpans), kTileTokens));
  const int64_t count = std::max<int64_t>(CeilDiv(tokens, size), 1);
  group = {row, query, head % args.kv_heads, visible, first_span, count};
  for (int64_t i = 0; i < count; ++i) {
    spans[first_span + i] = {&group, low + i * size, low + std::min((i + 1) * size, tokens)};
  }
}

}  // namespace

void Decode(const AttentionArgs& args, Threads& threads) {
  const int64_t all_groups = args.rows * args.kv_heads * args.queries;
  const int64_t span_floats = args.group * Padded(args.value_dim);
  const int64_t wave_spans =
      std::max<int64_t>(kWaveFloats / (span_floats + kLanes), kMaxSpans * threads.count());
  const Scratch<Group> groups(std::min(wave_spans, all_groups));
  const Scratch<Span> spans(std::min(wave_spans, all_groups * kMaxSpans) + kMaxSpans);
  for (int64_t next = 0; next < all_groups;) {
    int64_t group_count = 0, span_count = 0, tokens = 0;
    for (; next < all_groups && span_count < wave_spans; ++next) {
      Plan(args, next, span_count, groups[group_count], spans);
      span_count += groups[group_count++].spans;
    }
    for (int64_t i = 0; i < span_count; ++i) tokens += spans[i].high - spans[i].low;

    const Scratch<Softmax> softmax(span_count * args.group);
    const Scratch<float> weighted(span_count * span_floats);
    const int64_t token_work = args.group * (args.key_dim + args.value_dim) / 8;
    const int64_t span_work = tokens / span_count * token_work + span_floats;
    threads.ForRanges(span_count, span_work, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Attend(args, spans[i], softmax + i * args.group, weighted + i * span_floats);
      }
    });
    const int64_t group_work = span_count / group_count * span_floats / 4;
    threads.ForRanges(group_count, group_work, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) Merge(args, groups[i], softmax, weighted);
    });
  }
}

}  // namespace jaxops::attention
