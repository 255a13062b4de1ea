// NVFP4 in one pass: a thread encodes a block of 16 values, or decodes half of one.
#include "common/ops/nvfp4.h"
#include "gpu/divisor.h"
#include "gpu/floats.h"
#include "gpu/kernel.h"

namespace jaxops::gpu {
namespace {

constexpr int kThreads = 256;
constexpr float kMaxE2M1 = 6, kMaxE4M3 = 448;
constexpr uint32_t kInfinityBits = 0x7F800000, kE4M3NaN = 0x7F;

// The nearest code, ties to even, of 0 <= x <= 448.
__device__ uint32_t ToE4M3(float x) {
  const uint32_t bits = __float_as_uint(x);
  if (x < 0x1p-6f) return __float2int_rn(x * 0x1p9f);
  return (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
}

// A narrower float's bits, in their places in a float16, differ from it only by the bias.
__device__ float FromE4M3(uint32_t code) {
  return Widen(Half{uint16_t((code & 0x7F) << 7 | (code & 0x80) << 8)}) * 0x1p8f;
}
__device__ float FromE2M1(uint32_t code) {
  return Widen(Half{uint16_t((code & 7) << 9 | (code & 8) << 12)}) * 0x1p14f;
}

// The code of the nearest magnitude; ties go to the even code, or else towards zero. NaN gives 7.
template <bool kTiesToEven>
__device__ uint32_t E2M1Magnitude(float y) {
  const float size = fminf(fabsf(y), kMaxE2M1);
  const float octave = fmaxf(__uint_as_float(__float_as_uint(size) & kInfinityBits), 1);
  // The sum's last bit is worth half the octave, so the addition does the rounding.
  constexpr float kLarge = 0x1.8p22f;
  const float sum = kTiesToEven ? __fmaf_rn(octave, kLarge, size)
                                : __fmaf_ru(octave, kLarge, __fmaf_rn(octave, -0.25f, size));
  return (__float_as_uint(sum) + (__float_as_uint(octave) >> 22) - 2 * 127) & 7;
}

struct Encoded {
  Pack<uint32_t, 2> codes = {};
  uint32_t scale = 0;
};

__device__ Encoded EncodeAsTorchao(const float* x, float g) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kNvfp4Block; ++i) largest = MaxOrNaN(largest, fabsf(x[i]));
  if (isnan(largest)) return {{}, kE4M3NaN};
  Encoded out = {{}, ToE4M3(fminf(fmaxf(largest / kMaxE2M1 / g, 0x1p-6f), kMaxE4M3))};
  const float inverse = 1 / g / FromE4M3(out.scale);
#pragma unroll
  for (int i = 0; i < kNvfp4Block; ++i) {
    const uint32_t code = E2M1Magnitude<true>(x[i] * inverse) | (__float_as_uint(x[i]) >> 28 & 8);
    out.codes.items[i / 8] += code << i % 8 * 4;
  }
  return out;
}

__device__ Encoded EncodeAsFlashRt(const float* x) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kNvfp4Block; ++i) largest = fmaxf(largest, fabsf(x[i]));
  Encoded out = {{}, ToE4M3(fminf(largest / kMaxE2M1, kMaxE4M3))};
  const float inverse = 1 / FromE4M3(out.scale);
#pragma unroll
  for (int i = 0; i < kNvfp4Block; ++i) {
    const float y = x[i] * inverse;
    out.codes.items[i / 8] += (E2M1Magnitude<false>(y) | (y < 0 ? 8 : 0)) << i % 8 * 4;
  }
  return out;
}

// Numbers the blocks of matrices that have `rows` rows of `columns` blocks.
struct Numbering {
  Divisor rows, columns;

  struct Place {
    int64_t matrix, row, column;
  };
  __device__ Place operator[](int64_t number) const {
    const auto [line, column] = columns.Divide(number);
    const auto [matrix, row] = rows.Divide(line);
    return {matrix, row, column};
  }
};

__device__ float GlobalScale(const Nvfp4Args& args, int64_t matrix) {
  return args.global_scale ? *args.global_scale.Row<float>(matrix) : 1;
}

// The threads cover the padded scales, so the padding needs no launch of its own.
__global__ void __launch_bounds__(kThreads)
    Quantize(Nvfp4Args args, Numbering numbering, int64_t count) {
  if (GlobalThread() >= count) return;
  const ScaleLayout& layout = args.layout;
  const auto [matrix, row, column] = numbering[GlobalThread()];
  Encoded out;
  if (row < layout.rows && column < layout.columns) {
    const int64_t block = (matrix * layout.rows + row) * layout.columns + column;
    float x[kNvfp4Block];
    Floats{args.values.data, args.values.dtype}.Load<kNvfp4Block>(block * kNvfp4Block, x);
    out = args.flash_rt ? EncodeAsFlashRt(x) : EncodeAsTorchao(x, GlobalScale(args, matrix));
    reinterpret_cast<Pack<uint32_t, 2>*>(args.codes.data)[block] = out.codes;
  }
  args.scales.data[matrix * args.scales.row_size + layout.Offset(row, column)] = out.scale;
}

__global__ void __launch_bounds__(kThreads)
    Dequantize(Nvfp4Args args, Numbering numbering, int64_t count) {
  const int64_t half = GlobalThread();
  if (half >= count) return;
  const uint32_t codes = reinterpret_cast<const uint32_t*>(args.codes.data)[half];
  const auto [matrix, row, column] = numbering[half / 2];
  const uint8_t byte =
      args.scales.data[matrix * args.scales.row_size + args.layout.Offset(row, column)];
  const float scale = (byte & 0x7F) == kE4M3NaN ? NAN : FromE4M3(byte);
  const float g = GlobalScale(args, matrix);
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = FromE2M1(codes >> 4 * i) * scale * g;
  Floats{args.values.data, args.values.dtype}.Store<8>(8 * half, values);
}

void QuantizeNvfp4(Call& call, Stream& stream) {
  const Nvfp4Args args = ReadQuantizeNvfp4Args(call);
  const Numbering numbering = {args.layout.PaddedRows(), args.layout.PaddedColumns()};
  const int64_t count = call.rows() * args.layout.Size();
  Launch(stream, Quantize, {CeilDiv(count, kThreads), kThreads}, args, numbering, count);
}

void DequantizeNvfp4(Call& call, Stream& stream) {
  const Nvfp4Args args = ReadDequantizeNvfp4Args(call);
  const Numbering numbering = {args.layout.rows, args.layout.columns};
  const int64_t count = call.rows() * args.values.row_size / 8;
  Launch(stream, Dequantize, {CeilDiv(count, kThreads), kThreads}, args, numbering, count);
}

JAXOPS_HANDLER("quantize_nvfp4", QuantizeNvfp4);
JAXOPS_HANDLER("dequantize_nvfp4", DequantizeNvfp4);

}  // namespace
}  // namespace jaxops::gpu
