// Flash attention with one query head in each lane. Scores and outputs are held transposed, so
// keys and values are used in the order they are stored, the softmax never crosses lanes, and one
// register-blocked product serves both halves.
#include "cpu/ops/attention/attention.h"

namespace jaxops::attention {
namespace {

constexpr int kPanelVectors = 3;
constexpr int64_t kPanelColumns = kPanelVectors * kLanes;
constexpr int kBlockRows = kRegisters / 4;  // The sums take three quarters of the registers.
constexpr int64_t kTileKeys = 96;           // A panel's scores and queries then fit in L1.
// A task widens each tile once for all its panels, whose queries and outputs must stay in L2.
constexpr int64_t kTaskFloats = 160 << 10;
constexpr int64_t kTasksPerThread = 4;

// One value for each column of a panel.
using Line = Floats[kPanelVectors];

// The columns whose softmaxes advance together.
struct Panel {
  Line peak, total;
  int32_t low[kPanelColumns], high[kPanelColumns];  // What each column sees.
  KeyRange seen_by_any, seen_by_all;
  bool sees_other_ids;  // Whether some of that has another segment id than its column.
  int32_t ids[kPanelColumns], positions[kPanelColumns];
  float slopes[kPanelColumns];
  int64_t columns;
  QueryHead at[kPanelColumns];
  Line* query;     // [key_dim]
  Line* weighted;  // [value_dim]

  bool SeesAny() const { return seen_by_any.low < seen_by_any.high; }
  bool StartsIn(KeyRange tile) const {
    return SeesAny() && tile.low <= seen_by_any.low && seen_by_any.low < tile.high;
  }
  bool EndsIn(KeyRange tile) const {
    return SeesAny() && tile.low < seen_by_any.high && seen_by_any.high <= tile.high;
  }
};

void TransposeBlock(const Floats (&block)[kLanes], float* to, int64_t to_stride) {
  Floats rows[kLanes];
  JAXOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = block[i];
  Transpose(rows);
  JAXOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) Store(rows[i], to + i * to_stride);
}

// Fetches vectors a few at a time during arithmetic, so that reading them will wait for nothing.
class Prefetcher {
 public:
  void Add(const void* vector, int64_t bytes) {
    if (end_ - next_ < kCapacity)
      queue_[end_++ % kCapacity] = {static_cast<const char*>(vector), bytes};
  }

  void Step() {
    for (int64_t fetched = 0; fetched < kStepBytes && next_ < end_; ++next_) {
      const auto [vector, bytes] = queue_[next_ % kCapacity];
      for (int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(vector + i, 0, 2);
      fetched += bytes;
    }
  }

 private:
  static constexpr uint64_t kCapacity = 512;
  static constexpr int64_t kStepBytes = 24 * kVectorBytes;

  std::pair<const char*, int64_t> queue_[kCapacity];
  uint64_t next_ = 0, end_ = 0;
};

// Fills `count` lines, and more up to a whole vector, with `load(column, offset, lanes)`.
template <typename LoadVector>
JAXOPS_INLINE void LoadLines(int64_t columns, int64_t count, Line* lines, LoadVector load) {
  for (int64_t first = 0; first < columns; first += kLanes) {
    ForEachVector(count, [&](int64_t offset, auto lanes) {
      Floats block[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        block[i] = load(std::min(first + i, columns - 1), offset, lanes);
      }
      TransposeBlock(block, reinterpret_cast<float*>(lines + offset) + first, kPanelColumns);
    });
  }
}

// out[i] = out[i] * decay + the sum over j < depth of a[i * row_step + j * depth_step] * b[j],
// for one block of rows. Without `decay`, `out` starts from zero. Inlined, it spills a sum.
template <int kVectors>
[[gnu::noinline]] void MultiplyBlock(const float* a, int64_t row_step, int64_t depth_step,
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

// Where a run of keys lies.
struct Slots {
  KeyRange keys = {};
  bool has_holes = false;
  int32_t list[kTileKeys + kLanes];

  void Find(const AttentionArgs& args, const Sequence& sequence, KeyRange range) {
    keys = range;
    has_holes = range.low < range.high && ListSlots(args, sequence, range, list);
  }
  int32_t operator[](int64_t key) const { return list[key - keys.low]; }
};

// A run of keys or values as float32.
class Tile {
 public:
  // The odd vector keeps a column of the tile from falling into a few cache sets. The last block
  // may reach past the tokens or their channels, for results that nothing reads.
  explicit Tile(const Tokens& tokens)
      : tokens_(tokens),
        stride_(Padded(tokens.width) | kLanes),
        data_((kTileKeys + kBlockRows) * stride_) {}

  void Fill(const Slots& slots) {
    first_ = slots.keys.low;
    WithElement(tokens_.dtype, [&, tokens = tokens_, stride = stride_]<typename T>(T*) {
      float* to = data_;
      for (int64_t key = slots.keys.low; key < slots.keys.high; ++key, to += stride) {
        if (const int64_t slot = slots[key]; slot == kNowhere) {
          std::fill_n(to, stride, 0.0f);
        } else {
          WidenPadded(tokens.At<T>(slot), tokens.width, tokens.scales ? tokens.scales[slot] : 1,
                      to);
        }
      }
    });
  }

  void Expect(const Slots& slots, Prefetcher& prefetcher) const {
    for (int64_t key = slots.keys.low; key < slots.keys.high; ++key) {
      if (slots[key] == kNowhere) continue;
      prefetcher.Add(tokens_.At(slots[key]), tokens_.width * SizeOf(tokens_.dtype));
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

// Some panels of one sequence's KV head.
class Task {
 public:
  Task(const AttentionArgs& args, const Sequence& sequence, int64_t kv_head)
      : args_(args),
        sequence_(sequence),
        row_(sequence.row),
        kv_head_(kv_head),
        keys_(KeysOf(args, row_, kv_head)),
        values_(ValuesOf(args, row_, kv_head)),
        scores_(kTileKeys + kBlockRows),
        terms_(kTileKeys),
        terms_by_column_(kPanelColumns * kTileKeys) {}

  void Run(int64_t first_column, int64_t columns) {
    const int64_t count = CeilDiv(columns, kPanelColumns);
    const int64_t query_lines = Padded(args_.key_dim);
    const int64_t lines = query_lines + value_lines();
    const Scratch<Panel> panels(count);
    const Scratch<Line> storage(count * lines);
    KeyRange seen = {};
    for (int64_t i = 0; i < count; ++i) {
      Panel& panel = panels[i];
      panel.columns = std::min(kPanelColumns, columns - i * kPanelColumns);
      ListColumns(args_, row_, kv_head_, first_column + i * kPanelColumns, panel.columns, panel.at);
      panel.query = storage + i * lines;
      panel.weighted = panel.query + query_lines;
      Describe(panel);
      seen = Hull(seen, panel.seen_by_any);
    }
    bool skips = false;  // After a tile that no panel needed, the next is not fetched ahead.
    // Tiles start at fixed keys, so a result does not depend on how panels are dealt to tasks.
    for (int64_t start = seen.low / kTileKeys * kTileKeys; start < seen.high; start += kTileKeys) {
      const KeyRange tile = Intersection(seen, {start, start + kTileKeys});
      for (int64_t i = 0; i < count; ++i) {
        // A panel starts and finishes beside its arithmetic, which hides the wait for memory.
        Panel& panel = panels[i];
        if (i + 1 < count && panels[i + 1].StartsIn(tile)) Expect(args_.query, panels[i + 1]);
        if (panel.EndsIn(tile)) Expect(args_.out, panel);
        if (i == std::max<int64_t>(count - 3, 0) && !skips) {
          Slots next;
          next.Find(args_, sequence_, Intersection(seen, {tile.high, tile.high + kTileKeys}));
          keys_.Expect(next, prefetcher_);
          values_.Expect(next, prefetcher_);
        }
        if (panel.StartsIn(tile)) Start(panel);
        Include(panel, tile);
        if (panel.EndsIn(tile)) Finish(panel);
      }
      skips = !Holds(tile);
    }
    for (int64_t i = 0; i < count; ++i) {
      if (panels[i].SeesAny()) continue;
      Start(panels[i]);
      Finish(panels[i]);
    }
  }

 private:
  int64_t value_lines() const { return RoundUp(args_.value_dim, std::max(kLanes, kBlockRows)); }

  // The panel's part of the query or of the output.
  void Expect(const Tensor& tensor, const Panel& panel) {
    const int64_t bytes = tensor.dims[2] * SizeOf(tensor.dtype);
    const char* row = tensor.Row<char>(row_);
    for (int64_t i = 0; i < panel.columns; ++i) {
      prefetcher_.Add(row + panel.at[i].Index(args_) * bytes, bytes);
    }
  }

  bool Holds(KeyRange tile) const { return slots_.keys.high == tile.high; }

  void Hold(KeyRange tile) {
    if (Holds(tile)) return;
    slots_.Find(args_, sequence_, tile);
    keys_.Fill(slots_);
    values_.Fill(slots_);
  }

  void Describe(Panel& panel) const {
    panel.seen_by_any = {};
    panel.seen_by_all = {0, sequence_.keys};
    panel.sees_other_ids = false;
    for (int64_t i = 0; i < kPanelColumns; ++i) {
      const QueryHead at = panel.at[std::min(i, panel.columns - 1)];
      const KeyRange seen = sequence_.Visible(at.query);
      panel.low[i] = seen.low;
      panel.high[i] = seen.high;
      panel.seen_by_any = Hull(panel.seen_by_any, seen);
      panel.seen_by_all = Intersection(panel.seen_by_all, seen);
      panel.sees_other_ids |= sequence_.SeesOtherIds(at.query);
      if (sequence_.segments) panel.ids[i] = *args_.query_segments.Row<int32_t>(row_, at.query);
      if (args_.slopes) {
        panel.positions[i] = static_cast<int32_t>(sequence_.Position(at.query));
        panel.slopes[i] = *args_.slopes.Row<float>(row_, at.head);
      }
    }
  }

  void Start(Panel& panel) const {
    std::fill_n(panel.peak, kPanelVectors, Splat(-kInfinity));
    std::fill_n(panel.total, kPanelVectors, Floats{});
    std::memset(panel.weighted, 0, value_lines() * sizeof(Line));
    WithFloat(args_.query.dtype, [&, scale = sequence_.scale]<typename T>(T*) {
      const T* queries[kPanelColumns];
      for (int64_t i = 0; i < panel.columns; ++i) {
        queries[i] = args_.query.Row<T>(row_, panel.at[i].Index(args_) * args_.key_dim);
      }
      LoadLines(panel.columns, args_.key_dim, panel.query, [&](int i, int64_t offset, auto lanes) {
        return Load(queries[i] + offset, lanes) * scale;
      });
    });
  }

  // From the first to the last of these keys that has the segment id of some column.
  KeyRange SharingAnId(const Panel& panel, KeyRange keys) const {
    const int32_t* ids = args_.key_segments.Row<int32_t>(row_);
    const auto shares = [&](int64_t key) {
      Ints equal = {};
      JAXOPS_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        equal |= LoadBits<Ints>(panel.ids + v * kLanes) == ids[key];
      }
      return GreaterBits(Ints{}, equal) != 0;
    };
    while (keys.low < keys.high && !shares(keys.low)) ++keys.low;
    while (keys.low < keys.high && !shares(keys.high - 1)) --keys.high;
    return keys;
  }

  // Whether the bias and mask leave any score of these keys.
  bool LoadTileTerms(const Panel& panel, KeyRange keys) {
    const int64_t count = keys.high - keys.low;
    for (int64_t i = 0; i < panel.columns; ++i) {
      LoadTerms(args_, panel.at[i], keys.low, count, terms_by_column_ + i * kTileKeys);
    }
    Floats highest = Splat(-kInfinity);
    LoadLines(panel.columns, count, terms_, [&](int i, int64_t offset, auto) {
      const Floats terms = Load(terms_by_column_ + i * kTileKeys + offset);
      highest = terms == -kInfinity ? highest : Floats{};
      return terms;
    });
    return MaxOf(highest) == 0;
  }

  // Turns raw scores into final ones, which are -inf for hidden keys.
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
    if (args_.slopes) {
      each_score([&](Floats score, int i, int v) {
        return WithAlibi(score, Load(panel.slopes + v * kLanes),
                         LoadBits<Ints>(panel.positions + v * kLanes),
                         Splat(static_cast<int32_t>(keys.low + i)));
      });
    }
    if (args_.bias || args_.mask) {
      each_score([&](Floats score, int i, int v) { return WithTerms(score, terms_[i][v]); });
    }
    if (panel.sees_other_ids) {
      each_score(
          [&, ids = args_.key_segments.Row<int32_t>(row_, keys.low)](Floats score, int i, int v) {
            return LoadBits<Ints>(panel.ids + v * kLanes) == ids[i] ? score : -kInfinity;
          });
    }
    if (slots_.has_holes) {
      each_score([&](Floats score, int i, int) {
        return slots_[keys.low + i] == kNowhere ? Splat(-kInfinity) : score;
      });
    }
    if (keys.low < panel.seen_by_all.low || keys.high > panel.seen_by_all.high) {
      each_score([&](Floats score, int i, int v) {
        const Ints key = Splat(static_cast<int32_t>(keys.low + i));
        const Floats from_low = key < LoadBits<Ints>(panel.low + v * kLanes) ? -kInfinity : score;
        return key < LoadBits<Ints>(panel.high + v * kLanes) ? from_low : -kInfinity;
      });
    }
  }

  void Include(Panel& panel, KeyRange tile) {
    KeyRange keys = Intersection(tile, panel.seen_by_any);
    if (panel.sees_other_ids) keys = SharingAnId(panel, keys);
    const int64_t count = keys.high - keys.low;
    if (count <= 0 || ((args_.bias || args_.mask) && !LoadTileTerms(panel, keys))) return;
    Hold(tile);
    WithConstant<kPanelVectors>(CeilDiv(panel.columns, kLanes), [&](auto vectors) {
      for (int64_t i = 0; i < count; i += kBlockRows) {
        prefetcher_.Step();
        MultiplyBlock<vectors>(keys_[keys.low + i], keys_.stride(), 1, panel.query, args_.key_dim,
                               nullptr, scores_ + i);
      }
      Adjust(panel, keys);
      Line decay;
      AdvanceSoftmax<vectors>(panel, scores_, count, decay);
      for (int64_t i = 0; i < args_.value_dim; i += kBlockRows) {
        prefetcher_.Step();
        MultiplyBlock<vectors>(values_[keys.low] + i, 1, values_.stride(), scores_, count, decay,
                               panel.weighted + i);
      }
    });
  }

  void Finish(const Panel& panel) {
    const bool is_plain = !args_.sinks && !args_.residual && !args_.Overflowed(row_);
    for (int v = 0; v * kLanes < panel.columns; ++v) {
      const QueryHead* at = panel.at + v * kLanes;
      const int count = std::min<int64_t>(panel.columns - v * kLanes, kLanes);
      Floats total = panel.total[v];
      for (int i = 0; !is_plain && i < count; ++i) {
        total[i] = FinishSoftmax(args_, at[i], panel.peak[v][i], total[i]);
      }
      WithFloat(args_.out.dtype, [&]<typename T>(T*) {
        T* outs[kLanes];
        for (int i = 0; i < count; ++i) {
          outs[i] = args_.out.Row<T>(row_, at[i].Index(args_) * args_.value_dim);
        }
        ForEachVector(args_.value_dim, [&](int64_t offset, auto lanes) {
          Floats block[kLanes];
          for (int i = 0; i < kLanes; ++i)
            block[i] = Normalised(panel.weighted[offset + i][v], total);
          TransposeBlock(block, reinterpret_cast<float*>(block), kLanes);
          for (int i = 0; i < count; ++i) Store(block[i], outs[i] + offset, lanes);
        });
      });
    }
  }

  const AttentionArgs& args_;
  const Sequence& sequence_;
  const int64_t row_, kv_head_;
  Slots slots_;  // Of the tile that is held.
  Tile keys_, values_;
  Prefetcher prefetcher_;
  const Scratch<Line> scores_, terms_;
  const Scratch<float> terms_by_column_;
};

// How a sequence's columns are dealt to tasks.
struct Plan {
  const Sequence* sequence;
  int64_t columns, panels;  // Of each KV head.
  int64_t keys;             // About how many a panel sees.
  int64_t task_columns = 0, tasks_per_head = 0, first_task = 0;
};

}  // namespace

void Prefill(const AttentionArgs& args, std::span<const Sequence> sequences, Threads& threads) {
  const Scratch<Plan> storage(sequences.size());
  const std::span<Plan> plans(storage.data(), sequences.size());
  double work = 0;
  for (size_t i = 0; i < plans.size(); ++i) {
    const Sequence& sequence = sequences[i];
    const int64_t columns = (sequence.end - sequence.begin) * args.group;
    const KeyRange last = sequence.AttentionSequence::Visible(sequence.end - 1);
    plans[i] = {&sequence, columns, CeilDiv(columns, kPanelColumns),
                std::max(last.high - last.low, kTileKeys)};
    work += double(args.kv_heads * plans[i].panels) * plans[i].keys;
  }
  // Short tasks go last, where they even out the threads.
  std::sort(plans.begin(), plans.end(),
            [](const Plan& a, const Plan& b) { return a.keys > b.keys; });
  const int64_t fit = kTaskFloats / (kPanelColumns * (args.key_dim + args.value_dim + 1));
  int64_t tasks = 0;
  for (Plan& plan : plans) {
    const int64_t share = work / (plan.keys * kTasksPerThread * threads.count());
    plan.task_columns = Clamp(std::min(fit, share), 1, plan.panels) * kPanelColumns;
    plan.tasks_per_head = CeilDiv(plan.columns, plan.task_columns);
    plan.first_task = std::exchange(tasks, tasks + args.kv_heads * plan.tasks_per_head);
  }
  threads.ForEach(tasks, [&](int64_t task) {
    const Plan& plan = std::partition_point(
        plans.begin(), plans.end(), [=](const Plan& plan) { return plan.first_task <= task; })[-1];
    task -= plan.first_task;
    // The last queries see the most keys, so they go first.
    const int64_t first =
        (plan.tasks_per_head - 1 - task % plan.tasks_per_head) * plan.task_columns;
    Task(args, *plan.sequence, task / plan.tasks_per_head)
        .Run(plan.sequence->begin * args.group + first,
             std::min(plan.task_columns, plan.columns - first));
  });
}

}  // namespace jaxops::attention
