#include "common/ops/rope.h"

#include <numbers>

#include "cpu/kernel.h"

namespace jaxops {
namespace {

struct Rotation {
  Floats cos, sin;
};

// Good to 4e-7 for angles up to 2^31, since whole quarter turns are taken out in float64.
JAXOPS_INLINE Rotation RotationBy(Floats angle) {
  using Doubles = Vector<double, 2 * kVectorBytes>;
  using Longs = Vector<int64_t, 2 * kVectorBytes>;
  constexpr double kQuarterTurn = std::numbers::pi / 2;
  constexpr double kRounder = 0x1.8p52;  // Adding it leaves the nearest integer in the low bits.
  const Doubles turns = __builtin_convertvector(angle, Doubles) * (1 / kQuarterTurn);
  const Doubles rounded = turns + kRounder;
  const Ints quarters = __builtin_convertvector((Longs)rounded, Ints);
  const Floats x = __builtin_convertvector((turns - (rounded - kRounder)) * kQuarterTurn, Floats);

  const Floats square = x * x;  // Taylor series, for |x| <= pi / 4.
  Floats sin = MulAdd(square, Splat(1.0f / 362880), Splat(-1.0f / 5040));
  sin = MulAdd(sin, square, Splat(1.0f / 120));
  sin = MulAdd(sin, square, Splat(-1.0f / 6));
  sin = MulAdd(sin * square, x, x);
  Floats cos = MulAdd(square, Splat(1.0f / 40320), Splat(-1.0f / 720));
  cos = MulAdd(cos, square, Splat(1.0f / 24));
  cos = MulAdd(cos, square, Splat(-0.5f));
  cos = MulAdd(cos, square, Splat(1.0f));

  const Rotation odd = {(quarters & 1) != 0 ? -sin : cos, (quarters & 1) != 0 ? cos : sin};
  return {(quarters & 2) != 0 ? -odd.cos : odd.cos, (quarters & 2) != 0 ? -odd.sin : odd.sin};
}

// One rotation per pair or, when pairs are interleaved, one per channel, with the first's reversed.
void Tabulate(const Tensor& frequencies, int64_t row, float position, bool interleaved,
              float* spare, Rotation* table) {
  const int64_t pairs = frequencies.dims[0], count = interleaved ? 2 * pairs : pairs;
  Widen(frequencies.Row(row), frequencies.dtype, pairs, spare);
  for (int64_t i = pairs - 1; interleaved && i >= 0; --i) {
    spare[2 * i + 1] = spare[i];
    spare[2 * i] = -spare[i];
  }
  ForEachVector(count, [&](int64_t i, auto lanes) {
    table[i / kLanes] = RotationBy(Load(spare + i, lanes) * position);
  });
}

template <typename T>
void TurnHalves(const T* x, const Rotation* table, int64_t pairs, T* out) {
  ForEachVector(pairs, [&](int64_t i, auto lanes) {
    const auto [cos, sin] = table[i / kLanes];
    const Floats real = Load(x + i, lanes), imaginary = Load(x + pairs + i, lanes);
    Store(MulAdd(real, cos, -imaginary * sin), out + i, lanes);
    Store(MulAdd(imaginary, cos, real * sin), out + pairs + i, lanes);
  });
}

constexpr int Neighbour(int lane) { return lane ^ 1; }

template <typename T>
void TurnNeighbours(const T* x, const Rotation* table, int64_t pairs, T* out) {
  ForEachVector(2 * pairs, [&](int64_t i, auto lanes) {
    const auto [cos, sin] = table[i / kLanes];
    const Floats own = Load(x + i, lanes);
    const Floats partner = Shuffle<Neighbour>(own, own);
    Store(MulAdd(own, cos, partner * sin), out + i, lanes);
  });
}

void Rope(Call& call, Threads& threads) {
  const RopeArgs args = ReadRopeArgs(call);
  const int64_t turning = 2 * args.pairs, passing = args.width - turning;
  threads.ForRanges(args.rows, args.x.row_size, [&](int64_t begin, int64_t end) {
    const Scratch<float> spare(turning);
    const Scratch<Rotation> table(CeilDiv(turning, kLanes));
    for (int64_t row = begin; row < end; ++row) {
      const Tensor& positions = args.positions;
      const float position = positions.dtype == DType::kF32 ? *positions.Row<float>(row)
                                                            : *positions.Row<int32_t>(row);
      Tabulate(args.frequencies, row, position, args.interleaved, spare, table);
      WithFloat(args.x.dtype, [&]<typename T>(T*) {
        const T* x = args.x.Row<T>(row);
        T* out = args.out.Row<T>(row);
        for (int64_t head = 0; head < args.heads; ++head, x += args.width, out += args.width) {
          (args.interleaved ? TurnNeighbours<T> : TurnHalves<T>)(x, table, args.pairs, out);
          if (passing) std::memcpy(out + turning, x + turning, passing * sizeof(T));
        }
      });
    }
  });
}

JAXOPS_HANDLER("rope", Rope);

}  // namespace
}  // namespace jaxops
