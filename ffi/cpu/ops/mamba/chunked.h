// The state-space model a chunk of tokens at a time, as matrix products. With u[j] = Δ[j] x[j],
// w[i, j] the decay over the tokens in (j, i], and d[i] the decay since the chunk began:
//
//   y[i] = d[i] C[i] S + sum over j <= i of (C[i] . B[j]) w[i, j] u[j]
//   S    = d[last] S   + sum over j of B[j] w[last, j] u[j]
//
// w and d are running products, as in the recurrence, so nothing cancels. S is kept transposed,
// which puts channels in the lanes of every product.
#pragma once

#include "cpu/matrix/lookahead.h"
#include "cpu/matrix/tile.h"
#include "cpu/ops/mamba/ssm_head.h"

namespace jaxops {

// Scans neighbouring heads of one group together, since they share C . B.
class ChunkedScan {
 public:
  ChunkedScan(const SsmArgs& args, int64_t heads) : a_(args), heads_(heads) {
    // Tiles also compute on the padding, and discard what comes of it.
    for (float* rows : {B_.data(), C_.data()}) std::fill_n(rows, kChunk * state_pitch_, 0.0f);
    for (float* rows : {x_.data(), inputs_.data()}) std::fill_n(rows, kChunk * pitch_, 0.0f);
    std::fill_n(staged_.data(), head_floats_, 0.0f);
  }

  void Run(const Sequence& s, int64_t first_head) {
    const auto head = [&](int64_t i) { return Head{a_, s, first_head + i}; };
    const int64_t slot = a_.sequences.Destination(s);
    for (position_ = 0; position_ < s.length; position_ += kChunk) {
      tokens_ = std::min<int64_t>(kChunk, s.length - position_);
      LoadGroup(head(0));
      PlanLookahead(head(0));
      for (int64_t i = 0; i < heads_; ++i) {
        float* const state = states_ + i * head_floats_;
        if (position_ == 0) LoadState(head(i), state);
        Advance(head(i), state);
        if (position_ + tokens_ == s.length && slot != kNoSlot) StoreState(head(i), state, slot);
      }
    }
  }

 private:
  static constexpr int kTileRows = kRegisters >= 32 ? 8 : 6, kShortTileRows = 4;
  static constexpr int kTileVectors = 2;
  static constexpr int kStrip = kTileVectors * kLanes;
  // Longer chunks spend more on the triangle, and shorter ones on loading and storing S. It divides
  // 32 everywhere, since cutting a sequence at multiples of that must change no bit.
  static constexpr int kChunk = kRegisters >= 32 ? 16 : 32;
  static constexpr int kScoreRows = 8;
  // The first tokens go in short tiles, which leaves the others whole ones.
  static constexpr int kInShortTiles = kChunk % kTileRows ? 2 * kShortTileRows : 0;
  static_assert(kChunk % kLanes == 0 && kChunk % kScoreRows == 0);
  static_assert((kChunk - kInShortTiles) % kTileRows == 0);

  // A transposed state is a series of strips [state_pitch_, width], each contiguous.
  template <typename F>
  void ForEachStrip(float* state, F f) const {
    for (int64_t p = 0; p < pitch_; p += kStrip) {
      f(state + p * state_pitch_, p, std::min<int64_t>(kStrip, pitch_ - p));
    }
  }

  void LoadState(const Head& head, float* state) const {
    if (head.s.source == kNoSlot) return (void)std::fill_n(state, head_floats_, 0.0f);
    WidenRows(head.State(head.s.source), a_.state.dtype, a_.state_size, a_.head_size, a_.state_size,
              staged_, state_pitch_);
    ForEachStrip(state, [&](float* strip, int64_t p, int64_t width) {
      TransposeMatrix(staged_ + p * state_pitch_, state_pitch_, width, state_pitch_, strip, width);
    });
  }

  void StoreState(const Head& head, float* state, int64_t slot) const {
    ForEachStrip(state, [&](float* strip, int64_t p, int64_t width) {
      TransposeMatrix(strip, width, state_pitch_, width, staged_ + p * state_pitch_, state_pitch_);
    });
    char* to = static_cast<char*>(head.State(slot));
    for (int64_t p = 0; p < a_.head_size; ++p, to += a_.state_size * SizeOf(a_.state.dtype)) {
      Narrow(staged_ + p * state_pitch_, a_.state_size, a_.state.dtype, to);
    }
  }

  // It takes a step for each tile of UpdateState, and about as many in ComputeOutputs.
  void PlanLookahead(const Head& first) {
    const int64_t next = position_ + kChunk,
                  tokens = std::min<int64_t>(kChunk, first.s.length - next);
    const int64_t tiles = heads_ * CeilDiv(pitch_, kStrip) * CeilDiv(a_.state_size, kTileRows);
    ahead_.Clear();
    if (tokens <= 0) return;
    const int64_t row = first.s.row, token = first.s.begin + next, group = a_.GroupOf(first.index);
    for (const Tensor* x : {&a_.B, &a_.C}) ahead_.Add(*x, row, token, tokens, group, 1);
    for (const Tensor* x : {&a_.dt, &a_.x, &a_.z, &a_.y}) {
      ahead_.Add(*x, row, token, tokens, first.index, heads_);
    }
    ahead_.Spread(2 * tiles);
  }

  // Fills B_, C_ and scores_[i, j] = C[i] . B[j] for j <= i.
  void LoadGroup(const Head& head) {
    const int64_t size = a_.state_size, stride = a_.groups * size, pitch = state_pitch_;
    WidenRows(head.OfGroup(a_.B, position_), a_.B.dtype, stride, tokens_, size, B_, pitch);
    WidenRows(head.OfGroup(a_.C, position_), a_.C.dtype, stride, tokens_, size, C_, pitch);
    TransposeMatrix(C_, pitch, kChunk, pitch, C_transposed_, kChunk);
    TransposeMatrix(B_, pitch, kChunk, pitch, B_transposed_, kChunk);
    for (int64_t i = 0; i < tokens_; i += kScoreRows) {
      for (int64_t j = 0; j < i + kScoreRows; j += kLanes) {
        Tile<kScoreRows, 1> tile = {};
        for (int64_t n = 0; n < size; ++n) {
          tile.AddOuter(C_transposed_ + n * kChunk + i, 1, B_transposed_ + n * kChunk + j);
        }
        tile.ForEach([&](Floats& sum, int r, int) { Store(sum, scores_ + (i + r) * kChunk + j); });
      }
    }
  }

  // Fills steps_ with Δ, since_start_ with d, mixing_ with scores times w, and to_end_ with
  // w[last].
  void LoadDecays(const Head& head) {
    const int64_t row = head.s.row;
    float decays[kChunk];
    WithFloat(a_.dt.dtype, [&]<typename T>(T*) {
      const T* dt = a_.dt.Row<T>(row, head.Entry(position_));
      T gathered[kChunk] = {};
      for (int64_t i = 0; i < tokens_; ++i) gathered[i] = dt[i * a_.heads];
      Convert(gathered, kChunk, steps_);
    });
    const float rate = ReadFloat(a_.A, row, head.index);
    const float bias = a_.dt_bias ? ReadFloat(a_.dt_bias, row, head.index) : 0.0f;
    for (int i = 0; i < kChunk; i += kLanes) {
      const Floats step = StepSize(a_, Load(steps_ + i) + bias);
      Store(step, steps_ + i);
      Store(Exp(step * rate), decays + i);
    }

    Floats weights[kChunk / kLanes] = {};
    float product = 1.0f;
    for (int i = 0; i < tokens_; ++i) {
      since_start_[i] = product *= decays[i];
      JAXOPS_UNROLL
      for (int j = 0; j < kChunk; j += kLanes) {
        Floats& w = weights[j / kLanes];
        w = Iota() + j < i ? w * decays[i] : Splat(1.0f);
        Store(w * Load(scores_ + i * kChunk + j), mixing_ + i * kChunk + j);
      }
    }
    JAXOPS_UNROLL
    for (int j = 0; j < kChunk; j += kLanes) Store(weights[j / kLanes], to_end_ + j);
  }

  // Fills x_, and inputs_ with u.
  void LoadInputs(const Head& head) const {
    WithFloat(a_.x.dtype, [&]<typename T>(T*) {
      const T* from = static_cast<const T*>(head.Channels(a_.x, position_));
      const int64_t tokens = tokens_, size = a_.head_size, stride = head.token_stride();
      for (int64_t t = 0; t < tokens; ++t, from += stride) {
        float *const x = x_ + t * pitch_, *const inputs = inputs_ + t * pitch_;
        const float step = steps_[t];
        ForEachVector(size, [=](int64_t p, auto lanes) __attribute__((always_inline)) {
          const Floats value = Load(from + p, lanes);
          Store(value, x + p);
          Store(value * step, inputs + p);
        });
      }
    });
  }

  void Advance(const Head& head, float* state) {
    LoadDecays(head);
    LoadInputs(head);
    ForEachStrip(state, [&](float* strip, int64_t p, int64_t width) {
      WithConstant<kTileVectors>(width / kLanes, [&](auto vectors) {
        if constexpr (kInShortTiles > 0)
          ComputeOutputs<kShortTileRows, vectors>(strip, p, 0, kInShortTiles);
        ComputeOutputs<kTileRows, vectors>(strip, p, kInShortTiles, tokens_);
        UpdateState<vectors>(strip, p);
      });
    });
    output_.Write(head, position_, tokens_, sums_, x_);
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] void ComputeOutputs(const float* strip, int64_t p, int64_t begin, int64_t end) {
    const int64_t size = a_.state_size, pitch = pitch_;
    const float* x = inputs_ + p;
    for (int64_t i = begin; i < end; i += kRows) {
      Tile<kRows, kVectors> tile = {};
      const float* C = C_transposed_ + i;
      for (int64_t first = 0; first < size; first += kChunk) {
        ahead_.Step();
        for (int64_t n = first, last = std::min(first + kChunk, size); n < last; ++n) {
          tile.AddOuter(C + n * kChunk, 1, strip + n * kVectors * kLanes);
        }
      }
      tile.ForEach([&](Floats& sum, int r, int) { sum *= since_start_[i + r]; });
      const float* mixing = mixing_ + i * kChunk;
      for (int64_t j = 0; j < i; ++j) tile.AddOuter(mixing + j, kChunk, x + j * pitch);
      // Later tokens are left out, not multiplied by zero: they may be NaN.
      JAXOPS_UNROLL
      for (int j = 0; j < kRows; ++j) {
        tile.AddOuter(mixing + i + j, kChunk, x + (i + j) * pitch, j);
      }
      float* sums = sums_ + i * pitch + p;
      tile.ForEach([&](Floats& sum, int r, int column) { Store(sum, sums + r * pitch + column); });
    }
  }

  template <int kVectors>
  [[gnu::noinline]] void UpdateState(float* strip, int64_t p) {
    constexpr int kWidth = kVectors * kLanes;
    const int64_t tokens = tokens_;
    alignas(Floats) float inputs[kChunk][kWidth];
    for (int64_t j = 0; j < tokens; ++j) {
      JAXOPS_UNROLL
      for (int c = 0; c < kWidth; c += kLanes) {
        Store(Load(inputs_ + j * pitch_ + p + c) * to_end_[j], inputs[j] + c);
      }
    }
    const float decay = since_start_[tokens - 1];
    for (int64_t n = 0; n < a_.state_size; n += kTileRows) {
      ahead_.Step();
      float* rows = strip + n * kWidth;
      Tile<kTileRows, kVectors> tile;
      tile.ForEach([&](Floats& sum, int r, int c) { sum = Load(rows + r * kWidth + c) * decay; });
      const float* B = B_transposed_ + n * kChunk;
      for (int64_t j = 0; j < tokens; ++j) tile.AddOuter(B + j, kChunk, inputs[j]);
      tile.ForEach([&](Floats& sum, int r, int c) { Store(sum, rows + r * kWidth + c); });
    }
  }

  const SsmArgs& a_;
  const int64_t heads_;
  const int64_t pitch_ = RoundUp(a_.head_size, kLanes);
  const int64_t state_pitch_ = RoundUp(RoundUp(a_.state_size, kTileRows), kLanes);
  const int64_t head_floats_ = pitch_ * state_pitch_;
  const Scratch<float> states_{heads_ * head_floats_}, staged_{head_floats_};
  const Scratch<float> B_{kChunk * state_pitch_}, C_{kChunk * state_pitch_};
  const Scratch<float> B_transposed_{state_pitch_ * kChunk}, C_transposed_{state_pitch_ * kChunk};
  const Scratch<float> x_{kChunk * pitch_}, inputs_{kChunk * pitch_}, sums_{kChunk * pitch_};
  const OutputWriter output_{a_, kChunk, pitch_};
  Lookahead ahead_;
  alignas(Floats) float scores_[kChunk * kChunk] = {};
  alignas(Floats) float mixing_[kChunk * kChunk] = {};
  float steps_[kChunk], since_start_[kChunk] = {}, to_end_[kChunk];
  int64_t position_ = 0, tokens_ = 0;  // The chunk.
};

}  // namespace jaxops
