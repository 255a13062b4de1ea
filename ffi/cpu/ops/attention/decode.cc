// Attention for one query at a time. Each group's keys are cut into spans that
// threads take separately; the cuts depend only on how many keys it has, and so does the rounding.
#include "cpu/ops/attention/decode_span.h"

namespace jaxops::attention {
namespace {

constexpr int64_t kSpanTokens = 256;  // Unless that makes too many.
constexpr int64_t kMaxSpans = 32;
// Spans are run in waves of about this much unmerged output, which bounds the memory.
constexpr int64_t kWaveFloats = 256 << 10;

// Some of a group's candidates.
struct Span {
  const Group* group;
  int64_t low, high;
  int64_t first_column;
  int64_t work_before;  // In its wave.
};

bool HasSmallPages(const AttentionArgs& args) {
  return args.table && args.table.page_size < kSpanTokens;
}

KeyList ListKeys(const AttentionArgs& args, const Span& span, int32_t* keys, int32_t* paged_slots) {
  const Sequence& sequence = *span.group->sequence;
  const int64_t query = span.group->query;
  int32_t* const slots = args.table ? paged_slots : keys;
  int64_t count = span.high - span.low;
  bool is_run = true;
  const auto keep = [&](const int32_t* candidates, auto is_kept) {
    is_run = false;
    for (int64_t i = 0, all = std::exchange(count, 0); i < all; ++i) {
      const int32_t key = candidates[i], slot = args.table ? slots[i] : key;
      keys[count] = key;
      slots[count] = slot;
      count += is_kept(key, slot);
    }
  };
  if (args.indices) {
    keep(args.indices.Row<int32_t>(sequence.row, query * args.indices.dims[1] + span.low),
         [seen = span.group->visible](int32_t key, int32_t) {
           return (key >= seen.low) & (key < seen.high);
         });
  } else {
    ListRun(span.low, count, keys);
  }
  if (args.table && ListSlots(args, sequence, {span.low, span.high}, slots)) {
    keep(keys, [](int32_t, int32_t slot) { return slot != kNowhere; });
  }
  if (sequence.SeesOtherIds(query)) {
    const int32_t own = *args.query_segments.Row<int32_t>(sequence.row, query);
    const int32_t* ids = args.key_segments.Row<int32_t>(sequence.row);
    keep(keys, [=](int32_t key, int32_t) { return ids[key] == own; });
  }
  const Ints last = Splat(count ? slots[count - 1] : 0);
  for (int64_t i = 0; i < kTileTokens; i += kLanes) StoreBits(last, slots + count + i);
  return {keys, slots, count, is_run};
}

// Scattered pages miss the TLB. Asked for together and early, their walks overlap.
JAXOPS_INLINE void TouchPages(const Tokens& tokens, const KeyList& listed) {
  constexpr int64_t kTokensApart = 16;
  for (int64_t i = 0; i < listed.count; i += kTokensApart) {
    __builtin_prefetch(tokens.At(listed.slots[i]), 0, 2);
    __builtin_prefetch(tokens.At(listed.slots[i + kTokensApart - 1]), 0, 2);
    if (tokens.scales) __builtin_prefetch(tokens.scales + listed.slots[i], 0, 2);
  }
}

void AttendSpans(const AttentionArgs& args, std::span<const Span> spans, Softmax* results,
                 float* weighted) {
  if (spans.empty()) return;
  int64_t room = 0;
  for (const Span& span : spans) room = std::max(room, span.high - span.low);
  room = Padded(room) + kTileTokens;
  const Scratch<int32_t> lists(4 * room);
  const auto list = [&](size_t i) {
    return ListKeys(args, spans[i], lists + i % 2 * room, lists + (2 + i % 2) * room);
  };
  SpanKernel kernel(args);
  KeyList upcoming = list(0);
  for (size_t i = 0; i < spans.size(); ++i) {
    const KeyList listed = upcoming;
    const Group& next = *spans[std::min(i + 1, spans.size() - 1)].group;
    if (i + 1 < spans.size()) upcoming = list(i + 1);
    const Tokens keys = KeysOf(args, next.sequence->row, next.kv_head);
    Addresses next_keys;
    next_keys.Locate(keys, upcoming.slots, kTileTokens);
    if (HasSmallPages(args) && i + 1 < spans.size()) {
      TouchPages(keys, upcoming);
      TouchPages(ValuesOf(args, next.sequence->row, next.kv_head), upcoming);
    }
    const int64_t first = spans[i].first_column;
    kernel.Run(*spans[i].group, listed, next_keys, results + first,
               weighted + first * Padded(args.value_dim));
  }
}

// Combines one column of `spans` spans, and stores its results.
void Merge(const AttentionArgs& args, QueryHead at, int64_t spans, const Softmax* softmax,
           const float* weighted) {
  const int64_t step = args.group;
  float peak = -kInfinity, total = 0, shares[kMaxSpans] = {};
  for (int64_t i = 0; i < spans; ++i) peak = std::max(peak, shares[i] = softmax[i * step].peak);
  for (int64_t i = 0; i < spans; i += kLanes) {
    Store(ExpOfNonPositive(Load(shares + i) - Origin(Splat(peak))), shares + i);
  }
  for (int64_t i = 0; i < spans; ++i) total += shares[i] * softmax[i * step].total;
  total = FinishSoftmax(args, at, peak, total);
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

void MergeGroups(const AttentionArgs& args, std::span<const Group> groups, const Softmax* softmax,
                 const float* weighted) {
  for (const Group& group : groups) {
    for (int64_t c = 0; c < args.group; ++c) {
      const int64_t first = group.first_column + c;
      Merge(args, group.Column(args, c), group.spans, softmax + first,
            weighted + first * Padded(args.value_dim));
    }
  }
}

// The groups that are computed together, and then merged.
class Wave {
 public:
  Wave(const AttentionArgs& args, int64_t all_groups, Threads& threads)
      : args_(args),
        threads_(threads),
        column_floats_(Padded(args.value_dim) + 2),
        least_spans_(kMaxSpans * threads.count()),
        groups_(std::min(all_groups, most_spans())),
        spans_(std::min(all_groups * kMaxSpans, most_spans())) {}

  // Adds a group with at least one span, which may be empty.
  void Add(const Sequence& sequence, int64_t kv_head, int64_t query) {
    const KeyRange visible = sequence.Visible(query);
    const bool listed = args_.indices && visible.low < visible.high;
    const auto [low, high] = listed ? KeyRange{0, args_.indices.dims[1]} : visible;
    const int64_t tokens = std::max<int64_t>(high - low, 0);
    const int64_t most = std::max(kSpanTokens, RoundUp(CeilDiv(tokens, kMaxSpans), kTileTokens));
    const int64_t size = PartSize(args_, tokens, most);
    const int64_t count = tokens ? CeilDiv(tokens, size) : 1;
    groups_[group_count_++] = {&sequence,           kv_head, query, visible,
                               {low, low + tokens}, size,    count, columns_};
    span_count_ += count;
    columns_ += count * args_.group;
    if (span_count_ >= least_spans_ && columns_ * column_floats_ >= kWaveFloats) Run();
  }

  void Run() {
    if (span_count_ == 0) return;
    const int64_t width = Padded(args_.value_dim), span_work = CeilDiv(ListSpans(), span_count_);
    const Scratch<Softmax> softmax(columns_);
    const Scratch<float> weighted(columns_ * width);
    // Spans differ in size, so threads divide the work, and take the spans that start in theirs.
    const auto span_at = [&](int64_t item) {
      return std::partition_point(spans_.data(), spans_ + span_count_, [&](const Span& span) {
        return span.work_before + span_work / 2 < item * span_work;
      });
    };
    threads_.ForRanges(span_count_, span_work, [&](int64_t begin, int64_t end) {
      AttendSpans(args_, {span_at(begin), end == span_count_ ? spans_ + span_count_ : span_at(end)},
                  softmax, weighted);
    });
    const int64_t group_work = columns_ / group_count_ * width / 4;
    threads_.ForRanges(group_count_, group_work, [&](int64_t begin, int64_t end) {
      MergeGroups(args_, {groups_ + begin, groups_ + end}, softmax, weighted);
    });
    group_count_ = span_count_ = columns_ = 0;
  }

 private:
  // Returns their work. Small pages hold their heads side by side, so there the heads of a sequence
  // take turns, and share the walks of page tables and what the hardware fetches ahead.
  int64_t ListSpans() {
    const bool take_turns = HasSmallPages(args_);
    Span* span = spans_;
    int64_t work = 0;
    for (const Group *first = groups_, *end = first; end < groups_ + group_count_; first = end) {
      int64_t most = 0;
      do {
        most = std::max(most, end++->spans);
      } while (take_turns && end < groups_ + group_count_ && end->sequence == first->sequence);
      for (int64_t i = 0; i < most; ++i) {
        for (const Group* group = first; group < end; ++group) {
          if (i >= group->spans) continue;
          const int64_t low = group->candidates.low + i * group->span_size;
          const int64_t high = std::min(low + group->span_size, group->candidates.high);
          *span++ = {group, low, high, group->first_column + i * args_.group, work};
          work +=
              args_.group * ((high - low) * (args_.key_dim + args_.value_dim) / 8 + column_floats_);
        }
      }
    }
    return work;
  }

  int64_t most_spans() const {
    return std::max(least_spans_, kWaveFloats / (args_.group * column_floats_)) + kMaxSpans;
  }

  const AttentionArgs& args_;
  Threads& threads_;
  const int64_t column_floats_, least_spans_;
  const Scratch<Group> groups_;
  const Scratch<Span> spans_;
  int64_t group_count_ = 0, span_count_ = 0, columns_ = 0;
};

}  // namespace

void Decode(const AttentionArgs& args, std::span<const Sequence> sequences, Threads& threads) {
  Wave wave(args, args.rows * args.kv_heads * args.queries, threads);
  for (const Sequence& sequence : sequences) {
    // The groups of a KV head are neighbours, so that they find each other's keys in the cache.
    for (int64_t kv_head = 0; kv_head < args.kv_heads; ++kv_head) {
      for (int64_t query = sequence.begin; query < sequence.end; ++query) {
        wave.Add(sequence, kv_head, query);
      }
    }
  }
  wave.Run();
}

}  // namespace jaxops::attention
