// Matrices for tensor cores that keep more than bfloat16's precision: each is a sum of one or two
// bfloat16 parts, and a product leaves out only that of the two low parts.
#pragma once

#include "gpu/mma.h"

namespace jaxops::gpu::mamba {

constexpr int kTile = 16;

struct Sums {
  float items[8] = {};
};

template <int kParts>
struct alignas(16) Operand {
  uint32_t pairs[kParts][4];

  __device__ float2 Value(int pair) const {
    const float2 high = WidenPair<BFloat16>(pairs[0][pair]);
    if constexpr (kParts == 1) return high;
    const float2 low = WidenPair<BFloat16>(pairs[kParts - 1][pair]);
    return {high.x + low.x, high.y + low.y};
  }
};

__device__ inline Operand<2> Split(const float* items) {
  Operand<2> split;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    SplitPair<BFloat16>(items[2 * i], items[2 * i + 1], split.pairs[0][i], split.pairs[1][i]);
  }
  return split;
}

template <int kLeft, int kRight>
__device__ void MultiplyAdd(const Operand<kLeft>& a, const Operand<kRight>& b, Sums& sums) {
  const auto add = [&](const uint32_t* left, const uint32_t* right) {
    Mma<BFloat16>(sums.items, left, right[0], right[1]);
    Mma<BFloat16>(sums.items + 4, left, right[2], right[3]);
  };
  if constexpr (kLeft == 2) add(a.pairs[1], b.pairs[0]);
  if constexpr (kRight == 2) add(a.pairs[0], b.pairs[1]);
  add(a.pairs[0], b.pairs[0]);
}

// In shared memory. The padding puts eight neighbouring rows on different banks.
template <int kParts, int kRows, int kColumns>
struct SplitMatrix {
  alignas(16) uint16_t parts[kParts][kRows][kColumns + 8];

  // The tile that starts at (row, column), as either operand, as it is or transposed.
  __device__ Operand<kParts> Left(int row, int column) const { return Load<0, 1>(row, column); }
  __device__ Operand<kParts> Right(int row, int column) const { return Load<1, 1>(row, column); }
  __device__ Operand<kParts> LeftTransposed(int row, int column) const {
    return Load<1, 0>(row, column);
  }
  __device__ Operand<kParts> RightTransposed(int row, int column) const {
    return Load<0, 0>(row, column);
  }

  // Eight neighbours in a row.
  __device__ Operand<kParts> Octet(int row, int column) const {
    Operand<kParts> octet;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      *reinterpret_cast<uint4*>(octet.pairs[part]) =
          *reinterpret_cast<const uint4*>(&parts[part][row][column]);
    }
    return octet;
  }
  __device__ void SetOctet(int row, int column, const Operand<kParts>& octet) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint32_t* pairs = octet.pairs[part];
      *reinterpret_cast<uint4*>(&parts[part][row][column]) = {pairs[0], pairs[1], pairs[2],
                                                              pairs[3]};
    }
  }

  __device__ void SetTile(int row, int column, const Operand<kParts>& tile) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint16_t* pair = &parts[part][row + TileRow(2 * i)][column + TileColumn(2 * i)];
        *reinterpret_cast<uint32_t*>(pair) = tile.pairs[part][i];
      }
    }
  }

 private:
  template <bool kTransposed, bool kDownFirst>
  __device__ Operand<kParts> Load(int row, int column) const {
    const int first = Lane() & 8, second = (Lane() & 16) / 2;
    row += Lane() % 8 + (kDownFirst ? first : second);
    column += kDownFirst ? second : first;
    Operand<kParts> tile;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      LoadMatrices<kTransposed>(&parts[part][row][column], tile.pairs[part]);
    }
    return tile;
  }
};

}  // namespace jaxops::gpu::mamba
