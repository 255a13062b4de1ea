// Chooses scales and codes, as jaxops/_quant/encoders.py does. Each lane is a block of its own,
// so no step crosses lanes and the searches read like scalar code.
#pragma once

#include <array>
#include <cmath>

#include "common/formats.h"
#include "cpu/simd/simd.h"

namespace jaxops {

using Values = const Floats*;

// A block's bytes, as words, in each lane.
template <int kBytes>
class BlockWriter {
 public:
  Ints spoilt = {};

  // Little-endian bits that do not cross a multiple of four bytes.
  void PutBits(int byte, int shift, Ints bits) {
    words_[byte / 4] |= (Uints)bits << (byte % 4 * 8 + shift);
  }

  // A block whose scale is too large for float16 becomes NaN, and so does one that is `spoilt`.
  void PutHalf(int byte, Floats value) {
    Half halves[kLanes];
    Store((Abs(value) < 0x1.ffep15f) & ~spoilt ? value : Splat(NAN), halves);
    PutBits(byte, 0, __builtin_convertvector(LoadBits<Vector<uint16_t, 2 * kLanes>>(halves), Ints));
  }

  template <int kAt, int kWidth, int kSpan>
  void Put(Field<kAt, kWidth, kSpan> field, int i, Ints value) {
    PutBits(field.Byte(i), field.Shift(i), value & static_cast<int>(field.kMask));
  }
  template <typename Low, typename High>
  void Put(Split<Low, High>, int i, Ints value) {
    Put(Low(), i, value);
    Put(High(), i, value >> Low::kWidth);
  }

  void CopyLane(int lane, uint8_t* to) const {
    uint32_t words[kWords];
    for (int i = 0; i < kWords; ++i) words[i] = words_[i][lane];
    std::memcpy(to, words, kBytes);
  }

 private:
  static constexpr int kWords = CeilDiv(kBytes, 4);
  Uints words_[kWords] = {};
};

inline Floats Inverse(Floats x) { return x == 0 ? Floats{} : 1.0f / x; }
inline Floats Within(Floats x, float low, float high) {
  return Min(Max(x, Splat(low)), Splat(high));
}
inline Ints Truncate(Floats x) { return __builtin_convertvector(x, Ints); }
inline Floats Nearest(Floats x, float low, float high) {
  return Within(x, low, high) + 0x1.8p23f - 0x1.8p23f;
}

inline Floats AsHalf(Floats x) {
  Half halves[kLanes];
  Store(x, halves);
  return Load(halves);
}

inline Floats Largest(Values x, int count) {
  Floats found = x[0];
  for (int i = 1; i < count; ++i) found = Max(x[i], found);
  return found;
}

inline Floats Smallest(Values x, int count) {
  Floats found = x[0];
  for (int i = 1; i < count; ++i) found = Min(x[i], found);
  return found;
}

// The first value of largest magnitude.
inline Floats Extreme(Values x, int count) {
  Floats found = x[0];
  for (int i = 1; i < count; ++i) found = Abs(x[i]) > Abs(found) ? x[i] : found;
  return found;
}

// Whether any value is NaN, or of at least this magnitude.
inline Ints Reaches(Values x, int count, float magnitude) {
  Ints largest = {};  // As integers, magnitudes keep their order and NaN is above them all.
  for (int i = 0; i < count; ++i) largest = Max(largest, (Ints)Abs(x[i]));
  return largest >= (Ints)Splat(magnitude);
}

// The searches stretch a run's range by this many steps either way.
constexpr int kSearchSteps = 10, kMaxRun = 32;

// Errors in large values hurt a model more.
inline std::array<Floats, kMaxRun> Importance(Values x, int count) {
  Floats rms = {};
  for (int i = 0; i < count; ++i) rms += x[i] * x[i];
  for (int lane = 0; lane < kLanes; ++lane) rms[lane] = __builtin_sqrtf(rms[lane] / count);
  std::array<Floats, kMaxRun> weights;
  for (int i = 0; i < count; ++i) weights[i] = Abs(x[i]) + rms;
  return weights;
}

// The best s for x = s * level(x / s), trying to put the extreme value at each `reach(step)`.
template <typename Level, typename Reach>
Floats FitScale(Values x, int count, Level level, Reach reach) {
  const auto weights = Importance(x, count);
  const Floats unit = Inverse(Extreme(x, count));
  Floats best = {}, best_gain = {};
  for (int step = -kSearchSteps; step <= kSearchSteps; ++step) {
    const Floats inverse = unit * reach(step);
    Floats product = {}, norm = {};
    for (int i = 0; i < count; ++i) {
      const Floats q = level(x[i] * inverse), weighted = weights[i] * q;
      product += weighted * x[i];
      norm += weighted * q;
    }
    const Floats scale = norm > 0 ? product / norm : Floats{}, gain = scale * product;
    best = gain > best_gain ? scale : best;
    best_gain = Max(gain, best_gain);
  }
  return best;
}

struct Affine {
  Floats scale, minimum;
};

// The best s and m >= 0 for x = s * q - m, with q in [0, top].
inline Affine FitScaleAndMinimum(Values x, int count, float top) {
  const auto weights = Importance(x, count);
  const Floats low = Min(Smallest(x, count), Floats{}), unit = Inverse(Largest(x, count) - low);
  Floats w = {}, wx = {}, least = Splat(__builtin_inff());
  for (int i = 0; i < count; ++i) {
    w += weights[i];
    wx += weights[i] * x[i];
  }
  Affine best = {};
  for (int step = -kSearchSteps; step <= kSearchSteps; ++step) {
    const Floats inverse = unit * (top + 0.1f * step);
    Floats q[kMaxRun], wq = {}, wqq = {}, wqx = {}, error = {};
    for (int i = 0; i < count; ++i) {
      q[i] = Nearest((x[i] - low) * inverse, 0, top);
      const Floats weighted = weights[i] * q[i];
      wq += weighted;
      wqq += weighted * q[i];
      wqx += weighted * x[i];
    }
    const Floats spread = w * wqq - wq * wq;
    const Floats flat = wq > 0 ? Floats{} : -low;  // All the codes are equal.
    const Floats minimum =
        Max(spread > 1e-4f * w * w ? (wq * wqx - wqq * wx) / spread : flat, Floats{});
    const Floats scale = wqq > 0 ? Max(wqx + minimum * wq, Floats{}) / wqq : Floats{};
    for (int i = 0; i < count; ++i) {
      const Floats miss = scale * q[i] - minimum - x[i];
      error += weights[i] * miss * miss;
    }
    best.scale = error < least ? scale : best.scale;
    best.minimum = error < least ? minimum : best.minimum;
    least = Min(error, least);
  }
  return best;
}

struct Iq4 {
  Ints code;
  Floats level;
};

JAXOPS_INLINE Iq4 NearestIq4(Floats y) {
  static constexpr float kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
  Iq4 nearest = {Ints{}, Splat(kLevels[0])};
  JAXOPS_UNROLL
  for (int code = 1; code < 16; ++code) {
    const float midpoint = (kLevels[code - 1] + kLevels[code]) / 2;
    nearest.code = y > midpoint ? Splat(code) : nearest.code;
    nearest.level = y > midpoint ? Splat(kLevels[code]) : nearest.level;
  }
  return nearest;
}

inline Floats FitIq4(Values x) {
  // The levels are lopsided, so odd steps try the extreme value at the other end.
  return FitScale(
      x, 32, [](Floats y) { return NearestIq4(y).level; },
      [](int step) { return (step % 2 ? 113 : -127) + 1.5f * step; });
}

}  // namespace jaxops
