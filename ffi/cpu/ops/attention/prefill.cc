// Flash attention with one query head in each lane. Scores and outputs are held transposed, so
// keys and values are used in the order they are stored, the softmax never crosses lanes, and one
// register-blocked product serves both halves.
#include "cpu/ops/attention/attention.h"

namespace jaxops::attention {
namespace {

// A column is one head of one query; those of a KV head are numbered query by query.
constexpr int kPanelVectors = 3;
constexpr int64_t kPanelColumns = kPanelVectors * kLanes;
constexpr int kBlockRows = kRegisters / 4;  // The sums take three quarters of the registers.
constexpr int64_t kTileKeys = 96;           // A panel's scores and queries then fit in L1.
// A task widens each tile once for all its panels, whose queries and outputs must stay in L2.
constexpr int64_t kTaskFloats = 160 << 10;
constexpr int64_t kTasksPerThread = 4;

// One value for each column of a panel.
using Line = Floats[kPanelVectors];

KeyRange Intersection(KeyRange a, KeyRange b) {
  return {std::max(a.low, b.low), std::min(a.high, b.high)};
}

// Where both are empty, the result is too.
KeyRange Hull(KeyRange a, KeyRange b) {
  if (a.low >= a.high || b.low >= b.high) return a.low >= a.high ? b : a;
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

// The columns whose softmaxes advance together.
struct Panel {
  Line peak, total;
  Ints low[kPanelVectors], high[kPanelVectors];  // What each column sees.
  KeyRange seen_by_any, seen_by_all;
  int64_t first, columns;
  Line* query;     // [key_dim]
  Line* weighted;  // [value_dim]
};

// Transposes whole blocks of kLanes x kLanes; the strides count floats.
void TransposeMatrix(const void* from, int64_t from_stride, int64_t rows, int64_t columns, void* to,
                     int64_t to_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const float* source = static_cast<const float*>(from) + row * from_stride + column;
      float* target = static_cast<float*>(to) + column * to_stride + row;
      Floats block[kLanes];
      JAXOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = Load(source + i * from_stride);
      Transpose(block);
      JAXOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) Store(block[i], target + i * to_stride);
    }
  }
}

// out[i] = out[i] * decay + the sum over j < depth of a[i * row_step + j * depth_step] * b[j],
// for one block of rows. Without `decay`, `out` starts from zero.
template <int kVectors>
JAXOPS_INLINE void MultiplyBlock(const float* a, int64_t row_step, int64_t depth_step,
                                 const Line* b, int64_t depth, const Floats* decay, Line* out) {
  Floats sums[kBlockRows][kVectors] = {};
  _Pragma("GCC unroll 2") for (int64_t j = 0; j < depth; ++j, a += depth_step) {
    JAXOPS_UNROLL
    for (int i = 0; i < kBlockRows; ++i) {
      const Floats factor = Splat(a[i * row_step]);
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[i][v] = MulAdd(factor, b[j][v], sums[i][v]);
    }
  }
  JAXOPS_UNROLL
  for (int i = 0; i < kBlockRows; ++i) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      out[i][v] = decay ? MulAdd(out[i][v], decay[v], sums[i][v]) : sums[i][v];
    }
  }
}

// Turns scores into weights, and gives the factor by which earlier weights shrink.
template <int kVectors>
void AdvanceSoftmax(Panel& panel, Line* scores, int64_t count, Line& decay) {
  Floats peak[kVectors], total[kVectors] = {};
  JAXOPS_UNROLL
  for (int v = 0; v < kVectors; ++v) peak[v] = panel.peak[v];
  for (int64_t key = 0; key < count; ++key) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) peak[v] = Max(scores[key][v], peak[v]);
  }
  for (int64_t key = 0; key < count; ++key) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      total[v] += scores[key][v] = ExpOfNonPositive(scores[key][v] - Origin(peak[v]));
    }
  }
  JAXOPS_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    decay[v] = ExpOfNonPositive(panel.peak[v] - Origin(peak[v]));
    panel.total[v] = MulAdd(panel.total[v], decay[v], total[v]);
    panel.peak[v] = peak[v];
  }
}

// A run of keys or values as float32.
class Tile {
 public:
  // The odd vector keeps a column of the tile from falling into a few cache sets. The last block
  // of keys may reach past the tile, for scores that nothing reads.
  explicit Tile(const Tokens& tokens)
      : tokens_(tokens),
        stride_(Padded(tokens.width) | kLanes),
        data_((kTileKeys + kBlockRows) * stride_) {
    std::fill_n(data_.data(), (kTileKeys + kBlockRows) * stride_, 0.0f);
  }

  void Fill(KeyRange range) {
    first_ = range.low;
    for (int64_t token = range.low; token < range.high; ++token) {
      const float scale = tokens_.scales ? tokens_.scales[token] : 1;
      WidenPadded(tokens_[token], tokens_.dtype, tokens_.width, scale, (*this)[token]);
    }
  }

  float* operator[](int64_t token) const { return data_ + (token - first_) * stride_; }
  int64_t stride() const { return stride_; }

 private:
  const Tokens tokens_;
  const int64_t stride_;
  const Scratch<float> data_;
  int64_t first_ = 0;
};

// Some panels of one row's KV head.
class Task {
 public:
  Task(const AttentionArgs& args, int64_t row, int64_t kv_head)
      : args_(args),
        row_(row),
        kv_head_(kv_head),
        keys_(KeysOf(args, row, kv_head)),
        values_(ValuesOf(args, row, kv_head)),
        scores_(kTileKeys + kBlockRows),
        terms_(kTileKeys),
        by_column_(kPanelColumns * Padded(std::max({args.key_dim, args.value_dim, kTileKeys}))) {}

  void Run(int64_t first_column, int64_t columns) {
    const int64_t count = CeilDiv(columns, kPanelColumns);
    const int64_t query_lines = Padded(args_.key_dim),
                  lines = query_lines + Padded(args_.value_dim);
    const Scratch<Panel> panels(count);
    const Scratch<Line> storage(count * lines);
    KeyRange seen = {};
    for (int64_t i = 0; i < count; ++i) {
      Panel& panel = panels[i];
      panel.first = first_column + i * kPanelColumns;
      panel.columns = std::min(kPanelColumns, columns - i * kPanelColumns);
      panel.query = storage + i * lines;
      panel.weighted = panel.query + query_lines;
      Start(panel);
      seen = Hull(seen, panel.seen_by_any);
    }
    // Tiles start at fixed keys, so a result does not depend on how panels are dealt to tasks.
    for (int64_t start = seen.low / kTileKeys * kTileKeys; start < seen.high; start += kTileKeys) {
      const KeyRange tile = Intersection(seen, {start, start + kTileKeys});
      keys_.Fill(tile);
      values_.Fill(tile);
      for (int64_t i = 0; i < count; ++i) Include(panels[i], tile);
    }
    for (int64_t i = 0; i < count; ++i) Finish(panels[i]);
  }

 private:
  QueryHead At(const Panel& panel, int64_t column) const {
    const int64_t index = panel.first + column;
    return {row_, index / args_.group, kv_head_ * args_.group + index % args_.group};
  }

  // Has `load(at, to)` write `count` floats for each column, and transposes them into `lines`.
  template <typename LoadColumn>
  void LoadLines(const Panel& panel, int64_t count, float filler, Line* lines, LoadColumn load) {
    const int64_t stride = Padded(count), columns = Padded(panel.columns);
    for (int64_t i = 0; i < panel.columns; ++i) load(At(panel, i), by_column_ + i * stride);
    std::fill(by_column_ + panel.columns * stride, by_column_ + columns * stride, filler);
    TransposeMatrix(by_column_, stride, columns, stride, lines, kPanelColumns);
  }

  void Start(Panel& panel) {
    const SequenceLengths lengths = args_.Lengths(row_);
    panel.seen_by_any = {};
    panel.seen_by_all = {0, lengths.keys};
    for (int64_t i = 0; i < kPanelColumns; ++i) {
      const KeyRange seen = args_.Visible(lengths, At(panel, std::min(i, panel.columns - 1)).query);
      panel.low[i / kLanes][i % kLanes] = seen.low;
      panel.high[i / kLanes][i % kLanes] = seen.high;
      panel.seen_by_any = Hull(panel.seen_by_any, seen);
      panel.seen_by_all = Intersection(panel.seen_by_all, seen);
    }
    std::fill_n(panel.peak, kPanelVectors, Splat(-kInfinity));
    std::fill_n(panel.total, kPanelVectors, Floats{});
    std::memset(panel.weighted, 0, Padded(args_.value_dim) * sizeof(Line));
    LoadLines(panel, args_.key_dim, 0, panel.query,
              [&](QueryHead at, float* to) { LoadQuery(args_, at, to); });
  }

  // Whether the bias and mask leave any score of these keys.
  bool LoadTileTerms(const Panel& panel, KeyRange keys) {
    const int64_t count = keys.high - keys.low;
    Ints shown = {};
    LoadLines(panel, count, -kInfinity, terms_, [&](QueryHead at, float* to) {
      LoadTerms(args_, at, keys.low, count, to);
      for (int64_t i = 0; i < count; i += kLanes) shown |= Load(to + i) != -kInfinity;
    });
    return GreaterBits(Ints{}, shown);
  }

  // Applies the cap, the terms and each column's range to the raw scores.
  void Adjust(const Panel& panel, KeyRange keys) {
    const auto each_score = [&](auto adjust) {
      const int vectors = CeilDiv(panel.columns, kLanes), count = keys.high - keys.low;
      for (int v = 0; v < vectors; ++v) {
        for (int i = 0; i < count; ++i) scores_[i][v] = adjust(scores_[i][v], i, v);
      }
    };
    if (const float cap = args_.softcap) {
      each_score([=](Floats score, int, int) { return Capped(score, cap); });
    }
    if (args_.bias || args_.mask) {
      each_score([&](Floats score, int i, int v) { return WithTerms(score, terms_[i][v]); });
    }
    if (keys.low < panel.seen_by_all.low || keys.high > panel.seen_by_all.high) {
      each_score([&](Floats score, int i, int v) {
        const Ints key = Splat(static_cast<int32_t>(keys.low + i));
        return key < panel.low[v] ? Splat(-kInfinity) : key < panel.high[v] ? score : -kInfinity;
      });
    }
  }

  void Include(Panel& panel, KeyRange tile) {
    const KeyRange keys = Intersection(tile, panel.seen_by_any);
    const int64_t count = keys.high - keys.low;
    if (count <= 0 || ((args_.bias || args_.mask) && !LoadTileTerms(panel, keys))) return;
    WithConstant<kPanelVectors>(CeilDiv(panel.columns, kLanes), [&](auto vectors) {
      for (int64_t i = 0; i < count; i += kBlockRows) {
        MultiplyBlock<vectors>(keys_[keys.low + i], keys_.stride(), 1, panel.query, args_.key_dim,
                               nullptr, scores_ + i);
      }
      Adjust(panel, keys);
      Line decay;
      AdvanceSoftmax<vectors>(panel, scores_, count, decay);
      for (int64_t i = 0; i < args_.value_dim; i += kBlockRows) {
        MultiplyBlock<vectors>(values_[keys.low] + i, 1, values_.stride(), scores_, count, decay,
                               panel.weighted + i);
      }
    });
  }

  void Finish(const Panel& panel) {
    const int64_t stride = Padded(args_.value_dim);
    TransposeMatrix(panel.weighted, kPanelColumns, stride, panel.columns, by_column_, stride);
    for (int64_t i = 0; i < panel.columns; ++i) {
      StoreResult(args_, At(panel, i), panel.peak[i / kLanes][i % kLanes],
                  panel.total[i / kLanes][i % kLanes], by_column_ + i * stride);
    }
  }

  const AttentionArgs& args_;
  const int64_t row_, kv_head_;
  Tile keys_, values_;
  const Scratch<Line> scores_, terms_;
  const Scratch<float> by_column_;  // One run of floats per column, on its way to or from lines.
};

}  // namespace

void Prefill(const AttentionArgs& args, Threads& threads) {
  const int64_t columns = args.queries * args.group, panels = CeilDiv(columns, kPanelColumns);
  const int64_t heads = args.rows * args.kv_heads;
  const int64_t fit = kTaskFloats / (kPanelColumns * (args.key_dim + args.value_dim + 1));
  const int64_t share = heads * panels / (kTasksPerThread * threads.count());
  const int64_t task_columns = Clamp(std::min(fit, share), 1, panels) * kPanelColumns;
  const int64_t tasks_per_head = CeilDiv(columns, task_columns);
  threads.ForEach(heads * tasks_per_head, [&](int64_t task) {
    // The last queries see the most keys, so they go first.
    const int64_t head = task / tasks_per_head;
    const int64_t first = (tasks_per_head - 1 - task % tasks_per_head) * task_columns;
    Task(args, head / args.kv_heads, head % args.kv_heads)
        .Run(first, std::min(task_columns, columns - first));
  });
}

}  // namespace jaxops::attention
