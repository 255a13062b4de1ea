#include "cpu/matrix/matrix.h"

namespace jaxops {
namespace {

constexpr int kTileRows = kRegisters >= 32 ? 8 : 6, kShortTileRows = 4;
constexpr int64_t kFloatsInHalfOfL1 = 4096;

template <int kRows>
JAXOPS_INLINE void MultiplyTile(const Matrix& a, const Matrix& b, const Matrix& to,
                                const ProductOptions& options, int64_t i, int64_t j) {
  int64_t begin = 0, end = a.columns;
  if (options.triangle == Triangle::kLowerFactor) end = i + kRows;
  if (options.triangle == Triangle::kUpperFactor) begin = i;
  if (options.triangle == Triangle::kLowerResult && j >= i + kRows) end = 0;

  Tile<kRows, kColumnMultiple / kLanes> tile = {};
  if (options.plus) {
    const Matrix plus = *options.plus;
    const float times = options.times;
    tile.ForEach([&](Floats& sum, int r, int c) { sum = Load(plus[i + r] + j + c) * times; });
  }
  const float *left = a[i], *right = b.data + j;
  const int64_t left_pitch = a.pitch, left_step = a.step, right_pitch = b.pitch;
#pragma GCC unroll 2
  for (int64_t k = begin; k < end; ++k) {
    tile.AddOuter(left + k * left_step, left_pitch, right + k * right_pitch);
  }
  const Matrix result = to;
  tile.ForEach([&](Floats& sum, int r, int c) { Store(sum, result[i + r] + j + c); });
}

}  // namespace

void Multiply(const Matrix& a, const Matrix& b, const Matrix& to, Lookahead& ahead,
              const ProductOptions& options) {
  // All of `a` passes a block of b's columns, which stays in the cache.
  const int64_t block =
      std::max<int64_t>(kFloatsInHalfOfL1 / std::max<int64_t>(b.rows, 1) / kColumnMultiple, 1) *
      kColumnMultiple;
  for (int64_t first = 0; first < to.columns; first += block) {
    const int64_t last = std::min(first + block, to.columns);
    for (int64_t i = 0; i < to.rows;) {
      // The first rows go in short tiles, which leaves the others whole ones.
      const bool whole = kRowMultiple % kTileRows == 0 || (to.rows - i) % kTileRows == 0;
      for (int64_t j = first; j < last; j += kColumnMultiple) {
        ahead.Step();
        whole ? MultiplyTile<kTileRows>(a, b, to, options, i, j)
              : MultiplyTile<kShortTileRows>(a, b, to, options, i, j);
      }
      i += whole ? kTileRows : kShortTileRows;
    }
  }
}

void CopyTransposed(const Matrix& from, const Matrix& to) {
  TransposeMatrix(from.data, from.pitch, from.rows, from.columns, to.data, to.pitch);
}

void ScaleRows(Matrix from, const float* factors, Matrix to) {
  for (int64_t i = 0; i < to.rows; ++i) {
    const float factor = factors[i];
    for (int64_t j = 0; j < to.columns; j += kLanes) Store(Load(from[i] + j) * factor, to[i] + j);
  }
}

float Dot(Matrix a, Matrix b) {
  Tile<kRowMultiple, 1> sums = {};
  for (int64_t i = 0; i < a.rows; i += kRowMultiple) {
    for (int64_t j = 0; j < a.columns; j += kLanes) {
      sums.ForEach([&](Floats& sum, int r, int) {
        sum = MulAdd(Load(a[i + r] + j), Load(b[i + r] + j), sum);
      });
    }
  }
  Floats total = {};
  sums.ForEach([&](Floats& sum, int, int) { total += sum; });
  return Sum(total);
}

void DotRows(Matrix a, Matrix b, float* to) {
  for (int64_t i = 0; i < a.rows; ++i) {
    Floats sum = {};
    for (int64_t j = 0; j < a.columns; j += kLanes)
      sum = MulAdd(Load(a[i] + j), Load(b[i] + j), sum);
    to[i] = Sum(sum);
  }
}

void ZeroOutside(const Matrix& x, int64_t rows, int64_t columns) {
  for (int64_t i = columns == x.columns ? rows : 0; i < x.rows; ++i) {
    std::fill(x[i] + (i < rows ? columns : 0), x[i] + x.columns, 0.0f);
  }
}

}  // namespace jaxops
