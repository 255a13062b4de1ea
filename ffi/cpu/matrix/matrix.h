// Small float32 matrices in scratch, padded with zeros to whole tiles, and their products.
#pragma once

#include "cpu/matrix/lookahead.h"
#include "cpu/matrix/tile.h"

namespace jaxops {

// A product takes multiples of this many rows, and of that many columns.
constexpr int kRowMultiple = 8, kColumnMultiple = 2 * kLanes;

// A view. Only the left factor of a product may have a `step` other than 1 between its columns.
struct Matrix {
  float* data;
  int64_t rows, columns, pitch = columns, step = 1;

  float* operator[](int64_t row) const { return data + row * pitch; }
  float& at(int64_t row, int64_t column) const { return data[row * pitch + column * step]; }

  Matrix Rows(int64_t first, int64_t count) const {
    return {(*this)[first], count, columns, pitch, step};
  }
  Matrix Columns(int64_t first, int64_t count) const {
    return {data + first * step, rows, count, pitch, step};
  }
  Matrix Transposed() const { return {data, columns, rows, step, pitch}; }
  Matrix UpsideDown() const { return {(*this)[rows - 1], rows, columns, -pitch, step}; }

  // Calls `f(row, column)` for each vector.
  template <typename F>
  JAXOPS_INLINE void ForEach(F f) const {
    for (int64_t i = 0, height = rows, width = columns; i < height; ++i) {
      for (int64_t j = 0; j < width; j += kLanes) f(i, j);
    }
  }
};

// An uninitialised matrix for a scope.
class ScratchMatrix : Scratch<float>, public Matrix {
 public:
  using Matrix::data, Matrix::operator[];
  ScratchMatrix(int64_t rows, int64_t columns)
      : Scratch(rows * PitchOf(columns)),
        Matrix{Scratch::data(), rows, columns, PitchOf(columns)} {}

 private:
  // A long power of two would put a column into few of the cache's sets.
  static int64_t PitchOf(int64_t columns) { return columns % 64 ? columns : columns + 16; }
};

// What a product a b leaves out: zeros of a square `a`, or what is not wanted of a square result.
// Tiles that cross the diagonal are computed whole.
enum class Triangle { kNone, kLowerFactor, kUpperFactor, kLowerResult };

struct ProductOptions {
  const Matrix* plus = nullptr;  // Added to the product. It may be the result.
  float times = 1;               // Multiplies `plus`.
  Triangle triangle = Triangle::kNone;
};

// to = a b. It takes a step of `ahead` for each tile.
void Multiply(const Matrix& a, const Matrix& b, const Matrix& to, Lookahead& ahead,
              const ProductOptions& options = {});
inline void Multiply(const Matrix& a, const Matrix& b, const Matrix& to,
                     const ProductOptions& options = {}) {
  Lookahead none;
  Multiply(a, b, to, none, options);
}

void CopyTransposed(const Matrix& from, const Matrix& to);
// to[i] = factors[i] from[i]
void ScaleRows(Matrix from, const float* factors, Matrix to);
// The sum of the elements' products.
float Dot(Matrix a, Matrix b);
// The same for each row.
void DotRows(Matrix a, Matrix b, float* to);
// Zeroes all but the corner [rows, columns].
void ZeroOutside(const Matrix& x, int64_t rows, int64_t columns);

}  // namespace jaxops
