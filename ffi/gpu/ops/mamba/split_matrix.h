// Matrices for tensor cores that keep more than bfloat16's precision: each is a sum of up to three
// bfloat16 parts, and a product leaves out only the terms that are finer than the last of those.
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

  __device__ float operator[](int element) const {
    const auto part = [&](int i) {
      const float2 pair = WidenPair<BFloat16>(pairs[i][element / 2]);
      return element % 2 ? pair.y : pair.x;
    };
    float sum = part(0);
#pragma unroll
    for (int i = 1; i < kParts; ++i) sum += part(i);
    return sum;
  }
};

template <int kParts>
__device__ Operand<kParts> Split(const float* items) {
  Operand<kParts> split;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float2 rest = {items[2 * i], items[2 * i + 1]};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      split.pairs[part][i] = PairOf<BFloat16>(rest.x, rest.y);
      const float2 rounded = WidenPair<BFloat16>(split.pairs[part][i]);
      rest = {rest.x - rounded.x, rest.y - rounded.y};
    }
  }
  return split;
}

template <int kLeft, int kRight>
__device__ void MultiplyAdd(const Operand<kLeft>& a, const Operand<kRight>& b, Sums& sums) {
#pragma unroll
  for (int order = Max(kLeft, kRight) - 1; order >= 0; --order) {
#pragma unroll
    for (int i = Max(order - kRight + 1, 0); i <= Min(order, kLeft - 1); ++i) {
      const uint32_t* right = b.pairs[order - i];
      Mma<BFloat16>(sums.items, a.pairs[i], right[0], right[1]);
      Mma<BFloat16>(sums.items + 4, a.pairs[i], right[2], right[3]);
    }
  }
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
