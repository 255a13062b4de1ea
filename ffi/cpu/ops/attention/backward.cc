// Attention's gradients. Each tile's weights are computed again from the residual, and then
//
//   dS = weights * (d_out . value - baseline)
//   d_value += weights' d_out     d_key += dS' query     d_query += dS key
//
// A task owns some queries. Tasks that share keys add to their gradients in a fixed order.
#include "cpu/ops/attention/backward.h"

#include <deque>

#include "cpu/ops/attention/segments.h"
#include "cpu/turns.h"

namespace jaxops::attention {
namespace {

constexpr int64_t kTileKeys = 96;
// More blocks in a task share the cost of reading a tile and of adding to its gradients. How many
// must not depend on the threads, since it sets the order of the sums.
constexpr int64_t kMaxTaskBlocks = 4, kWantedTasks = 64;
// A larger residual has too few digits left for the weights. A bias of -1e9 on a query's every key
// would leave none.
constexpr float kMaxPreciseResidual = 128;

// A gradient that tasks add to, kept in float32 until they have finished.
class Total {
 public:
  Total(const Tensor& gradient, int64_t rows, Threads& threads)
      : gradient_(gradient),
        size_(rows * gradient.row_size),
        spare_(is_narrow() ? size_ : 0),
        sums_(is_narrow() ? spare_.data() : gradient.Row<float>(0)) {
    threads.ForRanges(size_, 1,
                      [&](int64_t i, int64_t end) { std::fill(sums_ + i, sums_ + end, 0); });
  }

  float* Row(int64_t row, int64_t index) const { return sums_ + row * gradient_.row_size + index; }

  void Add(int64_t row, int64_t index, const float* terms, int64_t count) const {
    ForEachVector(count, [to = Row(row, index), terms](int64_t i, auto lanes) {
      Store(Load(to + i, lanes) + Load(terms + i, lanes), to + i, lanes);
    });
  }

  void Finish(Threads& threads) const {
    threads.ForRanges(is_narrow() ? size_ : 0, 1, [&](int64_t i, int64_t end) {
      Narrow(sums_ + i, end - i, gradient_.dtype, gradient_.Row(0, i));
    });
  }

 private:
  bool is_narrow() const { return gradient_.dtype != DType::kF32; }

  const Tensor& gradient_;
  const int64_t size_;
  const Scratch<float> spare_;
  float* const sums_;
};

struct Totals {
  Total key, value, bias;
  ColumnTerms* terms;  // [rows, queries, heads], or null.
};

// Where the bias of a column's first key is in its row.
int64_t BiasIndex(const AttentionArgs& a, QueryHead at) {
  const int64_t* dims = a.bias.dims;
  return ((dims[0] == 1 ? 0 : at.head) * dims[1] + (dims[1] == 1 ? 0 : at.query)) * dims[2];
}

bool BiasVariesByKey(const BackwardArgs& a) { return a.d_bias && a.bias.key_stride(); }

// Some blocks of one sequence's KV head, which pass over its tiles of keys together.
class Task {
 public:
  Task(const BackwardArgs& args, const Sequence& sequence, int64_t kv_head, const Totals& totals,
       const Turn& turn)
      : a_(args), sequence_(sequence), kv_head_(kv_head), totals_(totals), turn_(turn) {}

  // With `kv_indices`, the columns must be of one query.
  void Run(int64_t first, int64_t count) {
    std::deque<Block> blocks;
    KeyRange seen = {};
    for (int64_t i = 0; i < count; i += kBlockColumns) {
      blocks.emplace_back(a_, sequence_, kv_head_, first + i, std::min(kBlockColumns, count - i));
      seen = Hull(seen, blocks.back().seen_by_any);
      if (IsImprecise(blocks.back())) SumSoftmaxAgain(blocks.back());
      if (a_.out.dtype != DType::kF32) SumBaselineAgain(blocks.back());
    }
    ForEachTile(seen, first / a_.group, [&] {
      for (const Matrix* x : {&d_keys_, &d_values_}) std::fill_n(x->data, count_ * x->pitch, 0.0f);
      KeepFinite(keys_.Rows(0, count_), finite_keys_);
      for (Block& block : blocks) Include(block);
      AddToTotals();
    });
    const int64_t terms_before = sequence_.row * a_.queries * a_.heads;
    for (Block& block : blocks)
      block.Finish(totals_.terms ? totals_.terms + terms_before : nullptr);
  }

 private:
  // Calls `f()` with each tile of the keys in `seen` loaded.
  template <typename F>
  void ForEachTile(KeyRange seen, int64_t query, F f) {
    if (seen.low >= seen.high) return;
    if (!a_.indices) {
      for (part_ = seen.low / kTileKeys; part_ * kTileKeys < seen.high; ++part_) {
        const KeyRange tile = Intersection(seen, {part_ * kTileKeys, (part_ + 1) * kTileKeys});
        ListRun(tile.low, count_ = tile.high - tile.low, listed_);
        LoadTile();
        f();
      }
      return;
    }
    const int32_t* index = a_.indices.Row<int32_t>(sequence_.row, query * a_.indices.dims[1]);
    for (const int32_t* const end = index + a_.indices.dims[1]; index < end;) {
      for (count_ = 0; index < end && count_ < kTileKeys; ++index) {
        if (seen.low <= *index && *index < seen.high) listed_[count_++] = *index;
      }
      LoadTile();
      f();
    }
  }

  void LoadTile() {
    const auto load = [&](const Tokens& tokens, const Matrix& to) {
      WithElement(tokens.dtype, [&]<typename T>(T*) {
        for (int64_t i = 0; i < count_; ++i) {
          const int64_t key = listed_[i];
          WidenPadded(tokens.At<T>(key), tokens.width, tokens.scales ? tokens.scales[key] : 1,
                      to[i]);
        }
      });
    };
    load(KeysOf(a_, sequence_.row, kv_head_), keys_);
    load(ValuesOf(a_, sequence_.row, kv_head_), values_);
  }

  // Calls `f(key, column)` for each vector of the scores at hand, whose keys count from `first_`.
  template <typename F>
  JAXOPS_INLINE void ForEachScore(const Block& block, F f) const {
    for (int64_t c = 0, columns = block.columns, keys = used_; c < columns; c += kLanes) {
      for (int64_t i = 0; i < keys; ++i) f(i, c);
    }
  }

  // The rows of a tile's matrix that the scores at hand are of, in whole tiles of a product.
  Matrix Used(const Matrix& x, int64_t first) const {
    return x.Rows(first, RoundUp(used_, kRowMultiple));
  }

  // to[key, column] = tokens[key] . transposed[:, column]
  void Dots(const Matrix& tokens, int64_t width, const Block& block, const Matrix& transposed,
            const Matrix& to) {
    Multiply(Used(tokens, first_).Columns(0, width), transposed.Rows(0, width),
             Used(to, 0).Columns(0, InWholeTiles(block.columns)));
  }

  // The block's scores for the part of the tile that it may see. Returns whether it sees any.
  bool Score(const Block& block) {
    KeyRange part = {0, count_};
    if (!a_.indices) {
      const KeyRange seen = block.seen_by_any;
      part = Intersection(part, {seen.low - listed_[0], seen.high - listed_[0]});
    }
    if (part.low >= part.high) return false;
    first_ = part.low / kRowMultiple * kRowMultiple;
    used_ = std::min(RoundUp(part.high, kRowMultiple), count_) - first_;
    Dots(keys_, a_.key_dim, block, block.query_transposed, scores_);
    return Adjust(block);
  }

  bool Adjust(const Block& block) {
    const int32_t* const keys = listed_ + first_;
    const auto each = [&, scores = Matrix(scores_)](auto adjust) {
      ForEachScore(block, [&](int64_t i, int64_t c) {
        Store(adjust(Load(scores[i] + c), i, c), scores[i] + c);
      });
    };
    const auto ints = [](const int32_t* x) { return LoadBits<Ints>(x); };
    if (const float cap = a_.softcap) {
      each([&](Floats score, int64_t i, int64_t c) {
        const Floats fraction = Tanh(score * (1 / cap));
        Store(1 - fraction * fraction, cap_slopes_[i] + c);
        return cap * fraction;
      });
    }
    if (a_.slopes) {
      each([&](Floats score, int64_t i, int64_t c) {
        return WithAlibi(score, Load(block.slopes + c), ints(block.positions + c), Splat(keys[i]));
      });
    }
    if (a_.bias || a_.mask) {
      for (int64_t c = 0; c < Padded(block.columns); ++c) {
        a_.indices ? GatherTerms(a_, block.at[c], keys, used_, by_column_[c])
                   : LoadTerms(a_, block.at[c], keys[0], used_, by_column_[c]);
      }
      CopyTransposed(by_column_.Rows(0, Padded(block.columns)).Columns(0, Padded(used_)),
                     d_scores_);
      each([&](Floats score, int64_t i, int64_t c) {
        return WithTerms(score, Load(d_scores_[i] + c));
      });
    }
    if (block.sees_other_ids) {
      each([&, ids = a_.key_segments.Row<int32_t>(sequence_.row)](Floats score, int64_t i,
                                                                  int64_t c) {
        return ints(block.ids + c) == ids[keys[i]] ? score : -kInfinity;
      });
    }
    if (a_.indices || keys[0] < block.seen_by_all.low ||
        keys[used_ - 1] >= block.seen_by_all.high) {
      each([&](Floats score, int64_t i, int64_t c) {
        const Floats from_low = keys[i] < ints(block.low + c) ? -kInfinity : score;
        return keys[i] < ints(block.high + c) ? from_low : -kInfinity;
      });
    }
    if (!a_.bias && !a_.mask && !block.sees_other_ids) return true;
    Ints seen = {};
    ForEachScore(block, [&](int64_t i, int64_t c) { seen |= Load(scores_[i] + c) != -kInfinity; });
    return GreaterBits(Ints{}, seen) != 0;
  }

  static bool IsImprecise(const Block& block) {
    return std::any_of(block.origin, block.origin + block.columns,
                       [](float residual) { return std::abs(residual) > kMaxPreciseResidual; });
  }

  // Replaces each residual by its two parts: the highest score, and the total from there.
  void SumSoftmaxAgain(Block& block) {
    for (int64_t c = 0; c < Padded(block.columns); ++c) {
      if (std::isnan(block.origin[c])) continue;
      block.origin[c] = block.Sink(c);
      block.total[c] = block.origin[c] != -kInfinity;
    }
    ForEachTile(block.seen_by_any, block.at[0].query, [&] {
      if (!Score(block)) return;
      ForEachScore(block, [&](int64_t i, int64_t c) {
        const Floats score = Load(scores_[i] + c), earlier = Load(block.origin + c);
        const Floats peak = Max(score, earlier);
        Store(MulAdd(Load(block.total + c), ExpOfNonPositive(earlier - Origin(peak)),
                     ExpOfNonPositive(score - Origin(peak))),
              block.total + c);
        Store(peak, block.origin + c);
      });
    });
    for (int64_t c = 0; c < Padded(block.columns); ++c) {
      if (block.total[c] == 0) block.origin[c] = 0, block.total[c] = 1;
    }
  }

  // A 16-bit result has too few digits for the baseline, where all values share a large part.
  void SumBaselineAgain(Block& block) {
    float sums[kBlockColumns] = {};
    std::fill_n(block.baseline, Padded(block.columns), 0.0f);
    ForEachTile(block.seen_by_any, block.at[0].query, [&] {
      if (!Score(block)) return;
      Weigh(block);
      ForEachScore(block, [&](int64_t i, int64_t c) {
        Store(Load(sums + c) + Load(d_scores_[i] + c), sums + c);
      });
    });
    for (int64_t c = 0; c < block.columns; ++c) block.baseline[c] = sums[c] - block.DResidual(c);
  }

  // Turns the scores into weights, and works out their gradients.
  void Weigh(const Block& block) {
    Dots(values_, a_.value_dim, block, block.d_out_transposed, d_scores_);
    const Matrix scores = scores_, d_scores = d_scores_;
    for (int64_t c = 0, keys = used_; c < block.columns; c += kLanes) {
      const Floats origin = Load(block.origin + c), share = 1 / Load(block.total + c);
      const Floats baseline = Load(block.baseline + c);
      for (int64_t i = 0; i < keys; ++i) {
        const Floats weight = ExpOfNonPositive(Min(Floats{}, Load(scores[i] + c) - origin)) * share;
        Store(weight, scores[i] + c);
        Store(weight == 0 ? weight : weight * (Load(d_scores[i] + c) - baseline), d_scores[i] + c);
      }
    }
  }

  void Include(Block& block) {
    if (!Score(block)) return;
    Weigh(block);
    if (BiasVariesByKey(a_)) AddToBias(block);
    if (a_.d_slopes) {
      ForEachScore(block, [&](int64_t i, int64_t c) {
        const Ints positions = LoadBits<Ints>(block.positions + c),
                   key = Splat(listed_[first_ + i]);
        float* const sum = block.d_slopes + c;
        Store(WithAlibi(Load(sum), Load(d_scores_[i] + c), positions, key), sum);
      });
    }
    if (a_.softcap) {
      ForEachScore(block, [&](int64_t i, int64_t c) {
        const Floats d_score = Load(d_scores_[i] + c);
        Store(d_score == 0 ? d_score : d_score * Load(cap_slopes_[i] + c), d_scores_[i] + c);
      });
    }
    const auto add = [&](const Matrix& factors, const Matrix& vectors, const Matrix& to) {
      Multiply(factors, vectors.Rows(0, factors.columns), to, {.plus = &to});
    };
    const auto by_key = [&](const Matrix& x) { return Used(x, 0).Columns(0, block.columns); };
    if (a_.d_value) add(by_key(scores_), block.d_out, Used(d_values_, first_));
    if (a_.d_key) add(by_key(d_scores_), block.query, Used(d_keys_, first_));
    if (a_.d_query || a_.d_scale) {
      add(d_scores_.Rows(0, used_).Transposed(), finite_keys_.Rows(first_, used_),
          block.d_query.Rows(0, RoundUp(block.columns, kRowMultiple)));
    }
  }

  void AddToBias(const Block& block) const {
    CopyTransposed(d_scores_.Rows(0, Padded(used_)).Columns(0, Padded(block.columns)), by_column_);
    turn_.Await(part_);
    const int64_t run = a_.indices ? 1 : used_;
    for (int64_t c = 0; c < block.columns; ++c) {
      const int64_t line = BiasIndex(a_, block.at[c]);
      for (int64_t i = 0; i < used_; i += run) {
        totals_.bias.Add(sequence_.row, line + listed_[first_ + i], by_column_[c] + i, run);
      }
    }
  }

  void AddToTotals() const {
    turn_.Await(part_);
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t row = sequence_.row, vector = a_.VectorIndex(kv_head_, listed_[i]);
      if (a_.d_key) totals_.key.Add(row, vector * a_.key_dim, d_keys_[i], a_.key_dim);
      if (a_.d_value) totals_.value.Add(row, vector * a_.value_dim, d_values_[i], a_.value_dim);
    }
    if (!a_.indices) turn_.Reach(part_ + 1);
  }

  const BackwardArgs& a_;
  const Sequence& sequence_;
  const int64_t kv_head_;
  const Totals& totals_;
  const Turn& turn_;

  // The tile. Listed keys may be any, so all their tiles are one part of the totals.
  int64_t part_ = 0, count_ = 0;
  int32_t listed_[kTileKeys];
  const ScratchMatrix keys_{kTileKeys, InWholeTiles(a_.key_dim)}, d_keys_{kTileKeys, keys_.columns};
  const ScratchMatrix finite_keys_{kTileKeys, keys_.columns};
  const ScratchMatrix values_{kTileKeys, InWholeTiles(a_.value_dim)};
  const ScratchMatrix d_values_{kTileKeys, values_.columns};

  // One block's scores, for `used_` of the tile's keys. Products also compute on what lies past
  // those and past the block's columns, and nothing reads what comes of it.
  int64_t first_ = 0, used_ = 0;
  const ScratchMatrix scores_{kTileKeys, kBlockColumns}, d_scores_{kTileKeys, kBlockColumns};
  const ScratchMatrix cap_slopes_{kTileKeys, kBlockColumns}, by_column_{kBlockColumns, kTileKeys};
};

void SumColumnTerms(const BackwardArgs& a, const Totals& totals, int64_t row) {
  const auto store = [&](const Tensor& gradient, int64_t index, double sum) {
    if (gradient) *gradient.Row<float>(row, index) = sum;
  };
  double scale = 0;
  for (int64_t head = 0; head < a.heads; ++head) {
    double slope = 0, sink = 0;
    for (int64_t query = 0; query < a.queries; ++query) {
      const ColumnTerms& terms = totals.terms[(row * a.queries + query) * a.heads + head];
      slope += terms.slope, sink += terms.sink, scale += terms.scale;
      if (!a.d_bias || BiasVariesByKey(a)) continue;
      *totals.bias.Row(row, BiasIndex(a, {row, query, head})) += terms.bias;
    }
    store(a.d_slopes, head, slope);
    store(a.d_sinks, head, sink);
  }
  store(a.d_scale, 0, scale);
}

void RunTasks(const BackwardArgs& a, const Totals& totals, Threads& threads) {
  const Scratch<Segment> segments(a.query_segments ? a.rows * a.queries : 0);
  FindSegments(a, threads, segments);
  const int64_t columns = a.queries * a.group;
  if (columns == 0) return;
  const int64_t blocks = CeilDiv(columns, kBlockColumns) * a.kv_heads / kWantedTasks;
  const int64_t task_columns =
      a.indices ? columns : Clamp(blocks, 1, kMaxTaskBlocks) * kBlockColumns;
  // The tasks of a KV head take turns, or those of all heads if they share a bias.
  const int64_t queue_heads = BiasVariesByKey(a) && a.bias.dims[0] == 1 ? a.kv_heads : 1;
  const int64_t places = CeilDiv(columns, task_columns) * queue_heads;
  std::deque<Queue> queues;
  while (std::ssize(queues) < a.rows * a.kv_heads / queue_heads) queues.emplace_back(places);
  threads.ForEach(queues.size() * places, [&](int64_t number) {
    // Neighbours join different queues, and the last queries, which see the most keys, go first.
    const int64_t queue = number % queues.size();
    const Turn turn(queues[queue]);
    const int64_t head = queue * queue_heads + turn.place() % queue_heads, row = head / a.kv_heads;
    const int64_t first = (places - 1 - turn.place()) / queue_heads * task_columns;
    const int64_t end = std::min(first + task_columns, columns);
    const Sequence sequence = {a.Sequence(row, 0),
                               a.query_segments ? segments + row * a.queries : nullptr};
    Task task(a, sequence, head % a.kv_heads, totals, turn);
    const int64_t step = a.indices ? a.group : end - first;
    for (int64_t column = first; column < end; column += step) task.Run(column, step);
  });
}

void AttentionBackward(Call& call, Threads& threads) {
  const BackwardArgs a = ReadBackwardArgs(call);
  const bool has_terms = a.d_slopes || a.d_sinks || a.d_scale || (a.d_bias && !BiasVariesByKey(a));
  const Scratch<ColumnTerms> terms(has_terms ? a.rows * a.queries * a.heads : 0);
  const Totals totals = {{a.d_key, a.rows, threads},
                         {a.d_value, a.rows, threads},
                         {a.d_bias, a.rows, threads},
                         has_terms ? terms.data() : nullptr};
  RunTasks(a, totals, threads);
  threads.ForEach(has_terms ? a.rows : 0, [&](int64_t row) { SumColumnTerms(a, totals, row); });
  for (const Total* total : {&totals.key, &totals.value, &totals.bias}) total->Finish(threads);
}

JAXOPS_HANDLER("attention_backward", AttentionBackward);

}  // namespace
}  // namespace jaxops::attention
