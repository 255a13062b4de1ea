#include <type_traits>

#include "cpu/kernel.h"
#include "cpu/quant/encoders.h"
#include "cpu/quant/small_floats.h"

namespace jaxops {
namespace {

template <typename Format>
using Writer = BlockWriter<Format::kBlockBytes>;

template <typename Format, typename... Choices>
concept OneOf = (std::is_same_v<Format, Choices> || ...);

// No format with a float16 scale holds this, and the searches' squares of more could overflow.
constexpr float kBeyondHalfScales = 0x1p29f;

// Stores `code(value)` for `count` values from `first`.
template <typename Format, typename Code>
void PutCodes(Values x, int first, int count, Writer<Format>& out, Code code) {
  for (int i = first; i < first + count; ++i) out.Put(typename Format::Stored(), i, code(x[i]));
}

// These follow ggml's own rules, and give its exact bytes.

template <OneOf<Q4_0, Q5_0> Format>
void Encode(Values x, Writer<Format>& out) {
  const Floats d = Extreme(x, 32) * (-1.0f / Format::kZero), inverse = Inverse(d);
  out.PutHalf(0, d);
  PutCodes<Format>(x, 0, 32, out, [&](Floats value) {
    return Truncate(Within(value * inverse + (Format::kZero + 0.5f), 0, Format::kMaxCode));
  });
}

template <OneOf<Q4_1, Q5_1> Format>
void Encode(Values x, Writer<Format>& out) {
  constexpr float kTop = Format::kMaxCode;
  const Floats low = Smallest(x, 32), d = (Largest(x, 32) - low) / kTop, inverse = Inverse(d);
  out.PutHalf(0, d);
  out.PutHalf(2, low);
  PutCodes<Format>(x, 0, 32, out, [&](Floats value) {
    return Truncate(Within((value - low) * inverse + 0.5f, 0, kTop));
  });
}

template <OneOf<Q8_0> Format>
void Encode(Values x, Writer<Format>& out) {
  const Floats d = Abs(Extreme(x, 32)) / 127.0f, inverse = Inverse(d);
  out.PutHalf(0, d);
  PutCodes<Format>(x, 0, 32, out, [&](Floats value) {
    // Halves round away from zero. The float just below 0.5 does that and carries nothing else.
    const Floats y = Within(value * inverse, -127, 127), half = Splat(0x1.fffffep-2f);
    return Truncate(y + (y < 0 ? -half : half));
  });
}

template <bool kTiesToEven>
Ints Fp4Code(Floats y) {
  const Ints magnitude = E2M1Magnitude<kTiesToEven>(y);
  return ((y < 0) & (magnitude > 0)) ? magnitude + 8 : magnitude;
}

template <OneOf<MXFP4> Format>
void Encode(Values x, Writer<Format>& out) {
  const Ints bits = (Ints)Abs(Extreme(x, 32));
  // ggml floors a float32 logarithm, which rounds up to a whole number just below a power of 2.
  const Floats shortfall = 1.0f - (Floats)((bits & 0x7FFFFF) | 126 << 23);
  const Floats above = ToFloats((bits >> 23) - 126);
  const Floats floor = above - shortfall * 1.44269504f == above ? above : above - 1;
  const Ints exponent = Truncate(Within(floor + 125, 0, 253));
  const Floats inverse = (Floats)((254 - exponent) << 23);
  // ggml decodes no NaN in this format, so a block that is not finite gets the largest codes.
  const Ints broken = Reaches(x, 32, kInfinity);
  out.Put(typename Format::Scales(), 0, broken ? Splat(255) : exponent);
  PutCodes<Format>(x, 0, 32, out, [&](Floats value) {
    return broken ? Splat(7) : Fp4Code<false>(value * inverse);
  });
}

template <OneOf<NVFP4> Format>
void Encode(Values x, Writer<Format>& out) {
  for (int run = 0; run < 4; ++run) {
    const Ints scale = ToE4M3(Min(Abs(Extreme(x + 16 * run, 16)) / kMaxE2M1, Splat(kMaxE4M3)));
    const Floats inverse = Inverse(FromE4M3(scale));
    out.Put(typename Format::Scales(), run, scale);
    PutCodes<Format>(x, 16 * run, 16, out,
                     [&](Floats value) { return Fp4Code<true>(value * inverse); });
  }
}

// These search.

template <OneOf<IQ4_NL> Format>
void Encode(Values x, Writer<Format>& out) {
  const Floats d = AsHalf(FitIq4(x)), inverse = Inverse(d);
  out.PutHalf(0, d);
  PutCodes<Format>(x, 0, 32, out, [&](Floats value) { return NearestIq4(value * inverse).code; });
}

template <OneOf<Q3_K, Q6_K, IQ4_XS> Format>
void Encode(Values x, Writer<Format>& out) {
  constexpr int kRun = Format::kRun, kRuns = 256 / kRun;
  constexpr bool kIq4 = OneOf<Format, IQ4_XS>, kSignedScales = OneOf<Format, Q6_K>;
  constexpr float kZero = Format::kZero, kScaleZero = kSignedScales ? 128 : 32;
  const auto level = [](Floats y) { return Nearest(y, -kZero, kZero - 1); };
  const auto reach = [](int step) { return -(kZero + 0.1f * step); };
  Floats scales[kRuns];
  for (int run = 0; run < kRuns; ++run) {
    scales[run] = kIq4 ? FitIq4(x + run * kRun) : FitScale(x + run * kRun, kRun, level, reach);
  }
  const Floats d = AsHalf(Extreme(scales, kRuns) * (-1 / kScaleZero));
  out.PutHalf(Format::kD, d);
  for (int run = 0; run < kRuns; ++run) {
    const Floats integer = Nearest(scales[run] * Inverse(d), -kScaleZero, kScaleZero - 1);
    out.Put(typename Format::Scales(), run, Truncate(integer) + (kSignedScales ? 0 : 32));
    const Floats inverse = Inverse(d * integer);
    PutCodes<Format>(x, run * kRun, kRun, out, [&](Floats value) {
      return kIq4 ? NearestIq4(value * inverse).code : Truncate(level(value * inverse) + kZero);
    });
  }
}

// The inverse of SixBitBlocks::SixBits.
template <typename Out>
void PutSixBits(int run, int minimum, Ints value, Out& out) {
  const int byte = 4 + 4 * minimum + run % 4;
  if (run < 4) return out.PutBits(byte, 0, value);
  out.PutBits(byte, 6, value >> 4);
  out.PutBits(8 + run, 4 * minimum, value & 15);
}

template <OneOf<Q2_K, Q4_K, Q5_K> Format>
void Encode(Values x, Writer<Format>& out) {
  constexpr int kRun = Format::kRun, kRuns = 256 / kRun;
  constexpr float kTop = Format::kMaxCode, kScaleTop = OneOf<Format, Q2_K> ? 15 : 63;
  Floats scales[kRuns], minimums[kRuns];
  for (int run = 0; run < kRuns; ++run) {
    const Affine fit = FitScaleAndMinimum(x + run * kRun, kRun, kTop);
    scales[run] = fit.scale;
    minimums[run] = fit.minimum;
  }
  const Floats d = AsHalf(Largest(scales, kRuns) * (1 / kScaleTop));
  const Floats dmin = AsHalf(Largest(minimums, kRuns) * (1 / kScaleTop));
  out.PutHalf(Format::kD, d);
  out.PutHalf(Format::kDMin, dmin);
  for (int run = 0; run < kRuns; ++run) {
    const Floats pair[] = {Nearest(scales[run] * Inverse(d), 0, kScaleTop),
                           Nearest(minimums[run] * Inverse(dmin), 0, kScaleTop)};
    for (int i = 0; i < 2; ++i) {
      if constexpr (OneOf<Format, Q2_K>) {
        out.Put(typename Format::Pairs(), 2 * run + i, Truncate(pair[i]));
      } else {
        PutSixBits(run, i, Truncate(pair[i]), out);
      }
    }
    const Floats inverse = Inverse(d * pair[0]), minimum = dmin * pair[1];
    PutCodes<Format>(x, run * kRun, kRun, out, [&](Floats value) {
      return Truncate(Nearest((value + minimum) * inverse, 0, kTop));
    });
  }
}

struct Encoder {
  int block_size, block_bytes;
  void (*encode)(Values x, int blocks, uint8_t* out);
};

Encoder EncoderOf(std::string_view name) {
  return WithFormat(name, []<typename Format>(Format) -> Encoder {
    if constexpr (Format::kGridEntries > 0) {
      throw std::invalid_argument("this format can only be read");
    } else {
      return {Format::kBlockSize, Format::kBlockBytes, [](Values x, int blocks, uint8_t* out) {
                Writer<Format> writer;
                writer.spoilt = Reaches(x, Format::kBlockSize, kBeyondHalfScales);
                Encode<Format>(x, writer);
                for (int lane = 0; lane < blocks; ++lane) {
                  writer.CopyLane(lane, out + lane * Format::kBlockBytes);
                }
              }};
    }
  });
}

// From kLanes blocks one after another to one in each lane.
void Interleave(const float* blocks, int size, Floats* out) {
  for (int i = 0; i < size; i += kLanes) {
    Floats square[kLanes];
    JAXOPS_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = Load(blocks + lane * size + i);
    Transpose(square);
    std::memcpy(out + i, square, sizeof(square));
  }
}

void Quantize(Call& call, Threads& threads) {
  const Tensor x = call.Input("x", kFloats, {kAny});
  const Tensor multiplier = call.OptionalShared("multiplier", DType::kF32, {});
  const Encoder encoder = EncoderOf(call.attributes().String("format"));
  const int size = encoder.block_size;
  const int64_t width = x.dims[0], per_row = CeilDiv(width, size), blocks = call.rows() * per_row;
  const Tensor out = call.Output(DType::kU8, {per_row * encoder.block_bytes});

  threads.ForRanges(CeilDiv(blocks, kLanes), kLanes * size, [&](int64_t begin, int64_t end) {
    const Scratch<float> wide(kLanes * size);
    const Scratch<Floats> interleaved(size);
    for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
      const int count = std::min<int64_t>(kLanes, blocks - first);
      if (count < kLanes || width % size) std::fill_n(wide.data(), kLanes * size, 0.0f);
      Floats multipliers = Splat(1.0f);
      for (int lane = 0; lane < count; ++lane) {
        const int64_t row = (first + lane) / per_row, start = (first + lane) % per_row * size;
        Widen(x.Row(row, start), x.dtype, std::min<int64_t>(size, width - start),
              wide + lane * size);
        if (multiplier) multipliers[lane] = *multiplier.Row<float>(row);
      }
      Interleave(wide, size, interleaved);
      for (int i = 0; multiplier && i < size; ++i) interleaved[i] *= multipliers;
      encoder.encode(interleaved, count, out.Row<uint8_t>(0, first * encoder.block_bytes));
    }
  });
}

JAXOPS_HANDLER("quantize", Quantize);

}  // namespace
}  // namespace jaxops
