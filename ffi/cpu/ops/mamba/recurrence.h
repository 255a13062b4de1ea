// The state-space model a token at a time: one pass over the state, at the speed of memory.
#pragma once

#include "cpu/ops/mamba/ssm_head.h"

namespace jaxops {

// Lane i of the result is the sum of vector i. It destroys the vectors.
template <int kCount = kLanes>
JAXOPS_INLINE Floats SumEach(Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    JAXOPS_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = Shuffle<[](int lane) { return 2 * lane; }>(a, b) +
                   Shuffle<[](int lane) { return 2 * lane + 1; }>(a, b);
    }
    return SumEach<kCount / 2>(vectors);
  }
}

class Recurrence {
 public:
  explicit Recurrence(const SsmArgs& args)
      : a_(args),
        size_(args.head_size * args.state_size),
        pitch_(RoundUp(args.head_size, kLanes)),
        rate_per_element_(args.A.dims[2] != 1) {}

  void Run(const Head& head) const {
    const Sequence& s = head.s;
    if (s.length == 0) return;
    LoadParameters(head);
    const int64_t slot = a_.sequences.Destination(s);
    if (s.length == 1 && s.source != kNoSlot && slot != kNoSlot && !rate_per_element_) {
      return WithFloat(a_.state.dtype, [&]<typename T>(T*) {
        Step<false>(head, 0, static_cast<T*>(head.State(s.source)),
                    static_cast<T*>(head.State(slot)));
      });
    }

    // Between the tokens of one call, the state is never rounded.
    float* const state = state_;
    if (s.source == kNoSlot) {
      std::fill_n(state, size_, 0.0f);
    } else {
      Widen(head.State(s.source), a_.state.dtype, size_, state);
    }
    for (int64_t t = 0; t < s.length; ++t) {
      rate_per_element_ ? Step<true>(head, t, state, state) : Step<false>(head, t, state, state);
      const int64_t to = a_.sequences.DestinationAfter(s, t);
      if (to != kNoSlot) Narrow(state, size_, a_.state.dtype, head.State(to));
    }
  }

 private:
  // The hardware's prefetcher stops at every page.
  static constexpr int kPrefetchBytes = 4096;

  void LoadParameters(const Head& head) const {
    const int64_t row = head.s.row, channels = a_.head_size, rows = a_.A.dims[1];
    if (!rate_per_element_) {
      ReadBroadcast(a_.A, row, head.index, rows, channels, rates_);
    } else if (rows == channels) {
      Widen(a_.A.Row(row, head.index * size_), a_.A.dtype, size_, rates_);
    } else {
      const int64_t n = a_.state_size;
      WidenRows(a_.A.Row(row, head.index * n), a_.A.dtype, 0, channels, n, rates_, n);
    }
    if (a_.dt_bias) ReadBroadcast(a_.dt_bias, row, head.index, a_.dt_bias.dims[1], channels, bias_);
  }

  // Fills x_, and each channel's step size, input and (if it has just one) decay.
  void LoadToken(const Head& head, int64_t position) const {
    Widen(head.Channels(a_.x, position), a_.x.dtype, a_.head_size, x_);
    ReadBroadcast(a_.dt, head.s.row, head.Entry(position), a_.dt.dims[3], a_.head_size, steps_);
    ForEachVector(a_.head_size, [&](int64_t p, auto lanes) {
      const Floats dt = Load(steps_ + p, lanes);
      const Floats step = StepSize(a_, a_.dt_bias ? dt + Load(bias_ + p, lanes) : dt);
      Store(step, steps_ + p);
      Store(step * Load(x_ + p, lanes), inputs_ + p);
      if (!rate_per_element_) Store(Exp(step * Load(rates_ + p, lanes)), decays_ + p);
    });
  }

  template <bool kRatePerElement, typename T>
  void Step(const Head& head, int64_t position, const T* from, T* to) const {
    LoadToken(head, position);
    const int64_t size = a_.state_size;
    const float* B = AsFloats(head.OfGroup(a_.B, position), a_.B.dtype, size, B_);
    const float* C = AsFloats(head.OfGroup(a_.C, position), a_.C.dtype, size, C_);
    for (int64_t first = 0; first < a_.head_size; first += kLanes) {
      Floats sums[kLanes];
      const int64_t rows = std::min<int64_t>(kLanes, a_.head_size - first);
      for (int64_t p = first; p < first + rows; ++p, from += size, to += size) {
        const float* rates = rates_ + (kRatePerElement ? p * size : 0);
        const Floats input = Splat(inputs_[p]);
        const Floats factor = Splat(kRatePerElement ? steps_[p] : decays_[p]);
        Floats sum = {};
        ForEachVector(size, [&](int64_t n, auto lanes) __attribute__((always_inline)) {
          __builtin_prefetch(reinterpret_cast<const char*>(from + n) + kPrefetchBytes);
          const Floats decay = kRatePerElement ? Exp(factor * Load(rates + n, lanes)) : factor;
          Floats value = MulAdd(decay, Load(from + n, lanes), input * Load(B + n, lanes));
          Store(value, to + n, lanes);
          // Past the end, an infinite input times zero is NaN.
          if (lanes.count < kLanes) value = Iota() < lanes.count ? value : Floats{};
          sum = MulAdd(value, Load(C + n, lanes), sum);
        });
        sums[p - first] = sum;
      }
      for (int64_t unused = rows; unused < kLanes; ++unused) sums[unused] = Floats{};
      Store(SumEach(sums), sums_ + first);
    }
    output_.Write(head, position, 1, sums_, x_);
  }

  const SsmArgs& a_;
  const int64_t size_, pitch_;
  const bool rate_per_element_;
  const Scratch<float> state_{size_}, rates_{rate_per_element_ ? size_ : pitch_};
  const Scratch<float> B_{a_.state_size}, C_{a_.state_size};
  const Scratch<float> bias_{pitch_}, x_{pitch_}, steps_{pitch_}, inputs_{pitch_};
  const Scratch<float> decays_{pitch_}, sums_{pitch_};
  const OutputWriter output_{a_, 1, pitch_};
};

}  // namespace jaxops
