// What float32 matrix products are made of.
#pragma once

#include "cpu/kernel.h"

namespace jaxops {

// A tile of a product, held in registers.
template <int kRows, int kVectors>
struct Tile {
  Floats sums[kRows][kVectors];

  template <typename F>
  JAXOPS_INLINE void ForEach(F f) {
    JAXOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) f(sums[r][v], r, v * kLanes);
    }
  }

  // Adds scalars[r * stride] times `vectors` to each row r from `first_row` on.
  JAXOPS_INLINE void AddOuter(const float* scalars, int64_t stride, const float* vectors,
                              int first_row = 0) {
    ForEach([&](Floats& sum, int r, int column) __attribute__((always_inline)) {
      if (r >= first_row) sum = MulAdd(Splat(scalars[r * stride]), Load(vectors + column), sum);
    });
  }
};

// Transposes [rows, columns], both multiples of kLanes.
inline void TransposeMatrix(const float* from, int64_t from_pitch, int64_t rows, int64_t columns,
                            float* to, int64_t to_pitch) {
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      Floats square[kLanes];
      JAXOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = Load(from + (r + i) * from_pitch + c);
      Transpose(square);
      JAXOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) Store(square[i], to + (c + i) * to_pitch + r);
    }
  }
}

}  // namespace jaxops
