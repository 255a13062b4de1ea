// The reader of common/formats.h for products: each lane is a row of the matrix, so a scale is
// decoded once for kLanes rows, and no sum ever crosses lanes.
#pragma once

#include "common/formats.h"
#include "common/ops/weights.h"
#include "cpu/simd/bytes.h"

namespace jaxops {

// Pure, so that a piece's four words share the call.
[[gnu::noinline, gnu::pure]] static Uints GridEntries(const uint8_t* grid, Uints indices,
                                                      int size) {
  return LookUpShorts(grid, size, indices);
}

// Of each piece it gives only one of the four words.
class LaneReader {
 public:
  // `words` points into a band, and the block starts at byte `start` of its rows.
  JAXOPS_INLINE LaneReader(const uint8_t* words, int start, int word, const uint8_t* grid)
      : words_(words), start_(start), word_(word), grid_(grid) {}

  struct Constant {
    uint32_t words[4];
    int word;
    JAXOPS_INLINE friend Uints operator>>(Uints x, Constant by) { return x >> by.words[by.word]; }
  };

  JAXOPS_INLINE Uints Bytes(int at) const { return Uint(at + 4 * word_, 4); }
  JAXOPS_INLINE Uints Twice(int at) const { return Uint(at + word_ % 2 * 4, 4); }

  JAXOPS_INLINE Uints Spread(int at) const {
    at += start_ + word_ / 2;
    if constexpr (kQuads == 1) {
      return ((Word(at / 4) >> (at % 4 * 8 + word_ % 2 * 4) & 15) * 0x204081) & kEachByte;
    } else {
      const Uints order = ((Uints)Iota() % 4 * 4 + at % 4) * kEachByte;
      const Uints bits = ShuffleBytes(Word(at / 4), order) & 0x08040201u << word_ % 2 * 4;
      return (Uints)Min((jaxops::Bytes)bits, jaxops::Bytes{} + 1);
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

  JAXOPS_INLINE Uints Grid(Uints indices, int size) const {
    return GridEntries(grid_, indices, size);
  }

  JAXOPS_INLINE Uints Uint(int at, int size) const {
    const int index = (start_ + at) / 4, shift = (start_ + at) % 4 * 8;
    Uints value = Word(index) >> shift;
    if (shift + 8 * size > 32) value |= Word(index + 1) << (32 - shift);
    return value & ~0u >> (32 - 8 * size);
  }

  JAXOPS_INLINE Floats Half(int at) const { return FromHalfBits(Uint(at, 2)); }

  JAXOPS_INLINE static Floats ToFloat(Uints x) { return ToFloats((Ints)x); }
  JAXOPS_INLINE static Floats FromBits(Uints x) { return (Floats)x; }

 private:
  JAXOPS_INLINE Uints Word(int i) const { return LoadBits<Uints>(words_ + i * kTurnBytes); }

  const uint8_t* words_;
  int start_, word_;
  const uint8_t* grid_;
};

}  // namespace jaxops
