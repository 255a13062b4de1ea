// What both forms of the state-space model do for a head, before and after its state.
#pragma once

#include "common/ops/ssm.h"
#include "cpu/matrix/floats.h"

namespace jaxops {

// max(x, 0) + log(1 + e) with e = exp(-|x|). The logarithm is 2 atanh(e / (2 + e)), whose series
// keeps the precision of a tiny e.
JAXOPS_INLINE Floats Softplus(Floats x) {
  const Floats e = ExpOfNonPositive(-Abs(x));
  const Floats s = e / (2.0f + e), square = s * s;
  Floats series = Splat(2.0f / 13);
  JAXOPS_UNROLL
  for (int power = 11; power > 0; power -= 2) series = MulAdd(series, square, Splat(2.0f / power));
  return MulAdd(series, s, Max(x, Floats{}));
}

// Δ, from dt plus its bias.
JAXOPS_INLINE Floats StepSize(const SsmArgs& a, Floats dt) {
  if (a.dt_softplus) dt = Softplus(dt);
  return Min(Splat(a.dt_max), Max(Splat(a.dt_min), dt));
}

// Widens entry `entry` of [entries, stored] to `count` values. `stored` is that many, or 1.
inline void ReadBroadcast(const Tensor& tensor, int64_t row, int64_t entry, int64_t stored,
                          int64_t count, float* to) {
  if (stored != 1) return Widen(tensor.Row(row, entry * stored), tensor.dtype, count, to);
  const Floats value = Splat(ReadFloat(tensor, row, entry));
  ForEachVector(count, [&](int64_t i, auto lanes) { Store(value, to + i, lanes); });
}

// One head of one sequence: where its values are.
struct Head {
  const SsmArgs& a;
  const Sequence& s;
  int64_t index;

  int64_t token_stride() const { return a.heads * a.head_size; }
  // Of [tokens, heads].
  int64_t Entry(int64_t position) const { return (s.begin + position) * a.heads + index; }
  void* Channels(const Tensor& x, int64_t position) const {
    return x.Row(s.row, Entry(position) * a.head_size);
  }
  void* OfGroup(const Tensor& B, int64_t position) const {
    return B.Row(s.row, ((s.begin + position) * a.groups + a.GroupOf(index)) * a.state_size);
  }
  void* State(int64_t slot) const {
    return a.state.Row(s.row, (slot * a.heads + index) * a.head_size * a.state_size);
  }
};

// Writes y = (sums + D x) silu(z) for up to `max_tokens` tokens at a time.
class OutputWriter {
 public:
  OutputWriter(const SsmArgs& a, int64_t max_tokens, int64_t pitch)
      : pitch_(pitch), skip_(a.head_size), gate_(max_tokens * pitch) {}

  // `sums` and `x` have a row for each token, `pitch` apart.
  void Write(const Head& head, int64_t position, int64_t tokens, const float* sums,
             const float* x) const {
    const SsmArgs& a = head.a;
    const int64_t size = a.head_size, stride = head.token_stride(), pitch = pitch_;
    const float* const skip = a.D ? skip_.data() : nullptr;
    const float* const gate = a.z ? gate_.data() : nullptr;
    if (skip) ReadBroadcast(a.D, head.s.row, head.index, a.D.dims[1], size, skip_);
    if (gate)
      WidenRows(head.Channels(a.z, position), a.z.dtype, stride, tokens, size, gate_, pitch);
    WithFloat(a.y.dtype, [&]<typename T>(T*) {
      T* y = static_cast<T*>(head.Channels(a.y, position));
      for (int64_t row = 0; row < tokens * pitch; row += pitch, y += stride) {
        ForEachVector(size, [=](int64_t p, auto lanes) __attribute__((always_inline)) {
          Floats value = Load(sums + row + p, lanes);
          if (skip) value = MulAdd(Load(skip + p, lanes), Load(x + row + p, lanes), value);
          if (gate) value *= Silu(Load(gate + row + p, lanes));
          Store(value, y + p, lanes);
        });
      }
    });
  }

 private:
  const int64_t pitch_;
  const Scratch<float> skip_, gate_;
};

}  // namespace jaxops
