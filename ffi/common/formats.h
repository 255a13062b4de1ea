// ggml's block formats, written once for CPUs and GPUs. Element i of a block stands for
//
//     Scale(i / kRun) * (code i - kZero) + Offset(i / kRun),    with codes in [0, kMaxCode].
//
// The K formats with runs of 16 also give Multiples(run), for every fourth run: a signed byte for
// it and for each of the next three, whose product with the float16 at kD is that run's scale.
//
// A format reads its block through a platform's reader `b`, which has
//
//     Bytes(at)              a *piece*: the 16 bytes from `at`, as 32-bit words
//     Twice(at)              a piece of the 8 bytes from `at`, twice
//     Spread(at)             a piece of the 16 bits from `at`, one to a byte
//     Words(a, b, c, d)      a constant piece
//     Lookup(table, piece)   each byte below 16 replaced by that byte of the table
//     Grid(indices)          each 16-bit half replaced by that entry of the format's code book
//     Unzip(piece)           the low halves of its four words, and then the high ones
//     Uint(at, size)         an unsigned integer of 1, 2 or 4 bytes
//     TwoBytes(at)           a word with one of the two bytes from an even `at` in each half
//     Half(at)               a float16, as a float
//     ToFloat(i), FromBits(i)    the float that has a signed integer's value, or its bits
//
// All of these may be vectors that stand for several blocks, so formats use only operators.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "common/tensor.h"

// Inlined, so that offsets become constants and repeated reads are shared.
#define JAXOPS_READ JAXOPS_HOST_DEVICE __attribute__((always_inline)) static inline

namespace jaxops {

constexpr uint32_t kEachByte = 0x01010101;

// Whether a reader would rather mask a field and then shift it than the other way round.
template <typename B>
constexpr bool kMasksFirst = requires { requires B::kMasksFirst; };

// Unsigned integers of kWidth bits from byte kAt. They fill runs of kSpan bytes: first the lowest
// bits of every byte of the run, then the next.
template <int kAt, int kBits = 8, int kSpan = 1>
struct Field {
  static constexpr int kWidth = kBits, kPerRun = kSpan * 8 / kWidth;
  static constexpr uint32_t kMask = (1 << kWidth) - 1;

  JAXOPS_HOST_DEVICE static constexpr int Byte(int i) {
    return kAt + i / kPerRun * kSpan + i % kSpan;
  }
  JAXOPS_HOST_DEVICE static constexpr int Shift(int i) { return i % kPerRun / kSpan * kWidth; }

  template <typename B>
  JAXOPS_READ auto Get(const B& b, int i) {
    return (b.Uint(Byte(i), 1) >> Shift(i)) & kMask;
  }

  // Integer i, a multiple of four, and the three that follow, one to a byte, from its bit kUp.
  template <int kUp = 0, typename B>
  JAXOPS_READ auto Four(const B& b, int i) {
    static_assert(kWidth == 8 || kSpan % 4 == 0);
    return Moved<kUp>(b, b.Uint(Byte(i), 4), i);
  }

  // Integers 16 * piece and the 15 that follow, one to a byte, from its bit kUp.
  template <int kUp = 0, typename B>
  JAXOPS_READ auto Piece(const B& b, int piece) {
    const int i = 16 * piece;
    if constexpr (kWidth == 1 && kSpan == 1) {
      return b.Spread(Byte(i)) << kUp;
    } else if constexpr (kWidth == 4 && kSpan == 8) {
      return ((b.Twice(Byte(i)) >> b.Words(0, 0, 4, 4)) & (kMask * kEachByte)) << kUp;
    } else {
      return Moved<kUp>(b, b.Bytes(Byte(i)), i);
    }
  }

  template <int kUp, typename B, typename Words>
  JAXOPS_READ auto Moved(const B&, Words bytes, int i) {
    if constexpr (kMasksFirst<B>) bytes &= kMask * kEachByte << Shift(i);
    const int down = Shift(i) - kUp;
    bytes = down < 0 ? bytes << -down : bytes >> down;
    return kMasksFirst<B> ? bytes : bytes & (kMask * kEachByte << kUp);
  }
};

// Integers whose low and high bits are in two fields.
template <typename Low, typename High>
struct Split {
  template <typename B>
  JAXOPS_READ auto Get(const B& b, int i) {
    return Low::Get(b, i) | High::Get(b, i) << Low::kWidth;
  }
  template <typename B>
  JAXOPS_READ auto Four(const B& b, int i) {
    return Low::Four(b, i) | High::template Four<Low::kWidth>(b, i);
  }
  template <typename B>
  JAXOPS_READ auto Piece(const B& b, int piece) {
    return Low::Piece(b, piece) | High::template Piece<Low::kWidth>(b, piece);
  }
};

template <int kSize, int kBytes, int kRunSize, int kZeroCode, int kLargestCode>
struct Blocks {
  static constexpr int kBlockSize = kSize, kBlockBytes = kBytes, kRun = kRunSize;
  static constexpr int kZero = kZeroCode, kMaxCode = kLargestCode;
  static constexpr bool kHasOffset = kZero == 0;
  static constexpr int kGridEntries = 0;
};

// 32 values with a float16 scale at byte 0 and, if they have no zero code, an offset at byte 2.
template <int kBytes, int kZero, int kMaxCode, typename CodeField>
struct SmallBlocks : Blocks<32, kBytes, 32, kZero, kMaxCode> {
  using Stored = CodeField;
  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    return Stored::Piece(b, piece);
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int) {
    return b.Half(0);
  }
  template <typename B>
  JAXOPS_READ auto Offset(const B& b, int) {
    return b.Half(2);
  }
};

struct Q4_0 : SmallBlocks<18, 8, 15, Field<2, 4, 16>> {};
struct Q4_1 : SmallBlocks<20, 0, 15, Field<4, 4, 16>> {};
struct Q5_0 : SmallBlocks<22, 16, 31, Split<Field<6, 4, 16>, Field<2, 1>>> {};
struct Q5_1 : SmallBlocks<24, 0, 31, Split<Field<8, 4, 16>, Field<4, 1>>> {};

struct Q8_0 : SmallBlocks<34, 128, 255, Field<2>> {
  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    return Stored::Piece(b, piece) ^ (128 * kEachByte);
  }
};

struct Q2_K : Blocks<256, 84, 16, 0, 3> {
  using Pairs = Field<0, 4>;  // Each run's scale, then its minimum.
  using Stored = Field<16, 2, 32>;
  static constexpr int kD = 80, kDMin = 82;
  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    return Stored::Piece(b, piece);
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    return b.Half(kD) * b.ToFloat(Pairs::Get(b, 2 * run));
  }
  template <typename B>
  JAXOPS_READ auto Multiples(const B& b, int run) {
    return b.Uint(run, 4) & (15 * kEachByte);
  }
  template <typename B>
  JAXOPS_READ auto Offset(const B& b, int run) {
    return -b.Half(kDMin) * b.ToFloat(Pairs::Get(b, 2 * run + 1));
  }
};

struct Q3_K : Blocks<256, 110, 16, 4, 7> {
  using Stored = Split<Field<32, 2, 32>, Field<0, 1, 32>>;
  using Scales = Split<Field<96, 4, 8>, Field<104, 2, 4>>;
  static constexpr int kD = 108;
  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    return Stored::Piece(b, piece);
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    return b.Half(kD) * b.ToFloat(Scales::Get(b, run) - 32);
  }
  template <typename B>
  JAXOPS_READ auto Multiples(const B& b, int run) {
    return (Scales::Four(b, run) + (128 - 32) * kEachByte) ^ (128 * kEachByte);
  }
};

template <int kBytes, int kMaxCode, typename CodeField>
struct SixBitBlocks : Blocks<256, kBytes, 32, 0, kMaxCode> {
  using Stored = CodeField;
  static constexpr int kD = 0, kDMin = 2;
  // Run 0..3 has the low six bits of a byte. Run 4..7 has its top two, above a nibble from 12 on.
  template <typename B>
  JAXOPS_READ auto SixBits(const B& b, int run, int minimum) {
    const auto byte = b.Uint(4 + 4 * minimum + run % 4, 1);
    return run < 4 ? byte & 63 : (byte >> 6 << 4) | ((b.Uint(8 + run, 1) >> 4 * minimum) & 15);
  }
  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    return Stored::Piece(b, piece);
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    return b.Half(kD) * b.ToFloat(SixBits(b, run, 0));
  }
  template <typename B>
  JAXOPS_READ auto Offset(const B& b, int run) {
    return -b.Half(kDMin) * b.ToFloat(SixBits(b, run, 1));
  }
};

struct Q4_K : SixBitBlocks<144, 15, Field<16, 4, 32>> {};
struct Q5_K : SixBitBlocks<176, 31, Split<Field<48, 4, 32>, Field<16, 1, 32>>> {};

struct Q6_K : Blocks<256, 210, 16, 32, 63> {
  using Stored = Split<Field<0, 4, 64>, Field<128, 2, 32>>;
  using Scales = Field<192>;
  static constexpr int kD = 208;
  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    return Stored::Piece(b, piece);
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    return b.Half(kD) * b.ToFloat((Scales::Get(b, run) ^ 128) - 128);
  }
  template <typename B>
  JAXOPS_READ auto Multiples(const B& b, int run) {
    return Scales::Four(b, run);
  }
};

// The sixteen levels of the IQ4 formats, -127 to 113, plus 128.
template <typename B, typename Piece>
JAXOPS_READ auto Iq4Codes(const B& b, Piece nibbles) {
  return b.Lookup(b.Words(0x3F2D1801, 0x766A5D4F, 0xA6998D81, 0xF1D9C5B5), nibbles);
}

struct IQ4_NL : SmallBlocks<18, 128, 255, Field<2, 4, 16>> {
  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    return Iq4Codes(b, Stored::Piece(b, piece));
  }
};

struct IQ4_XS : Blocks<256, 136, 32, 128, 255> {
  using Stored = Field<8, 4, 16>;
  using Scales = Split<Field<4, 4>, Field<2, 2>>;
  static constexpr int kD = 0;
  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    return Iq4Codes(b, Stored::Piece(b, piece));
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    return b.Half(kD) * b.ToFloat(Scales::Get(b, run) - 32);
  }
};

// The magnitudes are *entries* of a code book, and the signs are stored apart. An entry is 16 bits,
// which choose a level for each of kEntrySize values: the even ones in its first byte, the odd in
// its second. A piece is worked out with its two halves side by side in a word, from the format's
//
//     Indices(b, piece, i)   the index of each half's entry i
//     Signs(b, piece)        each half's eight signs
template <typename Format, int kBytes, int kRun, int kZero, int kEntries, int kEntrySize>
struct GridBlocks : Blocks<256, kBytes, kRun, kZero, 2 * kZero - 1> {
  static constexpr int kGridEntries = kEntries, kLookups = 8 / kEntrySize;

  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    const auto first = b.Grid(Format::Indices(b, piece, 0));
    const auto last = kLookups == 1 ? first : b.Grid(Format::Indices(b, piece, 1));
    return b.Unzip(ZippedCodes(b, first, last, Format::Signs(b, piece)));
  }

  // Word k has codes 2k and 2k + 1 of each half.
  template <typename B, typename Uint>
  JAXOPS_READ auto ZippedCodes(const B& b, Uint first, [[maybe_unused]] Uint last, Uint signs) {
    signs |= signs << 7;  // Bit 2k of each byte now belongs to that byte of word k.
    if constexpr (kEntrySize == 8) {
      const auto nibbles = ((first >> b.Words(0, 2, 0, 2)) & 0x33333333) |
                           ((signs << b.Words(2, 0, 2, 0)) & 0x44444444);
      // 8, 25 and 43, and then their negatives, plus 44.
      return b.Lookup(b.Words(0x574534, 0x011324, 0, 0),
                      (nibbles >> b.Words(0, 0, 4, 4)) & (7 * kEachByte));
    } else {
      const auto entries = (first & b.Words(~0u, ~0u, 0, 0)) | (last & b.Words(0, 0, ~0u, ~0u));
      return b.Lookup(Format::Levels(b), ((entries >> b.Words(0, 4, 0, 4)) & (14 * kEachByte)) |
                                             ((signs >> b.Words(0, 2, 4, 6)) & kEachByte));
    }
  }

  // The piece's nibble of a field, with two bits above the first byte of each half, amid others.
  template <typename B>
  JAXOPS_READ auto HighBits(const B& b, int at, int piece) {
    const auto byte = b.Uint(at + piece / 2, 1);
    return (byte << 8 | byte << 22) >> piece % 2 * 4;
  }

  // Each half has seven. The eighth makes the minus signs even.
  template <typename Uint>
  JAXOPS_READ auto WithEighthSigns(Uint signs) {
    Uint parity = signs ^ signs << 4;
    parity ^= parity << 2;
    parity ^= parity << 1;
    return signs | (parity & 0x800080);
  }

  // From a word that has the signs of two pieces, in sevens.
  template <typename B>
  JAXOPS_READ auto SignsInSevens(const B& b, int at, int piece) {
    const auto sevens = b.Uint(at, 4) >> piece % 2 * 14;
    return WithEighthSigns((sevens & 0x7F) | (sevens << 9 & 0x7F0000));
  }

  // The odd multiple of the block's unit that a scale of four bits stands for.
  template <typename B, typename Uint>
  JAXOPS_READ auto Step(const B& b, Uint scale, float unit) {
    return b.Half(0) * unit * b.ToFloat(scale + scale + 1);
  }
};

struct IQ2_XXS : GridBlocks<IQ2_XXS, 66, 32, 44, 256, 8> {
  template <typename B>
  JAXOPS_READ auto Indices(const B& b, int piece, int) {
    return b.TwoBytes(2 + piece / 2 * 8 + piece % 2 * 2);
  }
  template <typename B>
  JAXOPS_READ auto Signs(const B& b, int piece) {
    return SignsInSevens(b, 6 + piece / 2 * 8, piece);
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    return Step(b, b.Uint(9 + 8 * run, 1) >> 4, 0.125f);
  }
};

struct IQ2_XS : GridBlocks<IQ2_XS, 74, 16, 44, 512, 8> {
  template <typename B>
  JAXOPS_READ auto Indices(const B& b, int piece, int) {
    return b.Uint(2 + 4 * piece, 4) & 0x1FF01FF;
  }
  template <typename B>
  JAXOPS_READ auto Signs(const B& b, int piece) {
    return WithEighthSigns(b.Uint(2 + 4 * piece, 4) >> 9 & 0x7F007F);
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    return Step(b, Field<66, 4>::Get(b, run), 0.125f);
  }
};

struct IQ2_S : GridBlocks<IQ2_S, 82, 16, 44, 1024, 8> {
  template <typename B>
  JAXOPS_READ auto Indices(const B& b, int piece, int) {
    return b.TwoBytes(2 + 2 * piece) | (HighBits(b, 66, piece) & 0x3000300);
  }
  template <typename B>
  JAXOPS_READ auto Signs(const B& b, int piece) {
    return b.TwoBytes(34 + 2 * piece);
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    return Step(b, Field<74, 4>::Get(b, run), 0.125f);
  }
};

struct IQ3_XXS : GridBlocks<IQ3_XXS, 98, 32, 32, 256, 4> {
  // Half of ggml's, so that more products fit in 16 bits: ±2, ±6 ... ±26 and ±31, plus 32.
  template <typename B>
  JAXOPS_READ auto Levels(const B& b) {
    return b.Words(0x1A261E22, 0x122E162A, 0x0A360E32, 0x013F063A);
  }
  template <typename B>
  JAXOPS_READ auto Indices(const B& b, int piece, int i) {
    return b.Uint(2 + 4 * piece, 4) >> 8 * i & 0xFF00FF;
  }
  template <typename B>
  JAXOPS_READ auto Signs(const B& b, int piece) {
    return SignsInSevens(b, 66 + piece / 2 * 4, piece);
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    return Step(b, b.Uint(69 + 4 * run, 1) >> 4, 0.5f);
  }
};

struct IQ3_S : GridBlocks<IQ3_S, 110, 32, 16, 512, 4> {
  // ±1, ±3 ... ±15, plus 16.
  template <typename B>
  JAXOPS_READ auto Levels(const B& b) {
    return b.Words(0x0D130F11, 0x09170B15, 0x051B0719, 0x011F031D);
  }
  template <typename B>
  JAXOPS_READ auto Indices(const B& b, int piece, int i) {
    return (b.Uint(2 + 4 * piece, 4) >> 8 * i & 0xFF00FF) |
           (HighBits(b, 66, piece) >> i & 0x1000100);
  }
  template <typename B>
  JAXOPS_READ auto Signs(const B& b, int piece) {
    return b.TwoBytes(74 + 2 * piece);
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    return Step(b, Field<106, 4>::Get(b, run), 1);
  }
};

// Twice the sixteen E2M1 values, plus 12. The scales are halved to match.
template <typename B, typename Piece>
JAXOPS_READ auto Fp4Codes(const B& b, Piece nibbles) {
  return b.Lookup(b.Words(0x0F0E0D0C, 0x18141210, 0x090A0B0C, 0x00040608), nibbles);
}

struct MXFP4 : Blocks<32, 17, 32, 12, 24> {
  using Scales = Field<0>;
  using Stored = Field<1, 4, 16>;
  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    return Fp4Codes(b, Stored::Piece(b, piece));
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int) {
    const auto exponent = Scales::Get(b, 0);
    return b.FromBits(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

struct NVFP4 : Blocks<64, 36, 16, 12, 24> {
  using Scales = Field<0>;
  using Stored = Field<4, 4, 8>;
  template <typename B>
  JAXOPS_READ auto Codes(const B& b, int piece) {
    return Fp4Codes(b, Stored::Piece(b, piece));
  }
  template <typename B>
  JAXOPS_READ auto Scale(const B& b, int run) {
    const auto byte = Scales::Get(b, run);
    const auto e4m3 = byte == 0x7F ? byte ^ byte : byte & 0x7F;  // ggml reads NaN as zero.
    return e4m3 < 8 ? b.ToFloat(e4m3) * 0x1p-10f : b.FromBits((e4m3 << 20) + (119 << 23));
  }
};

// Calls `f` with the format that has this name.
template <typename F>
decltype(auto) WithFormat(std::string_view name, F&& f) {
  if (name == "q4_0") return f(Q4_0());
  if (name == "q8_0") return f(Q8_0());
  if (name == "q4_1") return f(Q4_1());
  if (name == "q5_0") return f(Q5_0());
  if (name == "q5_1") return f(Q5_1());
  if (name == "q2_k") return f(Q2_K());
  if (name == "q3_k") return f(Q3_K());
  if (name == "q4_k") return f(Q4_K());
  if (name == "q5_k") return f(Q5_K());
  if (name == "q6_k") return f(Q6_K());
  if (name == "iq4_nl") return f(IQ4_NL());
  if (name == "iq4_xs") return f(IQ4_XS());
  if (name == "iq2_xxs") return f(IQ2_XXS());
  if (name == "iq2_xs") return f(IQ2_XS());
  if (name == "iq2_s") return f(IQ2_S());
  if (name == "iq3_xxs") return f(IQ3_XXS());
  if (name == "iq3_s") return f(IQ3_S());
  if (name == "mxfp4") return f(MXFP4());
  if (name == "nvfp4") return f(NVFP4());
  throw std::invalid_argument("there is no format " + std::string(name));
}

}  // namespace jaxops
