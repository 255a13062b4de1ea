// Attention for a few queries, or for one at a time. Each group's keys are cut into spans that
// threads take separately; the cuts depend only on how many keys it has, and so does the rounding.
#include "cpu/ops/attention/decode_span.h"

namespace jaxops::attention {
namespace {

constexpr int64_t kSpanTokens = 256;  // Unless that makes too many.
constexpr int64_t kMaxSpans = 32;
// Spans are run in waves of about this much unmerged output, which bounds the memory.
constexpr int64_t kWaveFloats = 256 << 10;

// Keys [low, high) of a group or, with `kv_indices`, those entries of its indices.
struct Span {
  const Group* group;
  int64_t low, high;
};

// With `kv_indices`, each query lists keys of its own.
int64_t QueriesPerGroup(const AttentionArgs& args) {
  return args.indices || args.queries <= kMaxLoneQueries ? 1 : args.queries;
}
int64_t ColumnsPerGroup(const AttentionArgs& args) { return QueriesPerGroup(args) * args.group; }

// Describes group `index`, and adds its spans to `spans`: at least one, which may be empty.
void Plan(const AttentionArgs& args, int64_t index, int64_t first_span, Group& group, Span* spans) {
  // The groups of a KV head are neighbours, so that they find each other's keys in the cache.
  const int64_t queries = QueriesPerGroup(args);
  const int64_t first_query = index * queries % args.queries, head = index * queries / args.queries;
  const int64_t row = head / args.kv_heads;
  const SequenceLengths lengths = args.Lengths(row);
  const int64_t real_queries = Clamp(lengths.queries - first_query, 0, queries);
  KeyRange visible = {};
  for (int64_t i = 0; i < real_queries; ++i) {
    visible = Hull(visible, args.Visible(lengths, first_query + i));
  }

  const bool listed = args.indices && visible.low < visible.high;
  const auto [low, high] = listed ? KeyRange{0, args.indices.dims[1]} : visible;
  const int64_t tokens = std::max<int64_t>(high - low, 0);
  const int64_t most = std::max(kSpanTokens, RoundUp(CeilDiv(tokens, kMaxSpans), kTileTokens));
  const int64_t size = PartSize(tokens, most, Transposes(ColumnsPerGroup(args)));
  const int64_t count = tokens ? CeilDiv(tokens, size) : 1;
  group = {row,     head % args.kv_heads, first_query, real_queries * args.group, lengths,
           visible, first_span,           count};
  for (int64_t i = 0; i < count; ++i) {
    spans[first_span + i] = {&group, low + i * size, low + std::min((i + 1) * size, tokens)};
  }
}

KeyList ListKeys(const AttentionArgs& args, const Span& span, int32_t* keys) {
  const Group& group = *span.group;
  int64_t count = 0;
  if (args.indices) {
    const auto* indices =
        args.indices.Row<int32_t>(group.row, group.first_query * args.indices.dims[1]);
    const auto [low, high] = group.visible;
    for (int64_t i = span.low; i < span.high; ++i) {
      keys[count] = indices[i];
      count += (indices[i] >= low) & (indices[i] < high);
    }
  } else {
    count = span.high - span.low;
    for (int64_t i = 0; i < count; i += kLanes) {
      StoreBits((Uints)Iota() + static_cast<uint32_t>(span.low + i), keys + i);
    }
  }
  const Ints last = Splat(count ? keys[count - 1] : 0);
  for (int64_t i = 0; i < kTileTokens; i += kLanes) StoreBits(last, keys + count + i);
  return {keys, count};
}

void AttendSpans(const AttentionArgs& args, const Span* spans, int64_t count, Softmax* results,
                 float* weighted) {
  int64_t room = 0;
  for (int64_t i = 0; i < count; ++i) room = std::max(room, spans[i].high - spans[i].low);
  room = Padded(room) + kTileTokens;
  const Scratch<int32_t> lists(2 * room);
  const int64_t columns = ColumnsPerGroup(args);
  SpanKernel kernel(args, columns);
  KeyList upcoming = ListKeys(args, spans[0], lists);
  for (int64_t i = 0; i < count; ++i) {
    const KeyList listed = upcoming;
    const Span& next = spans[std::min(i + 1, count - 1)];
    if (i + 1 < count) upcoming = ListKeys(args, next, lists + (i + 1) % 2 * room);
    Addresses next_keys;
    next_keys.Locate(KeysOf(args, next.group->row, next.group->kv_head), upcoming.keys,
                     kTileTokens);
    kernel.Run(*spans[i].group, listed, next_keys, results + i * columns,
               weighted + i * columns * Padded(args.value_dim));
  }
}

// Combines one column of `spans` spans, which lie `step` columns apart, and stores its results.
void Merge(const AttentionArgs& args, QueryHead at, int64_t spans, int64_t step,
           const Softmax* softmax, const float* weighted) {
  float peak = -kInfinity, total = 0, shares[kMaxSpans] = {};
  for (int64_t i = 0; i < spans; ++i) peak = std::max(peak, shares[i] = softmax[i * step].peak);
  for (int64_t i = 0; i < spans; i += kLanes) {
    Store(ExpOfNonPositive(Load(shares + i) - Origin(Splat(peak))), shares + i);
  }
  for (int64_t i = 0; i < spans; ++i) total += shares[i] * softmax[i * step].total;
  total *= Soundness(args, at.row);
  StoreResidual(args, at, peak, total);
  WithFloat(args.out.dtype, [&, stride = step * Padded(args.value_dim)]<typename T>(T*) {
    T* out = args.out.Row<T>(at.row, at.Index(args) * args.value_dim);
    ForEachVector(args.value_dim, [&](int64_t channel, auto lanes) {
      Floats sum = {};
      for (int64_t i = 0; i < spans; ++i) {
        sum = MulAdd(Load(weighted + i * stride + channel), Splat(shares[i]), sum);
      }
      Store(Normalised(sum, Splat(total)), out + channel, lanes);
    });
  });
}

void MergeGroups(const AttentionArgs& args, const Group* groups, int64_t count,
                 const Softmax* softmax, const float* weighted) {
  const int64_t columns = ColumnsPerGroup(args);
  const Scratch<QueryHead> at(columns);
  for (const Group* group = groups; group < groups + count; ++group) {
    ListColumns(args, group->row, group->kv_head, group->first_query * args.group, columns, at);
    for (int64_t c = 0; c < columns; ++c) {
      const int64_t first = group->first_span * columns + c;
      Merge(args, at[c], c < group->real_columns ? group->spans : 0, columns, softmax + first,
            weighted + first * Padded(args.value_dim));
    }
  }
}

}  // namespace

void Decode(const AttentionArgs& args, Threads& threads) {
  const int64_t all_groups = args.rows * args.kv_heads * (args.queries / QueriesPerGroup(args));
  const int64_t columns = ColumnsPerGroup(args), span_floats = columns * Padded(args.value_dim);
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

    const Scratch<Softmax> softmax(span_count * columns);
    const Scratch<float> weighted(span_count * span_floats);
    const int64_t token_work = columns * (args.key_dim + args.value_dim) / 8;
    const int64_t span_work = tokens / span_count * token_work + span_floats;
    threads.ForRanges(span_count, span_work, [&](int64_t begin, int64_t end) {
      AttendSpans(args, spans + begin, end - begin, softmax + begin * columns,
                  weighted + begin * span_floats);
    });
    const int64_t group_work = span_count / group_count * span_floats / 4;
    threads.ForRanges(group_count, group_work, [&](int64_t begin, int64_t end) {
      MergeGroups(args, groups + begin, end - begin, softmax, weighted);
    });
  }
}

}  // namespace jaxops::attention
