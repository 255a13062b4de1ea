#include "common/ops/rope.h"

#include <numbers>

#include "cpu/kernel.h"
#include "cpu/ops/rms_norm.h"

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

// Some neighbouring heads of x, and the result that they become.
struct Heads {
  Tensor out, norm;
  bool turns = true;
};

void Turn(const RopeArgs& args, std::initializer_list<Heads> parts, float eps, int64_t begin,
          int64_t end) {
  const int64_t width = args.width, turning = 2 * args.pairs;
  const Scratch<float> spare(width), wide_norm(width);
  const Scratch<Rotation> table(CeilDiv(turning, kLanes));
  for (int64_t row = begin; row < end; ++row) {
    const Tensor& positions = args.positions;
    const float position =
        positions.dtype == DType::kF32 ? *positions.Row<float>(row) : *positions.Row<int32_t>(row);
    Tabulate(args.frequencies, row, args.backwards ? -position : position, args.interleaved, spare,
             table);
    WithFloat(args.x.dtype, [&]<typename T>(T*) {
      const T* x = args.x.Row<T>(row);
      for (const auto& [result, norm, turns] : parts) {
        const float* weight =
            norm ? AsFloats(norm.Row(row), norm.dtype, width, wide_norm) : nullptr;
        T* out = result.template Row<T>(row);
        for (int64_t head = 0; head < result.dims[0]; ++head, x += width, out += width) {
          const int64_t done = norm ? width : turns ? turning : 0;
          if (norm) Normalize(AsFloats(x, args.x.dtype, width, spare), weight, width, eps, out);
          const auto turn = args.interleaved ? TurnNeighbours<T> : TurnHalves<T>;
          if (turns) turn(norm ? out : x, table, args.pairs, out);
          if (done < width) std::memcpy(out + done, x + done, (width - done) * sizeof(T));
        }
      }
    });
  }
}

void TurnAll(const RopeArgs& args, Call& call, Threads& threads) {
  const Heads all = {call.Output(args.x.dtype, {args.heads, args.width}), {}};
  threads.ForRanges(args.rows, args.x.row_size,
                    [&](int64_t begin, int64_t end) { Turn(args, {all}, 0, begin, end); });
}

void Rope(Call& call, Threads& threads) { TurnAll(ReadRopeArgs(call), call, threads); }

void RopeBackward(Call& call, Threads& threads) {
  TurnAll(ReadRopeArgs(call, true), call, threads);
}

void RopeQkv(Call& call, Threads& threads) {
  const RopeArgs args = ReadRopeArgs(call);
  const int64_t kv_heads = call.attributes().Int("kv_heads");
  Require(kv_heads >= 0 && kv_heads <= args.heads / 2, "x has too few heads");
  const float eps = call.attributes().Float("eps");
  const auto output = [&](int64_t heads) { return call.Output(args.x.dtype, {heads, args.width}); };
  const auto norm = [&](std::string_view name) {
    return call.OptionalShared(name, kFloats, {args.width});
  };
  const Heads query = {output(args.heads - 2 * kv_heads), norm("query_norm")};
  const Heads key = {output(kv_heads), norm("key_norm")};
  const Heads value = {output(kv_heads), {}, false};
  threads.ForRanges(args.rows, args.x.row_size, [&](int64_t begin, int64_t end) {
    Turn(args, {query, key, value}, eps, begin, end);
  });
}

JAXOPS_HANDLER("rope", Rope);
JAXOPS_HANDLER("rope_backward", RopeBackward);
JAXOPS_HANDLER("rope_qkv", RopeQkv);

}  // namespace
}  // namespace jaxops
