// gated_delta_rule, always token by token. On tiles that stay in cache that takes hardly more
// arithmetic than the chunked form, and no bit depends on where a prompt is cut.
#include "common/ops/delta_rule.h"

#include <cmath>

#include "cpu/matrix/floats.h"
#include "cpu/matrix/lookahead.h"
#include "cpu/ops/recurrent/delta_tile.h"
#include "cpu/ops/recurrent/sequences.h"

namespace jaxops::delta {
namespace {

// The tokens that are prepared at a time, and that pass a tile before the next one's turn.
constexpr int64_t kBlock = 32;

// Runs `width` columns of one head of a sequence, from column `first` on.
class Recurrence {
 public:
  Recurrence(const DeltaRuleArgs& args, int64_t first, int64_t width)
      : a_(args),
        rows_(args.key_size),
        first_(first),
        width_(width),
        pitch_(RoundUp(width, kTileWidth)) {
    // What fills up the last tile is never stored, but must have a value.
    if (pitch_ != width_) std::fill_n(values_.data(), kBlock * pitch_, 0.0f);
  }

  void Run(const Sequence& s, int64_t head) {
    s_ = s;
    head_ = head;
    ZeroPadding(a_.o, s, a_.heads * a_.value_size, a_.ValueAt(0, head) + first_, width_);
    if (CanStayInPool()) return WithFloat(a_.state.dtype, [&]<typename T>(T*) { RunInPool<T>(); });
    // Between the tokens of one call, the state is never rounded.
    LoadState();
    const int64_t block = a_.sequences.speculative() ? 1 : kBlock;
    for (int64_t position = 0; position < s.length; position += block) {
      const int64_t tokens = std::min(block, s.length - position);
      ReadTokens(position, tokens);
      PlanLookahead(position + tokens, std::min(block, s.length - position - tokens));
      for (int64_t column = 0; column < pitch_; column += kTileWidth) RunTile(column, tokens);
      WriteOutputs(position, tokens);
      StoreState(a_.sequences.DestinationAfter(s, position + tokens - 1));
    }
  }

 private:
  template <typename T>
  T* State(int64_t slot) const {
    return a_.state.Row<T>(s_.row, a_.StateAt(slot, head_) + first_);
  }

  Token TokenOfBlock(int64_t t, int64_t column) const {
    return {queries_ + t * rows_, keys_ + t * rows_, values_ + t * pitch_ + column, decays_[t],
            betas_[t]};
  }

  // Whether each token finds its state in the pool, unrounded, and has a slot for the new one.
  bool CanStayInPool() const {
    if (s_.source == kNoSlot || pitch_ != width_) return false;
    if (s_.length > 1 && a_.state.dtype != DType::kF32) return false;
    for (int64_t t = 0; t < s_.length; ++t) {
      if (a_.sequences.DestinationAfter(s_, t) == kNoSlot) return false;
    }
    return true;
  }

  // Decoding and drafts, which memory limits. Each token prefetches the slot that the next will
  // write, and the last one the next head.
  template <typename T>
  void RunInPool() {
    const int64_t stride = a_.value_size;
    const auto after = [&](int64_t t) { return State<T>(a_.sequences.DestinationAfter(s_, t)); };
    for (int64_t t = 0; t < s_.length; ++t) {
      ReadTokens(t, 1);
      const T* const from = t == 0 ? State<T>(s_.source) : after(t - 1);
      T* const to = after(t);
      const T* ahead = t + 1 < s_.length ? after(t + 1) : State<T>(s_.source) + rows_ * stride;
      const auto prefetch = [&] {
        __builtin_prefetch(ahead, 0, 2);
        ahead += kTileWidth / 2;  // There are two passes.
      };
      for (int64_t column = 0; column < width_; column += kTileWidth) {
        const Columns recalled = Recall(from + column, rows_, stride, keys_, prefetch);
        Update(from + column, to + column, rows_, stride, TokenOfBlock(0, column), recalled, keys_,
               outputs_ + column, prefetch);
      }
      WriteOutputs(t, 1);
    }
  }

  [[gnu::noinline]] void RunTile(int64_t column, int64_t tokens) {
    float* const tile = tiles_ + column * rows_;
    Columns recalled = Recall(tile, rows_, kTileWidth, keys_, [] {});
    for (int64_t t = 0; t < tokens; ++t) {
      ahead_.Step();
      const float* next_key = keys_ + std::min(t + 1, tokens - 1) * rows_;
      recalled = Update(tile, tile, rows_, kTileWidth, TokenOfBlock(t, column), recalled, next_key,
                        outputs_ + t * pitch_ + column, [] {});
    }
  }

  // Calls `f(stored, held, count)` for each row of each tile, in the order of the pool's memory.
  template <typename F>
  void ForEachRunOfState(int64_t slot, F f) const {
    WithFloat(a_.state.dtype, [&]<typename T>(T*) {
      T* stored = State<T>(slot);
      for (int64_t row = 0; row < rows_; ++row, stored += a_.value_size) {
        for (int64_t column = 0; column < width_; column += kTileWidth) {
          f(stored + column, tiles_ + column * rows_ + row * kTileWidth,
            std::min<int64_t>(kTileWidth, width_ - column));
        }
      }
    });
  }

  void LoadState() const {
    if (s_.source == kNoSlot || pitch_ != width_) std::fill_n(tiles_.data(), rows_ * pitch_, 0.0f);
    if (s_.source == kNoSlot) return;
    ForEachRunOfState(s_.source, [](auto* from, float* to, int64_t n) { Convert(from, n, to); });
  }

  void StoreState(int64_t slot) const {
    if (slot == kNoSlot) return;
    ForEachRunOfState(slot, [](auto* to, float* from, int64_t n) { Convert(from, n, to); });
  }

  void ReadKeys(const Tensor& x, int64_t token, int64_t tokens, float scale, float* to) const {
    WidenRows(x.Row(s_.row, a_.KeyAt(token, head_)), x.dtype, a_.key_heads * rows_, tokens, rows_,
              to, rows_);
    for (int64_t t = 0; t < tokens; ++t, to += rows_) {
      float factor = scale;
      if (a_.normalize) {
        Floats squares = {};
        ForEachVector(rows_, [&](int64_t i, auto lanes) {
          squares = MulAdd(Load(to + i, lanes), Load(to + i, lanes), squares);
        });
        factor /= std::sqrt(Sum(squares) + a_.kNormEpsilon);
      }
      ForEachVector(rows_, [&](int64_t i, auto lanes) {
        Store(Load(to + i, lanes) * factor, to + i, lanes);
      });
    }
  }

  void ReadTokens(int64_t position, int64_t tokens) {
    const int64_t token = s_.begin + position;
    ReadKeys(a_.q, token, tokens, a_.scale, queries_);
    ReadKeys(a_.k, token, tokens, 1, keys_);
    WidenRows(a_.v.Row(s_.row, a_.ValueAt(token, head_) + first_), a_.v.dtype,
              a_.heads * a_.value_size, tokens, width_, values_, pitch_);
    for (int64_t t = 0; t < tokens; ++t) {
      decays_[t] = ReadFloat(a_.g, s_.row, a_.GateAt(token + t, head_));
      betas_[t] = ReadFloat(a_.beta, s_.row, a_.GateAt(token + t, head_));
    }
    ForEachVector(tokens, [&](int64_t t, auto lanes) {
      Store(Exp(Load(decays_ + t, lanes)), decays_ + t, lanes);
    });
  }

  void WriteOutputs(int64_t position, int64_t tokens) const {
    for (int64_t t = 0; t < tokens; ++t) {
      const int64_t at = a_.ValueAt(s_.begin + position + t, head_) + first_;
      Narrow(outputs_ + t * pitch_, width_, a_.o.dtype, a_.o.Row(s_.row, at));
    }
  }

  void PlanLookahead(int64_t position, int64_t tokens) {
    ahead_.Clear();
    if (tokens <= 0) return;
    const auto add = [&](const Tensor& x, int64_t first, int64_t count) {
      const int64_t size = SizeOf(x.dtype);
      ahead_.Add(x.Row(s_.row, first), count * size, tokens, x.dims[2] * x.dims[3] * size);
    };
    const int64_t token = s_.begin + position;
    for (const Tensor* x : {&a_.q, &a_.k}) add(*x, a_.KeyAt(token, head_), rows_);
    for (const Tensor* x : {&a_.v, &a_.o}) add(*x, a_.ValueAt(token, head_) + first_, width_);
    ahead_.Spread(CeilDiv(tokens * pitch_, kTileWidth));
  }

  const DeltaRuleArgs& a_;
  const int64_t rows_, first_, width_, pitch_;
  const Scratch<float> tiles_{rows_ * pitch_};
  const Scratch<float> queries_{kBlock * rows_}, keys_{kBlock * rows_};
  const Scratch<float> values_{kBlock * pitch_}, outputs_{kBlock * pitch_};
  float decays_[kBlock], betas_[kBlock];
  Lookahead ahead_;
  Sequence s_;
  int64_t head_;
};

// Sequences of a few tokens stream their states through memory, so threads take runs of heads.
void RunShort(const DeltaRuleArgs& a, std::span<const Sequence> sequences, Threads& threads) {
  const auto run = [&](int64_t begin, int64_t end) {
    Recurrence recurrence(a, 0, a.value_size);
    for (int64_t i = begin; i < end; ++i) recurrence.Run(sequences[i / a.heads], i % a.heads);
  };
  threads.ForRanges(sequences.size() * a.heads, a.key_size * a.value_size, run);
}

// A head is cut only to keep the threads busy, since each piece prepares q and k again.
void RunLong(const DeltaRuleArgs& a, std::span<const Sequence> sequences, Threads& threads) {
  const int64_t wanted = CeilDiv(threads.count() == 1 ? 1 : 2 * threads.count(), a.heads);
  const int64_t width = RoundUp(CeilDiv(a.value_size, wanted), kTileWidth);
  const int64_t pieces = CeilDiv(a.value_size, width);
  threads.ForEach(sequences.size() * a.heads * pieces, [&](int64_t task) {
    const int64_t head = task / pieces, first = task % pieces * width;
    Recurrence(a, first, std::min(width, a.value_size - first))
        .Run(sequences[head / a.heads], head % a.heads);
  });
}

void GatedDeltaRule(Call& call, Threads& threads) {
  const DeltaRuleArgs a = ReadDeltaRuleArgs(call);
  if (FinishIfEmpty(a.o, a.sequences)) return;
  const Scratch<Sequence> room(a.sequences.count());
  const std::span<Sequence> active = FinishIdle(a.o, a.sequences, room);
  const auto is_long = [](const Sequence& s) { return s.length >= kBlock; };
  const auto first_short = std::partition(active.begin(), active.end(), is_long);
  RunLong(a, {active.begin(), first_short}, threads);
  RunShort(a, {first_short, active.end()}, threads);
}

JAXOPS_HANDLER("gated_delta_rule", GatedDeltaRule);

}  // namespace
}  // namespace jaxops::delta
