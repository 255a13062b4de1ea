#include "cpu/ops/attention/attention.h"

namespace jaxops::attention {
namespace {

Tokens TokensOf(const AttentionArgs& args, const Tensor& tensor, const Tensor& scales, int64_t row,
                int64_t kv_head) {
  const int64_t width = tensor.dims[2], first = args.VectorIndex(kv_head, 0);
  return {tensor.Row<char>(row, first * width), args.token_stride() * width * SizeOf(tensor.dtype),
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

void Attention(Call& call, Threads& threads) {
  const AttentionArgs args = ReadAttentionArgs(call);
  if (args.rows == 0 || args.queries == 0 || args.heads == 0) return;
  const bool many =
      args.queries > kMaxLoneQueries && args.queries * args.group > kMaxDecodedColumns;
  (many && !args.indices ? Prefill : Decode)(args, threads);
}

JAXOPS_HANDLER("attention", Attention);

}  // namespace

Tokens KeysOf(const AttentionArgs& args, int64_t row, int64_t kv_head) {
  return TokensOf(args, args.key, args.key_scale, row, kv_head);
}

Tokens ValuesOf(const AttentionArgs& args, int64_t row, int64_t kv_head) {
  return TokensOf(args, args.value, args.value_scale, row, kv_head);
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
