// The reader that common/formats.h asks for: one thread reads one block.
#pragma once

#include "common/formats.h"
#include "gpu/floats.h"

namespace jaxops::gpu::weights {

constexpr int kPiece = 16;

struct alignas(16) Piece {
  uint32_t words[4];

  Piece() = default;
  __device__ Piece(uint32_t a, uint32_t b, uint32_t c, uint32_t d) : words{a, b, c, d} {}
  __device__ Piece(uint32_t all) : Piece(all, all, all, all) {}

  __device__ uint32_t Byte(int i) const { return __byte_perm(words[i / 4], 0, 0x4440 + i % 4); }
};

#define JAXOPS_WORDWISE(op)                                                               \
  __device__ inline Piece operator op(const Piece& a, const Piece& b) {                   \
    return {a.words[0] op b.words[0], a.words[1] op b.words[1], a.words[2] op b.words[2], \
            a.words[3] op b.words[3]};                                                    \
  }
JAXOPS_WORDWISE(+)
JAXOPS_WORDWISE(-)
JAXOPS_WORDWISE(*)
JAXOPS_WORDWISE(&)
JAXOPS_WORDWISE(|)
JAXOPS_WORDWISE(^)
JAXOPS_WORDWISE(<<)
JAXOPS_WORDWISE(>>)
#undef JAXOPS_WORDWISE

// With kPadded, the bytes up to the next multiple of four past a block may be read as well.
template <typename Format, bool kPadded>
class Reader {
 public:
  __device__ Reader(const uint8_t* block, const uint8_t* grid) : block_(block), grid_(grid) {}

  __device__ Piece Bytes(int at) const {
    Piece piece;
    Load<4>(at, piece.words);
    return piece;
  }

  __device__ Piece Twice(int at) const {
    uint32_t words[2];
    Load<2>(at, words);
    return {words[0], words[1], words[0], words[1]};
  }

  __device__ Piece Spread(int at) const {
    return (((Uint(at, 2) >> Words(0, 4, 8, 12)) & 15) * 0x204081) & kEachByte;
  }

  __device__ static Piece Words(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return {a, b, c, d};
  }

  // A permutation picks from eight bytes by the nibbles of a half word, so two words are looked up
  // together: in each half of the table, and then in the half that their top bits name.
  __device__ static Piece Lookup(const Piece& table, const Piece& nibbles) {
    Piece found;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t both = nibbles.words[i] | nibbles.words[i + 2] << 4;
      const uint32_t within = both & 0x77777777, which = (both >> 1 & 0x44444444) | 0x32103210;
      const auto four = [&](int shift) {
        return Permute(Permute(table.words[0], table.words[1], within >> shift),
                       Permute(table.words[2], table.words[3], within >> shift), which >> shift);
      };
      const uint32_t first = four(0), second = four(16);
      found.words[i] = Permute(first, second, 0x6420);
      found.words[i + 2] = Permute(first, second, 0x7531);
    }
    return found;
  }

  __device__ uint32_t Grid(uint32_t indices) const {
    const uint16_t* entries = reinterpret_cast<const uint16_t*>(grid_);
    return __ldg(entries + (indices & 0xFFFF)) | uint32_t{__ldg(entries + (indices >> 16))} << 16;
  }

  __device__ static Piece Unzip(const Piece& piece) {
    const uint32_t* words = piece.words;
    return {Permute(words[0], words[1], 0x5410), Permute(words[2], words[3], 0x5410),
            Permute(words[0], words[1], 0x7632), Permute(words[2], words[3], 0x7632)};
  }

  __device__ uint32_t Uint(int at, int size) const {
    if (size == 1) return block_[at];
    if (size == 2) return *reinterpret_cast<const uint16_t*>(block_ + at);
    uint32_t word;
    Load<1>(at, &word);
    return word;
  }

  __device__ uint32_t TwoBytes(int at) const { return Permute(Uint(at, 2), 0, 0x4140); }
  __device__ float Half(int at) const { return Widen(jaxops::Half{uint16_t(Uint(at, 2))}); }
  __device__ static float ToFloat(uint32_t x) { return int32_t(x); }
  __device__ static float FromBits(uint32_t x) { return __uint_as_float(x); }

 private:
  // Every format's fields are as well aligned as its blocks.
  static constexpr int kAlignment = Format::kBlockBytes & -Format::kBlockBytes;

  // Unlike __byte_perm, it spends no instruction on masking the selectors.
  __device__ static uint32_t Permute(uint32_t low, uint32_t high, uint32_t selectors) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
    return low;
  }

  template <int kCount>
  __device__ void Load(int at, uint32_t* words) const {
    const uint8_t* from = block_ + at;
    if constexpr (kAlignment >= 4) {
      constexpr int kStep = kAlignment / 4 < kCount ? kAlignment / 4 : kCount;
#pragma unroll
      for (int i = 0; i < kCount; i += kStep) {
        const auto pack = *reinterpret_cast<const Pack<uint32_t, kStep>*>(from + 4 * i);
#pragma unroll
        for (int j = 0; j < kStep; ++j) words[i + j] = pack.items[j];
      }
    } else if constexpr (kPadded) {
      const int offset = reinterpret_cast<uintptr_t>(from) % 4;
      const uint32_t* whole = reinterpret_cast<const uint32_t*>(from - offset);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        // Without an offset, the word after the last holds nothing of this block.
        const uint32_t next = i + 1 < kCount || offset ? whole[i + 1] : 0;
        words[i] = __funnelshift_r(whole[i], next, 8 * offset);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        words[i] = 0;
#pragma unroll
        for (int j = 0; j < 4; j += kAlignment)
          words[i] |= Uint(at + 4 * i + j, kAlignment) << 8 * j;
      }
    }
  }

  const uint8_t *block_, *grid_;
};

// Sixteen weights, each of them scale * (code - zero) + offset.
struct Coded {
  Piece codes;
  float scale, offset;
};

template <typename Format, bool kPadded>
__device__ Coded ReadPiece(const uint8_t* block, uint32_t piece, const uint8_t* grid) {
  const Reader<Format, kPadded> reader(block, grid);
  const int run = piece * kPiece / Format::kRun;
  Coded coded = {Format::Codes(reader, piece), Format::Scale(reader, run), 0};
  if constexpr (Format::kHasOffset) coded.offset = Format::Offset(reader, run);
  return coded;
}

}  // namespace jaxops::gpu::weights
