#include "cpu/ops/attention/attention.h"

#include "cpu/ops/attention/segments.h"

namespace jaxops::attention {
namespace {

Tokens TokensOf(const AttentionArgs& args, const Tensor& tensor, int64_t width,
                const Tensor& scales, int64_t row, int64_t kv_head) {
  const int64_t first = args.VectorIndex(kv_head, 0);
  return {tensor.Row<char>(row, first * width), args.slot_stride * width * SizeOf(tensor.dtype),
          width, tensor.dtype, scales ? scales.Row<float>(row, first) : nullptr};
}

// Entries [first, first + count) of a bias or mask, as floats.
template <typename T, typename Lanes>
JAXOPS_INLINE Floats LoadEntries(const T* line, int64_t key_stride, int64_t first, Lanes lanes) {
  return key_stride ? Load(line + first, lanes) : Splat(Load(line, FirstLanes{1})[0]);
}

void HideRestOfVector(float* terms, int64_t count) {
  std::fill(terms + count, terms + Padded(count), -kInfinity);
}

void FillPadding(const AttentionArgs& args, int64_t row, int64_t begin, int64_t end) {
  if (begin >= end) return;
  const int64_t first = begin * args.heads, count = (end - begin) * args.heads;
  const bool is_lost = args.Overflowed(row);
  WithFloat(args.out.dtype, [&, x = Splat(is_lost ? NAN : 0.0f)]<typename T>(T*) {
    T* out = args.out.Row<T>(row, first * args.value_dim);
    ForEachVector(count * args.value_dim, [&](int64_t i, auto lanes) { Store(x, out + i, lanes); });
  });
  if (!args.residual) return;
  std::fill_n(args.residual.Row<float>(row, first), count, is_lost ? NAN : -kInfinity);
}

// It does not depend on the heads, so that all longer pieces of a prompt round alike.
bool IsPrompt(const AttentionArgs& args, const Sequence& sequence) {
  const int64_t padded_queries = args.table ? sequence.end - sequence.begin : args.queries;
  return !args.indices && padded_queries > kMaxLoneQueries;
}

void Attend(const AttentionArgs& args, Threads& threads) {
  if (args.rows == 0 || args.queries == 0 || args.heads == 0) return;
  const Scratch<Segment> segments(args.query_segments ? args.rows * args.queries : 0);
  FindSegments(args, threads, segments);
  const int64_t most = args.rows * args.sequences_per_row();
  const Scratch<Sequence> prompts(most), steps(most);
  size_t prompt_count = 0, step_count = 0;
  for (int64_t row = 0; row < args.rows; ++row) {
    int64_t done = 0;
    for (int64_t i = 0; i < args.sequences_per_row(); ++i) {
      Sequence sequence = {args.Sequence(row, i),
                           args.query_segments ? segments + row * args.queries : nullptr};
      sequence.begin = std::max(sequence.begin, done);  // No two may write one result.
      if (sequence.begin >= sequence.end) continue;
      (IsPrompt(args, sequence) ? prompts[prompt_count++] : steps[step_count++]) = sequence;
      FillPadding(args, row, done, sequence.begin);
      done = sequence.end;
    }
    FillPadding(args, row, done, args.queries);
  }
  if (prompt_count) Prefill(args, {prompts.data(), prompt_count}, threads);
  if (step_count) Decode(args, {steps.data(), step_count}, threads);
}

void Attention(Call& call, Threads& threads) { Attend(ReadAttentionArgs(call), threads); }
void PagedAttention(Call& call, Threads& threads) { Attend(ReadPagedAttentionArgs(call), threads); }

JAXOPS_HANDLER("attention", Attention);
JAXOPS_HANDLER("paged_attention", PagedAttention);

}  // namespace

Tokens KeysOf(const AttentionArgs& args, int64_t row, int64_t kv_head) {
  return TokensOf(args, args.key, args.key_dim, args.key_scale, row, kv_head);
}

Tokens ValuesOf(const AttentionArgs& args, int64_t row, int64_t kv_head) {
  return TokensOf(args, args.value, args.value_dim, args.value_scale, row, kv_head);
}

bool ListSlots(const AttentionArgs& args, const Sequence& sequence, KeyRange keys, int32_t* to) {
  const int64_t count = keys.high - keys.low, page_size = args.table.page_size;
  if (!args.table) {
    ListRun(keys.low, count, to);
    return false;
  }
  bool has_holes = false;
  const int32_t* page = sequence.pages + keys.low / page_size;
  for (int64_t i = 0, offset = keys.low % page_size; i < count; ++page, offset = 0) {
    const int64_t first = args.table.FirstSlot(*page),
                  run = std::min(page_size - offset, count - i);
    if (first == kNowhere) {
      has_holes = true;
      std::fill_n(to + i, run, kNowhere);
    } else {
      ListRun(first + offset, run, to + i);
    }
    i += run;
  }
  return has_holes;
}

void ListColumns(const AttentionArgs& args, int64_t row, int64_t kv_head, int64_t first,
                 int64_t count, QueryHead* to) {
  int64_t query = first / args.group, member = first % args.group;
  for (int64_t i = 0; i < count; ++i) {
    to[i] = {row, query, kv_head * args.group + member};
    if (++member == args.group) {
      member = 0;
      ++query;
    }
  }
}

void LoadTerms(const AttentionArgs& args, QueryHead at, int64_t first, int64_t count, float* to) {
  if (args.bias) {
    WithFloat(args.bias.dtype, [&]<typename T>(T*) {
      const T* line = args.bias.Keys<T>(at.row, at.head, at.query);
      ForEachVector(count, [&, stride = args.bias.key_stride()](int64_t i, auto lanes) {
        Store(LoadEntries(line, stride, first + i, lanes), to + i);
      });
    });
  } else {
    std::fill_n(to, Padded(count), 0.0f);
  }
  if (args.mask) {
    const int8_t* line = args.mask.Keys<int8_t>(at.row, at.head, at.query);
    ForEachVector(count, [&, stride = args.mask.key_stride()](int64_t i, auto lanes) {
      const Floats shown = LoadEntries(line, stride, first + i, lanes);
      Store(shown == 0 ? Splat(-kInfinity) : Load(to + i), to + i);
    });
  }
  HideRestOfVector(to, count);
}

void GatherTerms(const AttentionArgs& args, QueryHead at, const int32_t* keys, int64_t count,
                 float* to) {
  if (args.bias) {
    WithFloat(args.bias.dtype, [&]<typename T>(T*) {
      const T* line = args.bias.Keys<T>(at.row, at.head, at.query);
      const Scratch<T> gathered(count);
      for (int64_t i = 0; i < count; ++i) gathered[i] = line[keys[i] * args.bias.key_stride()];
      Convert(gathered.data(), count, to);
    });
  } else {
    std::fill_n(to, count, 0.0f);
  }
  if (args.mask) {
    const int8_t* line = args.mask.Keys<int8_t>(at.row, at.head, at.query);
    for (int64_t i = 0; i < count; ++i) {
      to[i] = line[keys[i] * args.mask.key_stride()] ? to[i] : -kInfinity;
    }
  }
  HideRestOfVector(to, count);
}

}  // namespace jaxops::attention
