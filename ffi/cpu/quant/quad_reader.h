// The reader of common/formats.h for decoding a row: one block in each quad of a vector.
#pragma once

#include <algorithm>

#include "common/formats.h"
#include "cpu/simd/bytes.h"

namespace jaxops {

template <typename Format>
class QuadReader {
 public:
  // Quad q reads at `first + q * stride`. Quads from `count` on repeat the last real one.
  JAXOPS_INLINE QuadReader(const uint8_t* first, int64_t stride, int64_t count, const uint8_t* grid)
      : grid_(grid) {
    JAXOPS_UNROLL
    for (int q = 0; q < kQuads; ++q) blocks_[q] = first + std::min<int64_t>(q, count - 1) * stride;
  }

  JAXOPS_INLINE Uints Bytes(int at) const { return LoadQuads(blocks_, at); }

  JAXOPS_INLINE Uints Twice(int at) const {
    const int window = Window(at, 8);
    const Uints bytes = Bytes(window);
    if (at == window) return Shuffle<[](int lane) { return lane & ~2; }>(bytes, bytes);
    if (at == window + 8) return Shuffle<[](int lane) { return lane | 2; }>(bytes, bytes);
    return Pick(at, window, Words(0x03020100, 0x07060504, 0x03020100, 0x07060504));
  }

  JAXOPS_INLINE Uints Spread(int at) const {
    if constexpr (kQuads == 1) {
      return ((Uint(at, 2) >> Words(0, 4, 8, 12) & 15) * 0x204081) & kEachByte;
    } else {
      const Uints bytes = Pick(at, Window(at, 2), Words(0, 0, kEachByte, kEachByte));
      const Uints bits = bytes & Words(0x08040201, 0x80402010, 0x08040201, 0x80402010);
      return (Uints)Min((jaxops::Bytes)bits, jaxops::Bytes{} + 1);
    }
  }

  JAXOPS_INLINE static Uints Words(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    const Ints lane = Iota() & 3;
    return lane == 0   ? a + Uints{}
           : lane == 1 ? b + Uints{}
           : lane == 2 ? c + Uints{}
                       : d + Uints{};
  }

  JAXOPS_INLINE static Uints Lookup(Uints table, Uints nibbles) {
    return ShuffleBytes(table, nibbles);
  }

  JAXOPS_INLINE Uints Grid(Uints indices) const {
    Uints entries = {};
    JAXOPS_UNROLL
    for (int lane = 0; lane < kLanes; lane += 4) {
      entries[lane] = LoadBits<uint16_t>(grid_ + 2 * (indices[lane] & 0xFFFF)) |
                      uint32_t{LoadBits<uint16_t>(grid_ + 2 * (indices[lane] >> 16))} << 16;
    }
    return Shuffle<[](int lane) { return lane & ~3; }>(entries, entries);
  }

  JAXOPS_INLINE static Uints Unzip(Uints piece) {
    constexpr auto kSource = [](int i) { return i / 8 * 8 + i % 4 * 2 + i % 8 / 4; };
    return (Uints)Shuffle<kSource>((Shorts)piece, (Shorts)piece);
  }

  JAXOPS_INLINE Uints Uint(int at, int size) const {
    if constexpr (kQuads == 1) {
      uint32_t value = 0;
      std::memcpy(&value, blocks_[0] + at, size);
      return value + Uints{};
    } else {
      const uint32_t order = size == 1 ? 0x80808000 : size == 2 ? 0x80800100 : 0x03020100;
      return Pick(at, Window(at, size), order + Uints{});
    }
  }

  JAXOPS_INLINE Uints TwoBytes(int at) const { return Uint(at, 1) | Uint(at + 1, 1) << 16; }

  JAXOPS_INLINE Floats Half(int at) const { return FromHalfBits(Uint(at, 2)); }

  JAXOPS_INLINE static Floats ToFloat(Uints x) { return ToFloats((Ints)x); }
  JAXOPS_INLINE static Floats FromBits(Uints x) { return (Floats)x; }

 private:
  // Sixteen bytes of the block that hold these. Neighbours get the same, and so share its loads.
  JAXOPS_INLINE static int Window(int at, int size) {
    return std::min(at % 16 + size <= 16 ? at / 16 * 16 : at, Format::kBlockBytes - 16);
  }

  JAXOPS_INLINE Uints Pick(int at, int window, Uints order) const {
    return ShuffleBytes(Bytes(window), order + (at - window) * kEachByte);
  }

  const uint8_t* blocks_[kQuads];
  const uint8_t* grid_;
};

}  // namespace jaxops
