// Works on kLanes blocks of a row at a time, transposed so that each lane is one block.
#include "common/ops/nvfp4.h"

#include "cpu/kernel.h"
#include "cpu/quant/small_floats.h"

namespace jaxops {
namespace {

constexpr int kGroup = kLanes * kNvfp4Block;
constexpr int32_t kInfinityBits = 0x7F800000;

using ScaleBytes = Vector<uint8_t, kLanes>;

// The codes of elements 0 to 7 and 8 to 15 of each block, and its scale.
struct Encoded {
  Uints words[2];
  Ints scales;
};

JAXOPS_INLINE void PutCode(int i, Ints magnitude, Ints sign_bit, Encoded& out) {
  out.words[i / 8] |= ((Uints)magnitude | ((Uints)sign_bit >> 28 & 8)) << (i % 8 * 4);
}

JAXOPS_INLINE Encoded EncodeAsTorchao(const Floats (&x)[kNvfp4Block], float g) {
  Ints largest = {};
  JAXOPS_UNROLL
  for (const Floats& value : x) largest = Max(largest, (Ints)Abs(value));
  const Floats wanted = (Floats)largest / kMaxE2M1 / g;
  Encoded out = {{}, ToE4M3(Min(Max(wanted, Splat(0x1p-6f)), Splat(kMaxE4M3)))};
  const Floats inverse = 1 / g / FromE4M3(out.scales);
  JAXOPS_UNROLL
  for (int i = 0; i < kNvfp4Block; ++i)
    PutCode(i, E2M1Magnitude<true>(x[i] * inverse), (Ints)x[i], out);
  for (Uints& word : out.words) word = largest > kInfinityBits ? Uints{} : word;
  out.scales = largest > kInfinityBits ? Splat(0x7F) : out.scales;
  return out;
}

JAXOPS_INLINE Encoded EncodeAsFlashRt(const Floats (&x)[kNvfp4Block]) {
  Floats largest = {};
  JAXOPS_UNROLL
  for (const Floats& value : x) largest = Max(Abs(value), largest);
  Encoded out = {{}, ToE4M3(Min(largest / kMaxE2M1, Splat(kMaxE4M3)))};
  const Floats scale = FromE4M3(out.scales), inverse = 1.0f / scale;
  // The sign is that of x * inverse, which underflows up to this many units of 2^-149: read from
  // the bits, since XLA flushes subnormals. The inverse of 3, 5, ... 15 is rounded up.
  const Floats vanishing = scale * ((out.scales & 7) == 0 ? Splat(0.5f) : Splat(0.499f));
  JAXOPS_UNROLL
  for (int i = 0; i < kNvfp4Block; ++i) {
    const Ints size = (Ints)Abs(x[i]);
    const Ints sign =
        ToFloats(size > kInfinityBits ? Ints{} : size) > vanishing ? (Ints)x[i] : Ints{};
    PutCode(i, E2M1Magnitude<false>(x[i] * inverse), sign, out);
  }
  return out;
}

// Calls `f(offset in the group, offset in the scales, count)` for each run of adjacent scales.
template <typename F>
JAXOPS_INLINE void ForEachScaleRun(const ScaleLayout& layout, int64_t row, int64_t first, F f) {
  for (int i = 0; i < kLanes && first + i < layout.columns; i += 4) {
    const int64_t left = layout.columns - first - i, at = layout.Offset(row, first + i);
    left >= 4 ? f(i, at, 4) : f(i, at, left);  // A constant count is a single move.
  }
}

template <typename T>
void QuantizeRow(const Nvfp4Args& args, int64_t matrix, int64_t row) {
  const int64_t width = args.values.dims[1];
  const T* const values = args.values.Row<T>(matrix, row * width);
  uint8_t* const codes = args.codes.Row<uint8_t>(matrix, row * width / 2);
  uint8_t* const scales = args.scales.Row<uint8_t>(matrix);
  const float g = args.global_scale ? *args.global_scale.Row<float>(matrix) : 1;
  for (int64_t first = 0; first < width; first += kGroup) {
    const int64_t count = std::min<int64_t>(kGroup, width - first);
    const T* from = values + first;
    T padded[kGroup];
    if (count < kGroup) {
      std::fill(std::copy_n(from, count, padded), padded + kGroup, T{});
      from = padded;
    }
    Floats x[kNvfp4Block];
    JAXOPS_UNROLL
    for (int i = 0; i < kNvfp4Block; i += kLanes) {
      Floats square[kLanes];
      JAXOPS_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = Load(from + lane * kNvfp4Block + i);
      Transpose(square);
      JAXOPS_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) x[i + lane] = square[lane];
    }
    const Encoded out = args.flash_rt ? EncodeAsFlashRt(x) : EncodeAsTorchao(x, g);
    const Uints words[] = {
        Shuffle<[](int i) { return i / 2 + i % 2 * kLanes; }>(out.words[0], out.words[1]),
        Shuffle<[](int i) { return (kLanes + i) / 2 + i % 2 * kLanes; }>(out.words[0],
                                                                         out.words[1])};
    count == kGroup ? std::memcpy(codes + first / 2, words, sizeof(words))
                    : std::memcpy(codes + first / 2, words, count / 2);
    uint8_t bytes[kLanes];
    StoreBits(__builtin_convertvector(out.scales, ScaleBytes), bytes);
    ForEachScaleRun(args.layout, row, first / kNvfp4Block, [&](int i, int64_t at, int64_t run) {
      std::memcpy(scales + at, bytes + i, run);
    });
  }
}

void ZeroPadding(const Nvfp4Args& args, int64_t matrix, int64_t row) {
  const ScaleLayout& layout = args.layout;
  for (int64_t column = row < layout.rows ? layout.columns : 0; column < layout.PaddedColumns();
       ++column) {
    *args.scales.Row<uint8_t>(matrix, layout.Offset(row, column)) = 0;
  }
}

template <typename T>
void DequantizeRow(const Nvfp4Args& args, int64_t matrix, int64_t row) {
  const int64_t width = args.values.dims[1];
  T* const values = args.values.Row<T>(matrix, row * width);
  const uint8_t* const codes = args.codes.Row<uint8_t>(matrix, row * width / 2);
  const uint8_t* const scales = args.scales.Row<uint8_t>(matrix);
  const float g = args.global_scale ? *args.global_scale.Row<float>(matrix) : 1;
  for (int64_t first = 0; first < width; first += kGroup) {
    const int64_t count = std::min<int64_t>(kGroup, width - first);
    Uints pairs[2] = {};
    count == kGroup ? std::memcpy(pairs, codes + first / 2, sizeof(pairs))
                    : std::memcpy(pairs, codes + first / 2, count / 2);
    const Uints words[] = {Shuffle<[](int i) { return 2 * i; }>(pairs[0], pairs[1]),
                           Shuffle<[](int i) { return 2 * i + 1; }>(pairs[0], pairs[1])};
    uint8_t bytes[kLanes] = {};
    ForEachScaleRun(args.layout, row, first / kNvfp4Block, [&](int i, int64_t at, int64_t run) {
      std::memcpy(bytes + i, scales + at, run);
    });
    const Ints e4m3 = __builtin_convertvector(LoadBits<ScaleBytes>(bytes), Ints);
    const Floats size = (e4m3 & 0x7F) == 0x7F ? Splat(__builtin_nanf("")) : FromE4M3(e4m3);
    const Floats scale = e4m3 > 0x7F ? -size : size;
    JAXOPS_UNROLL
    for (int i = 0; i < kNvfp4Block; i += kLanes) {
      Floats square[kLanes];
      JAXOPS_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        square[j] = FromE2M1((Ints)(words[(i + j) / 8] >> (i + j) % 8 * 4 & 15)) * scale * g;
      }
      Transpose(square);
      JAXOPS_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lane * kNvfp4Block < count)
          Store(square[lane], values + first + lane * kNvfp4Block + i);
      }
    }
  }
}

// Calls `f(matrix, row)` for `rows` rows of every matrix.
template <typename F>
void ForEachRow(const Call& call, const Threads& threads, int64_t rows, int64_t width, F f) {
  threads.ForRanges(call.rows() * rows, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) f(i / rows, i % rows);
  });
}

void QuantizeNvfp4(Call& call, Threads& threads) {
  const Nvfp4Args args = ReadQuantizeNvfp4Args(call);
  const auto quantize =
      WithFloat(args.values.dtype, []<typename T>(T*) { return &QuantizeRow<T>; });
  ForEachRow(call, threads, args.layout.PaddedRows(), args.values.dims[1],
             [&](int64_t matrix, int64_t row) {
               if (row < args.layout.rows) quantize(args, matrix, row);
               ZeroPadding(args, matrix, row);
             });
}

void DequantizeNvfp4(Call& call, Threads& threads) {
  const Nvfp4Args args = ReadDequantizeNvfp4Args(call);
  const auto dequantize =
      WithFloat(args.values.dtype, []<typename T>(T*) { return &DequantizeRow<T>; });
  ForEachRow(call, threads, args.layout.rows, args.values.dims[1],
             [&](int64_t matrix, int64_t row) { dequantize(args, matrix, row); });
}

JAXOPS_HANDLER("quantize_nvfp4", QuantizeNvfp4);
JAXOPS_HANDLER("dequantize_nvfp4", DequantizeNvfp4);

}  // namespace
}  // namespace jaxops
