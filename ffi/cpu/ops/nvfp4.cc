// Works on kLanes blocks of a row at a time, transposed so that each lane is one block.
#include "common/ops/nvfp4.h"

#include "cpu/kernel.h"
#include "cpu/quant/small_floats.h"
#include "cpu/simd/bytes.h"
#include "cpu/simd/int8.h"

namespace jaxops {
namespace {

constexpr int kGroup = kLanes * kNvfp4Block;
constexpr int32_t kInfinityBits = 0x7F800000;

using ScaleBytes = Vector<uint8_t, kLanes>;

// Element i of each block of a group.
using Transposed = Floats[kNvfp4Block];

// A recipe is made from a group's values, and then gives each one's magnitude and sign.
struct Torchao {
  Ints scales, is_sound;
  Floats inverse;

  JAXOPS_INLINE static Torchao For(const Transposed& x, float g) {
    Ints largest = {};
    JAXOPS_UNROLL
    for (const Floats& value : x) largest = Max(largest, (Ints)Abs(value));
    const Floats wanted = (Floats)largest / kMaxE2M1 / g;
    const Ints scales = ToE4M3(Min(Max(wanted, Splat(0x1p-6f)), Splat(kMaxE4M3)));
    const Ints is_sound = largest <= kInfinityBits;
    return {is_sound ? scales : Splat(0x7F), is_sound, 1 / g / FromE4M3(scales)};
  }

  JAXOPS_INLINE Ints Magnitude(Floats x) const { return E2M1Magnitude<true>(x * inverse); }
  JAXOPS_INLINE Ints Sign(Floats x) const { return (Ints)x; }
  JAXOPS_INLINE Uints Checked(Uints codes) const { return codes & (Uints)is_sound; }
};

struct FlashRt {
  Ints scales;
  Floats inverse, vanishing;

  JAXOPS_INLINE static FlashRt For(const Transposed& x, float) {
    Floats largest = {};
    JAXOPS_UNROLL
    for (const Floats& value : x) largest = Max(Abs(value), largest);
    const Ints scales = ToE4M3(Min(largest / kMaxE2M1, Splat(kMaxE4M3)));
    const Floats scale = FromE4M3(scales);
    // The sign is that of x * inverse, which underflows up to this many units of 2^-149: read from
    // the bits, since XLA flushes subnormals. The inverse of 3, 5, ... 15 is rounded up.
    return {scales, 1.0f / scale, scale * ((scales & 7) == 0 ? Splat(0.5f) : Splat(0.499f))};
  }

  JAXOPS_INLINE Ints Magnitude(Floats x) const { return E2M1Magnitude<false>(x * inverse); }
  JAXOPS_INLINE Ints Sign(Floats x) const {
    const Ints size = (Ints)Abs(x);
    return ToFloats(size > kInfinityBits ? Ints{} : size) > vanishing ? (Ints)x : Ints{};
  }
  JAXOPS_INLINE Uints Checked(Uints codes) const { return codes; }
};

// The codes of eight elements of each block.
template <typename Recipe>
JAXOPS_INLINE Uints Encode(const Recipe& recipe, const Floats* x) {
  Uints word = {};
#pragma GCC unroll 2  // Unrolled whole, it spills.
  for (int i = 0; i < 8; ++i) {
    word = word >> 4 | (Uints)recipe.Magnitude(x[i]) << 28 | ((Uints)recipe.Sign(x[i]) & 1u << 31);
  }
  return recipe.Checked(word);
}

// bfloat16 is transposed two to a lane, and only then widened.
JAXOPS_INLINE void LoadPairs(const BFloat16* from, Transposed& x) {
  constexpr int kPairs = std::min(kLanes, kNvfp4Block / 2);
  for (int first = 0; first < kNvfp4Block; first += 2 * kPairs) {
    Uints square[kPairs];
    JAXOPS_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const auto* const block = reinterpret_cast<const uint8_t*>(from + i * kNvfp4Block + first);
#if JAXOPS_VECTOR_BYTES == 64
      square[i] = LoadHalves(block, block + kGroup);
#else
      square[i] = LoadBits<Uints>(block);
#endif
    }
    Transpose(square);
    JAXOPS_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      x[first + 2 * i] = (Floats)(square[i] << 16);
      x[first + 2 * i + 1] = (Floats)(square[i] & 0xFFFF0000);
    }
  }
}

template <typename T>
JAXOPS_INLINE void LoadGroup(const T* from, int64_t count, Transposed& x) {
  T padded[kGroup];
  if (count < kGroup) {
    std::fill(std::copy_n(from, count, padded), padded + kGroup, T{});
    from = padded;
  }
  if constexpr (std::is_same_v<T, BFloat16>) return LoadPairs(from, x);
  for (int i = 0; i < kNvfp4Block; i += kLanes) {
    Floats square[kLanes];
    JAXOPS_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = Load(from + lane * kNvfp4Block + i);
    Transpose(square);
    JAXOPS_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) x[i + lane] = square[lane];
  }
}

// Calls `f(offset in the group, offset in the scales, count)` for each run of adjacent scales.
template <typename F>
JAXOPS_INLINE void ForEachScaleRun(const ScaleLayout& layout, int64_t row, int64_t first, F f) {
  for (int i = 0; i < kLanes && first + i < layout.columns; i += 4) {
    const int64_t left = layout.columns - first - i, at = layout.Offset(row, first + i);
    left >= 4 ? f(i, at, 4) : f(i, at, left);  // A constant count is a single move.
  }
}

// A scale takes three divisions in a row, so those of several groups are made side by side.
template <typename T, typename Recipe>
void QuantizeRow(const Nvfp4Args& args, int64_t matrix, int64_t row) {
  constexpr int kGroups = 8, kAhead = 2 * kGroups * kGroup;
  const int64_t width = args.values.dims[1];
  const T* const values = args.values.Row<T>(matrix, row * width);
  uint8_t* const codes = args.codes.Row<uint8_t>(matrix, row * width / 2);
  uint8_t* const scales = args.scales.Row<uint8_t>(matrix);
  const ScaleLayout layout = args.layout;
  const float g = args.global_scale ? *args.global_scale.Row<float>(matrix) : 1;
  for (int64_t start = 0; start < width; start += kGroups * kGroup) {
    const auto for_each_group = [&](auto f) __attribute__((always_inline)) {
      for (int64_t i = 0, first = start; i < kGroups && first < width; ++i, first += kGroup) {
        f(i, first, std::min<int64_t>(kGroup, width - first));
      }
    };
    Transposed x[kGroups];
    Recipe recipes[kGroups];
    for_each_group(
        [&](int i, int64_t first, int64_t count) { LoadGroup(values + first, count, x[i]); });
    for_each_group([&](int i, int64_t, int64_t) { recipes[i] = Recipe::For(x[i], g); });
    for_each_group([&](int i, int64_t first, int64_t count) {
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(values + first) + kAhead * sizeof(T);
      JAXOPS_UNROLL
      for (size_t at = 0; at < kGroup * sizeof(T); at += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + at));
      }
      const Uints low = Encode(recipes[i], x[i]), high = Encode(recipes[i], x[i] + 8);
      const Uints words[] = {
          Shuffle<[](int i) { return i / 2 + i % 2 * kLanes; }>(low, high),
          Shuffle<[](int i) { return (kLanes + i) / 2 + i % 2 * kLanes; }>(low, high)};
      if (count == kGroup) {
        StoreBits(words[0], codes + first / 2);
        StoreBits(words[1], codes + first / 2 + kVectorBytes);
      } else {
        std::memcpy(codes + first / 2, words, count / 2);
      }
      uint8_t bytes[kLanes];
      StoreLowBytes(recipes[i].scales, bytes);
      ForEachScaleRun(layout, row, first / kNvfp4Block, [&](int i, int64_t at, int64_t run) {
        std::memcpy(scales + at, bytes + i, run);
      });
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
  const auto quantize = WithFloat(args.values.dtype, [&]<typename T>(T*) {
    return args.flash_rt ? &QuantizeRow<T, FlashRt> : &QuantizeRow<T, Torchao>;
  });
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
