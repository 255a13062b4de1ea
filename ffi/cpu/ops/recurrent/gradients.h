// What the backward kernels of the recurrent ops share: padding, states, and sums in a fixed order.
#pragma once

#include "cpu/matrix/floats.h"
#include "cpu/ops/recurrent/sequences.h"

namespace jaxops {

// The derivative of Silu at x, given Sigmoid(x).
JAXOPS_INLINE Floats SiluSlope(Floats x, Floats sigmoid) {
  return MulAdd(x * sigmoid, 1.0f - sigmoid, sigmoid);
}

// to += from
inline void AddFloats(const float* from, int64_t count, float* to) {
  ForEachVector(count, [&](int64_t i, auto lanes) {
    Store(Load(to + i, lanes) + Load(from + i, lanes), to + i, lanes);
  });
}

// Zeroes these gradients, of operands [lines, width, ...], at the tokens that no sequence has.
inline void ZeroPaddingOfGradients(std::initializer_list<Tensor> gradients,
                                   const Sequences& sequences, Threads& threads) {
  for (const Tensor& x : gradients) {
    if (!x || FinishIfEmpty(x, sequences)) continue;
    const int64_t width = x.row_size / sequences.tokens_per_row();
    const int64_t work = x.row_size / sequences.per_row;
    threads.ForRanges(sequences.count(), work, [&](int64_t i, int64_t end) {
      for (; i < end; ++i) ZeroPadding(x, sequences[i], width, 0, width);
    });
  }
}

// The sequences that have tokens, cut into pieces of `size` tokens. The others may be many, and
// must cost neither time nor memory.
class Pieces {
 public:
  Pieces(const Sequences& all, int64_t size) : sequences_(all.count()), first_(all.count() + 1) {
    first_[0] = 0;
    for (int64_t i = 0; i < all.count(); ++i) {
      const Sequence s = all[i];
      if (s.length == 0) continue;
      sequences_[active_] = s;
      first_[active_ + 1] = first_[active_] + CeilDiv(s.length, size);
      ++active_;
    }
  }

  std::span<const Sequence> sequences() const { return {sequences_.data(), size_t(active_)}; }
  // How many of those come before a sequence of the call.
  int64_t Before(int64_t row, int64_t index = 0) const {
    const auto is_before = [&](const Sequence& s) {
      return s.row < row || (s.row == row && s.index < index);
    };
    const Sequence* first = sequences_;
    return std::partition_point(first, first + active_, is_before) - first;
  }
  int64_t NumberOf(const Sequence& s) const { return Before(s.row, s.index); }

  int64_t count() const { return first_[active_]; }
  int64_t FirstOf(int64_t row, int64_t index = 0) const { return first_[Before(row, index)]; }
  int64_t FirstOf(const Sequence& s) const { return FirstOf(s.row, s.index); }
  const Sequence& Owner(int64_t piece) const {
    const int64_t* first = first_;
    return sequences_[std::upper_bound(first, first + active_, piece) - first - 1];
  }

 private:
  const Scratch<Sequence> sequences_;
  const Scratch<int64_t> first_;
  int64_t active_ = 0;
};

// The cotangent of the new states, and the gradient of the initial ones. A sequence reads and
// writes the first `extent` elements of a slot, and all else passes through the op.
class StateGradient {
 public:
  template <typename... Dims>
  StateGradient(Call& call, const Sequences& sequences, const Pieces& pieces, int64_t extent,
                const Tensor& state, Dims... dims)
      : sequences_(sequences),
        pieces_(pieces),
        extent_(extent),
        slot_size_((dims * ...)),
        cotangent_(call.Has("state")
                       ? call.OptionalInput("cotangent1", state.dtype, {state.dims[0], dims...})
                       : call.OptionalInput("cotangent1", state.dtype, {dims...})),
        gradient_(call.Has("state")
                      ? call.Gradient("state", state)
                      : call.Gradient("own_state", call.Input("own_state", kFloats, {dims...}))),
        initial_(gradient_ ? pieces.sequences().size() * extent : 0) {}

  // The cotangent of the last state of `s`, from element `index` on. Null stands for zeros.
  const void* OfLast(const Sequence& s, int64_t index) const {
    const int64_t slot = sequences_.Destination(s);
    return cotangent_ && slot != kNoSlot ? cotangent_.Row(s.row, slot * slot_size_ + index)
                                         : nullptr;
  }

  // Where the gradient of its first state must be put, or null.
  float* OfFirst(const Sequence& s, int64_t index) const {
    if (!gradient_ || s.source == kNoSlot) return nullptr;
    return initial_ + pieces_.NumberOf(s) * extent_ + index;
  }

  // Writes the result, once every sequence with tokens has done that.
  void Finish(Threads& threads) const {
    if (!gradient_) return;
    const std::span<const Sequence> active = pieces_.sequences();
    // Several sequences may read one slot, so each slot has a list of them.
    const int64_t pool = sequences_.pool_size, slots = sequences_.rows * pool;
    const Scratch<int64_t> first_reader(slots), next_reader(active.size());
    const Scratch<bool> written(slots);
    std::fill_n(first_reader.data(), slots, -1);
    std::fill_n(written.data(), slots, false);
    for (int64_t i = 0; i < std::ssize(active); ++i) {
      const Sequence& s = active[i];
      if (const int64_t to = sequences_.Destination(s); to != kNoSlot) {
        written[s.row * pool + to] = true;
      }
      if (s.source != kNoSlot) {
        next_reader[i] = std::exchange(first_reader[s.row * pool + s.source], i);
      }
    }

    constexpr int64_t kRun = 2048;
    const int64_t runs = CeilDiv(slot_size_, kRun);
    threads.ForRanges(slots * runs, std::min(kRun, slot_size_), [&](int64_t task, int64_t end) {
      for (; task < end; ++task) {
        const int64_t slot = task / runs, first = task % runs * kRun;
        const int64_t row = slot / pool, at = slot % pool * slot_size_ + first;
        const int64_t count = std::min(kRun, slot_size_ - first);
        const int64_t used = Clamp(extent_ - first, 0, count);
        float sum[kRun];
        if (cotangent_) Widen(cotangent_.Row(row, at), cotangent_.dtype, count, sum);
        std::fill_n(sum, !cotangent_ ? count : written[slot] ? used : 0, 0.0f);
        for (int64_t i = first_reader[slot]; i >= 0 && used > 0; i = next_reader[i]) {
          AddFloats(initial_ + i * extent_ + first, used, sum);
        }
        Narrow(sum, count, gradient_.dtype, gradient_.Row(row, at));
      }
    });
  }

 private:
  const Sequences& sequences_;
  const Pieces& pieces_;
  const int64_t extent_, slot_size_;
  const Tensor cotangent_, gradient_;
  const Scratch<float> initial_;
};

}  // namespace jaxops
