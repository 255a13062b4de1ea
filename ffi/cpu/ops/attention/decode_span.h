// The softmax of a few columns over a span of their keys, a tile at a time.
#pragma once

#include "cpu/ops/attention/decode_products.h"

namespace jaxops::attention {

// The columns of one query and KV head. They go through its keys together, so each is read once.
struct Group {
  const Sequence* sequence;
  int64_t kv_head, query;
  KeyRange visible;
  KeyRange candidates;  // Those keys or, with `kv_indices`, the entries of its indices.
  int64_t span_size, spans;
  int64_t first_column;  // Of its spans' results, among those of its wave.

  QueryHead Column(const AttentionArgs& args, int64_t index) const {
    return {sequence->row, query, kv_head * args.group + index};
  }
};

// Whether keys are transposed before they are scored.
inline bool Transposes(const AttentionArgs& args) { return args.group >= 8; }

// Some keys, and the slots where they lie, of which the last is repeated to the end of its tile.
struct KeyList {
  const int32_t *keys, *slots;
  int64_t count;
  bool is_run;  // The keys are consecutive.

  KeyList Part(int64_t first, int64_t most) const {
    return {keys + first, slots + first, std::min(most, count - first), is_run};
  }
};

struct Softmax {
  float peak, total;
};

// Keys or values, in the form that the products read.
class Source {
 public:
  explicit Source(const Tokens& tokens)
      : tokens_(tokens),
        in_place_(tokens.width % (tokens.scales ? 2 * kLanes : kLanes) == 0),
        copies_(in_place_ ? 0 : kTileTokens * width()) {}

  // Turns to another head of the same operand.
  void Select(const Tokens& tokens) { tokens_ = tokens; }

  int64_t width() const { return Padded(tokens_.width); }
  DType dtype() const { return in_place_ ? tokens_.dtype : DType::kF32; }
  const Addresses& addresses() const { return addresses_; }
  int64_t stored_bytes() const { return tokens_.width * SizeOf(tokens_.dtype); }  // Of a token.

  void Locate(const int32_t* list, int64_t count) { addresses_.Locate(tokens_, list, count); }

  // Tokens that end inside a vector are copied and padded, which spares the products a tail.
  const Addresses& Read(int64_t count) {
    if (in_place_) return addresses_;
    WithElement(tokens_.dtype, [&]<typename T>(T*) {
      for (int64_t i = 0; i < Padded(count); ++i) {
        float* copy = copies_ + i * width();
        WidenPadded(addresses_.At<T>(i), tokens_.width, 1, copy);
        addresses_.of[i] = reinterpret_cast<char*>(copy);
      }
    });
    return addresses_;
  }

  // Multiplies each column's scores or weights by their tokens' scales, if there are any.
  void Rescale(const int32_t* list, int64_t count, int64_t columns, float* scores) const {
    if (!tokens_.scales) return;
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats scales = Scales(list + i);
      for (int64_t c = 0; c < columns; ++c) {
        float* at = scores + c * kTileTokens + i;
        Store(Load(at) * scales, at);
      }
    }
  }

  // GCC deletes a call to a function that only prefetches, unless it is inlined.
  JAXOPS_INLINE void PrefetchScales(const int32_t* list, int64_t count, int64_t step) const {
    for (int64_t i = 0; tokens_.scales && i < count; i += step) {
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

  Tokens tokens_;
  const bool in_place_;
  const Scratch<float> copies_;
  Addresses addresses_;
};

// Calls `f(count, first)` for even shares of the columns, with the count as a constant.
template <typename T, typename F>
void ForEachShare(int64_t columns, F f) {
  constexpr int kMost = kMaxShare<T>;
  for (int64_t first = 0, left = CeilDiv(columns, kMost); left > 0; --left) {
    const int64_t share = columns - first > (kMost - 1) * left ? kMost
                          : left == 1                          ? columns - first
                                                               : kMost - 1;
    WithConstant<kMost>(share, [&](auto count) { f(count, first); });
    first += share;
  }
}

// The size of the fewest even parts of at most `most` keys, rounded up to what is scored at once.
inline int64_t PartSize(const AttentionArgs& args, int64_t keys, int64_t most) {
  const int64_t size = keys <= most ? keys : CeilDiv(keys, CeilDiv(keys, most));
  return Transposes(args) ? RoundUp(size, kKeysPerBlock) : Padded(size);
}

// One thread's working memory.
class SpanKernel {
 public:
  explicit SpanKernel(const AttentionArgs& args)
      : args_(args),
        scale_step_(args.indices || (args.table && args.table.page_size < kLanes) ? 1 : kLanes),
        keys_(KeysOf(args, 0, 0)),
        values_(ValuesOf(args, 0, 0)),
        queries_(columns_ * keys_.width()),
        scores_(columns_ * kTileTokens),
        transposed_(keys_.width() * kKeysPerBlock),
        peaks_(Padded(columns_)),
        decays_(Padded(columns_)),
        query_scales_(columns_),
        remainder_scales_(columns_),
        weight_scales_(columns_),
        totals_(columns_),
        rounded_queries_(columns_ * keys_.width()),
        rounded_remainders_(columns_ * keys_.width()),
        rounded_weights_(columns_ * kTileTokens),
        lines_(Fetch::RoomFor(std::max(keys_.stored_bytes(), values_.stored_bytes()))) {}

  // Leaves each column's softmax over the listed keys in `result`, and its sum of values in
  // `weighted`. `upcoming` are the keys that this thread will read next.
  void Run(const Group& group, KeyList listed, const Addresses& upcoming, Softmax* result,
           float* weighted) {
    if (&group != group_) Start(group);
    const int64_t tile = PartSize(args_, listed.count, kTileTokens);
    keys_.Locate(listed.slots, tile);
    std::fill_n(peaks_.data(), Padded(columns_), -kInfinity);
    std::fill_n(totals_.data(), columns_, Floats{});
    std::fill_n(weighted, columns_ * values_.width(), 0.0f);
    for (int64_t first = 0; first < listed.count; first += tile) {
      const KeyList part = listed.Part(first, tile);
      const int32_t* list = part.slots;
      const int64_t count = part.count;
      keys_.PrefetchScales(list, count, scale_step_);
      values_.PrefetchScales(list, count, scale_step_);
      values_.Locate(list, tile);
      Score(list, count);
      for (int64_t c = 0; c < columns_; ++c) Adjust(c, part);
      AdvanceSoftmax(count);
      const bool last = first + count == listed.count;
      if (!last) keys_.Locate(list + count, tile);
      Weigh(list, count, last ? upcoming : keys_.addresses(), weighted);
    }
    for (int64_t c = 0; c < columns_; ++c) result[c] = {peaks_[c], Sum(totals_[c])};
  }

 private:
  float* ScoresOf(int64_t column) const { return scores_ + column * kTileTokens; }
  bool rounds_queries() const { return keys_.dtype() == DType::kS8 && !transposes_; }

  bool keeps_halves() const {
#if defined(JAXOPS_HAS_HALF_DOT)
    return args_.query.dtype == DType::kF16 && keys_.dtype() == DType::kF16 && !transposes_ &&
           keys_.width() % (2 * kLanes) == 0;
#else
    return false;
#endif
  }

  void Start(const Group& group) {
    const Sequence& sequence = *group.sequence;
    const int64_t row = sequence.row;
    group_ = &group;
    keys_.Select(KeysOf(args_, row, group.kv_head));
    values_.Select(ValuesOf(args_, row, group.kv_head));
    const int64_t width = keys_.width();
    for (int64_t c = 0; c < columns_; ++c) {
      const int64_t index = group.Column(args_, c).Index(args_);
      WithFloat(args_.query.dtype, [&]<typename T>(T*) {
        const T* query = args_.query.Row<T>(row, index * args_.key_dim);
        WidenPadded(query, args_.key_dim, sequence.scale, queries_ + c * width);
      });
      if (rounds_queries()) {
        RoundQuery(c);
      } else if (keeps_halves()) {
        const void* query = args_.query.Row(row, index * width);
        std::memcpy(rounded_queries_ + c * width, query, width * sizeof(Half));
        query_scales_[c] = sequence.scale;
      }
    }
  }

  // A query too large for 16 bits to resolve its scores gets 16 more, for what those left over.
  void RoundQuery(int64_t column) {
    constexpr float kCoarsestStep = 0x1p-14f;
    const int64_t width = keys_.width(), first = column * width;
    float* const query = queries_ + first;
    const float step = RoundToFactors(query, width, rounded_queries_ + first);
    query_scales_[column] = step;
    remainder_scales_[column] = 0;
    if (!(step > kCoarsestStep)) return;
    for (int64_t i = 0; i < width; ++i) query[i] -= step * rounded_queries_[first + i];
    remainder_scales_[column] = RoundToFactors(query, width, rounded_remainders_ + first) / step;
  }

  void ScoreRemainders(const Addresses& keys, int64_t count) {
    const int64_t width = keys_.width();
    for (int64_t c = 0; c < columns_; ++c) {
      if (remainder_scales_[c] == 0) continue;
      float rest[kTileTokens], *const scores = ScoresOf(c);
      Fetch nothing;
      ScoreKeys<int8_t, 1>(rounded_remainders_ + c * width, keys, count, width, nothing, rest);
      for (int64_t i = 0; i < count; i += kLanes) {
        Store(MulAdd(Load(rest + i), Splat(remainder_scales_[c]), Load(scores + i)), scores + i);
      }
    }
  }

  // For `count` tokens of `fetched`, while as many of `read` pass each share of the columns.
  Fetch Plan(const Source& fetched, const Addresses& at, int64_t count, const Source& read,
             bool in_shares) const {
    int64_t passes = 1;
    WithElement(read.dtype(), [&]<typename T>(T*) {
      if (in_shares) passes = CeilDiv(columns_, kMaxShare<T>);
    });
    const int64_t bytes = passes * Padded(count) * read.width() * SizeOf(read.dtype());
    return {at, Padded(count), fetched.stored_bytes(), bytes, lines_};
  }

  void Score(const int32_t* list, int64_t count) {
    const Addresses& keys = keys_.Read(count);
    Fetch next = Plan(values_, values_.addresses(), count, keys_, !transposes_);
    const int64_t width = keys_.width();
#if defined(JAXOPS_HAS_HALF_DOT)
    if (keeps_halves()) {
      return ForEachShare<Half>(columns_, [&](auto share, int64_t c) {
        ScoreKeys<Half, share, HalfArithmetic>(rounded_queries_ + c * width, keys, count, width,
                                               next, ScoresOf(c));
      });
    }
#endif
    WithElement(keys_.dtype(), [&]<typename T>(T*) {
      if (transposes_) {
        for (int64_t i = 0; i < count; i += kKeysPerBlock) {
          TransposeKeys<T>(keys, i, std::min(kKeysPerBlock, count - i), width, next, transposed_);
          ScoreTransposed(i);
        }
      } else {
        ForEachShare<T>(columns_, [&](auto share, int64_t c) {
          const auto* queries = FactorsFor<T>(queries_, rounded_queries_) + c * width;
          ScoreKeys<T, share>(queries, keys, count, width, next, ScoresOf(c));
        });
      }
    });
    if (rounds_queries()) ScoreRemainders(keys, count);
    keys_.Rescale(list, count, columns_, scores_);
  }

  void ScoreTransposed(int64_t first_key) {
    const int64_t width = keys_.width();
    ForEachShare<float>(columns_, [&](auto share, int64_t c) {
      ScoreTransposedKeys<share>(queries_ + c * width, transposed_, width, ScoresOf(c) + first_key);
    });
  }

  // Turns one column's raw scores into final ones, and hides the rest of their last vector.
  void Adjust(int64_t column, const KeyList& listed) {
    const int32_t* const keys = listed.keys;
    const int64_t count = listed.count;
    const QueryHead at = group_->Column(args_, column);
    const auto each_vector = [count, scores = ScoresOf(column)](auto adjust) {
      for (int64_t i = 0; i < count; i += kLanes) Store(adjust(Load(scores + i), i), scores + i);
    };
    if (rounds_queries() || keeps_halves()) {
      each_vector([scale = query_scales_[column]](Floats x, int64_t) { return x * scale; });
    }
    if (const float cap = args_.softcap) {
      each_vector([=](Floats x, int64_t) { return Capped(x, cap); });
    }
    if (args_.slopes) {
      const Floats slope = Splat(*args_.slopes.Row<float>(at.row, at.head));
      const Ints position = Splat(static_cast<int32_t>(group_->sequence->Position(at.query)));
      each_vector([=](Floats x, int64_t i) {
        return WithAlibi(x, slope, position, LoadBits<Ints>(keys + i));
      });
    }
    if (args_.bias || args_.mask) {
      float terms[kTileTokens];
      listed.is_run ? LoadTerms(args_, at, keys[0], count, terms)
                    : GatherTerms(args_, at, keys, count, terms);
      each_vector([&](Floats x, int64_t i) { return WithTerms(x, Load(terms + i)); });
    }
    if (const int rest = count % kLanes) {
      float* const last = ScoresOf(column) + count - rest;
      Store(Iota() < rest ? Load(last) : -kInfinity, last);
    }
  }

  // Turns scores into weights, and finds the factors by which earlier weights shrink.
  void AdvanceSoftmax(int64_t count) {
    const int64_t columns = columns_;
    float *const peaks = peaks_, *const decays = decays_;
    for (int64_t c = 0; c < columns; c += kLanes) Store(Load(peaks + c), decays + c);
    for (int64_t c = 0; c < columns; ++c) {
      const float* scores = ScoresOf(c);
      Floats peak = Splat(peaks[c]);
      for (int64_t i = 0; i < count; i += kLanes) peak = Max(Load(scores + i), peak);
      peaks[c] = MaxOf(peak);
    }
    for (int64_t c = 0; c < columns; c += kLanes) {
      Store(ExpOfNonPositive(Load(decays + c) - Origin(Load(peaks + c))), decays + c);
    }
    for (int64_t c = 0; c < columns; ++c) {
      float* scores = ScoresOf(c);
      const Floats origin = Origin(Splat(peaks[c]));
      Floats total = {};
      for (int64_t i = 0; i < count; i += kLanes) {
        const Floats weights = ExpOfNonPositive(Load(scores + i) - origin);
        Store(weights, scores + i);
        total += weights;
      }
      totals_[c] = MulAdd(totals_[c], Splat(decays[c]), total);
    }
  }

  void Weigh(const int32_t* list, int64_t count, const Addresses& next_keys, float* weighted) {
    Fetch next = Plan(keys_, next_keys, count, values_, true);
    values_.Rescale(list, count, columns_, scores_);
    for (int64_t c = 0; values_.dtype() == DType::kS8 && c < columns_; ++c) {
      int16_t* rounded = rounded_weights_ + c * kTileTokens;
      weight_scales_[c] = RoundToFactors(ScoresOf(c), Padded(count), rounded);
    }
    const Addresses& values = values_.Read(count);
    const int64_t width = values_.width();
    WithElement(values_.dtype(), [&]<typename T>(T*) {
      ForEachShare<T>(columns_, [&](auto share, int64_t c) {
        const auto* weights = FactorsFor<T>(scores_, rounded_weights_) + c * kTileTokens;
        const Weighted out = {weighted + c * width, width, decays_ + c, weight_scales_ + c};
        WeighValues<T, share>(weights, values, count, next, out);
      });
    });
  }

  template <typename T>
  static const typename Arithmetic<T>::Factor* FactorsFor(float* exact, int16_t* rounded) {
    return std::get<typename Arithmetic<T>::Factor*>(std::pair(exact, rounded));
  }

  const AttentionArgs& args_;
  const int64_t scale_step_;  // Slots are likely to be consecutive for this long.
  const Group* group_ = nullptr;
  const int64_t columns_ = args_.group;
  const bool transposes_ = Transposes(args_);
  Source keys_, values_;
  const Scratch<float> queries_, scores_, transposed_;
  const Scratch<float> peaks_, decays_, query_scales_, remainder_scales_, weight_scales_;
  const Scratch<Floats> totals_;
  const Scratch<int16_t> rounded_queries_, rounded_remainders_, rounded_weights_;
  const Scratch<uintptr_t> lines_;
};

}  // namespace jaxops::attention
