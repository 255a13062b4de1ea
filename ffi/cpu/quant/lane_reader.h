// The reader of common/formats.h for products: each lane is a row of the matrix, so a scale is
// decoded once for kLanes rows, and no sum ever crosses lanes.
#pragma once

#include "common/formats.h"
#include "common/ops/weights.h"
#include "cpu/simd/bytes.h"

namespace jaxops {

// The place within a word of the row at which the block's 16-byte pieces of codes begin. They end a
// block of 32, and lie whole words into a longer one. Formats with a code book have no pieces.
template <typename Format>
constexpr int SkewOf(int64_t block) {
  return Format::kGridEntries ? 0 : (block + (Format::kBlockSize == 32)) * Format::kBlockBytes % 4;
}

// Of each piece it gives only one of the four words. A skewed piece is not shifted into place but
// rotated, which leaves three of its words as they lie: place p has its byte (p - skew) mod 16.
// It has no Grid or Unzip: ops/linear/unpack.h reads the formats with a code book in two passes.
class LaneReader {
 public:
  static constexpr bool kMasksFirst = kVectorBytes == 32;  // There a mask takes the load with it.

  // `words` points into a group of rows, and the block starts at byte `start` of its rows.
  JAXOPS_INLINE LaneReader(const uint8_t* words, int start, int skew, int word)
      : words_(words), start_(start), skew_(skew), word_(word) {}

  struct Constant {
    uint32_t words[4];
    int word;
    JAXOPS_INLINE friend Uints operator>>(Uints x, Constant by) { return x >> by.words[by.word]; }
    JAXOPS_INLINE friend Uints operator<<(Uints x, Constant by) { return x << by.words[by.word]; }
    JAXOPS_INLINE friend Uints operator&(Uints x, Constant y) { return x & y.words[y.word]; }
  };

  JAXOPS_INLINE Uints Bytes(int at) const {
    const Uints word = Uint(at - skew_ + 4 * word_, 4);
    if (word_ > 0 || skew_ == 0) return word;
    return WithLowBytes(word, Uint(at - skew_ + 16, 4), skew_);
  }
  JAXOPS_INLINE Uints Twice(int at) const { return Uint(at + word_ % 2 * 4, 4); }

  JAXOPS_INLINE Uints Spread(int at) const {
    const int first = (4 * word_ - skew_) & 15;
    if constexpr (kQuads == 1) {
      const Uints bits = Uint(at, 2);
      return (((first > 12 ? bits | bits << 16 : bits) >> first & 15) * 0x204081) & kEachByte;
    } else {
      at += start_;
      uint32_t order = 0, mask = 0;
      JAXOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        order |= (at % 4 + (first + i) % 16 / 8) << 8 * i;
        mask |= 1u << ((first + i) % 8 + 8 * i);
      }
      const Uints bytes = ShuffleBytes(Word(at / 4), (Uints)Iota() % 4 * 4 * kEachByte + order);
      return (Uints)Min((jaxops::Bytes)(bytes & mask), jaxops::Bytes{} + 1);
    }
  }

  JAXOPS_INLINE Constant Words(uint32_t a, uint32_t b, uint32_t c, uint32_t d) const {
    return {{a, b, c, d}, word_};
  }

  JAXOPS_INLINE static Uints Lookup(Constant table, Uints nibbles) {
    Uints quads;
    JAXOPS_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) quads[lane] = table.words[lane % 4];
    return ShuffleBytes(quads, nibbles);
  }

  JAXOPS_INLINE Uints Uint(int at, int size) const {
    const int index = (start_ + at) / 4, shift = (start_ + at) % 4 * 8;
    Uints value = Word(index) >> shift;
    if (shift + 8 * size > 32) value |= Word(index + 1) << (32 - shift);
    return value & ~0u >> (32 - 8 * size);
  }

  JAXOPS_INLINE Uints TwoBytes(int at) const {
    if constexpr (kQuads == 1) {
      return Uint(at, 1) | Uint(at + 1, 1) << 16;
    } else {
      const Uints first = (Uints)Iota() % 4 * 4 + (start_ + at) % 4;
      return ShuffleBytes(Word((start_ + at) / 4), first * 0x10001 + 0x80018000);
    }
  }

  JAXOPS_INLINE Floats Half(int at) const { return FromHalfBits(Uint(at, 2)); }

  JAXOPS_INLINE static Floats ToFloat(Uints x) { return ToFloats((Ints)x); }
  JAXOPS_INLINE static Floats FromBits(Uints x) { return (Floats)x; }

 private:
  JAXOPS_INLINE Uints Word(int i) const { return LoadBits<Uints>(words_ + i * kTurnBytes); }

  const uint8_t* words_;
  int start_, skew_, word_;
};

}  // namespace jaxops
