// A product of float32 matrices in 16-bit integers, of which x86 multiplies twice as many at once.
// Each row of the left factor and each column of the right has a scale of its own. The error is
// about 4e-4 of the product's norm.
#pragma once

#include "cpu/matrix/matrix.h"
#include "cpu/simd/bytes.h"
#include "cpu/simd/int8.h"

namespace jaxops {

#if defined(JAXOPS_NEON)  // It has no instruction for a sum of two products.
constexpr bool kRoundingPays = false;
#else
constexpr bool kRoundingPays = true;
#endif

// The right factor has at most these sizes, both multiples of kColumnMultiple.
template <int64_t kDepth, int64_t kColumns>
class RoundedProduct {
 public:
  void SetRight(const Matrix& b) {
    pairs_ = CeilDiv(b.rows, 2);
    for (int64_t j = 0; j < b.columns; j += kLanes) {
      Ints largest = {};
      for (int64_t i = 0; i < b.rows; ++i) largest = Max((Ints)Abs(Load(b[i] + j)), largest);
      const Floats factor = FactorFor(largest, column_scales_ + j);
      Ints* const to = Panel(j) + j / kLanes % 2;
      for (int64_t i = 0; i < b.rows; i += 2) {
        const Ints odd = i + 1 < b.rows ? Round(Finite(Load(b[i + 1] + j) * factor)) : Ints{};
        to[i] = (Ints)((Uints)odd << 16) | (Round(Finite(Load(b[i] + j) * factor)) & 0xFFFF);
      }
    }
  }

  // to = a b, or with `add` to += a b. It takes a step of `ahead` for each tile.
  void Multiply(const Matrix& a, const Matrix& to, bool add, Lookaheads& ahead) {
    for (int64_t first = 0; first < a.rows; first += kTileRows) {
      WithConstant<kTileRows>(a.rows - first, [&](auto rows) {
        for (int i = 0; i < rows; ++i) SetLeftRow(i, a[first + i], a.columns);
        for (int64_t j = 0; j < to.columns; j += kColumnMultiple) {
          ahead.Step();
          Tile<rows>(j, to[first] + j, to.pitch, add);
        }
      });
    }
  }

 private:
  static constexpr int kTileRows = 5;  // A sixth would spill on AVX2.
  static constexpr float kLargest = 3340;
  static_assert(kDepth * kLargest * kLargest < 0x1p31f);

  // From the bits of a largest magnitude, among which NaN comes last. It stores the inverse, which
  // is not finite unless that is.
  JAXOPS_INLINE static Floats FactorFor(Ints largest, float* inverse) {
    const Floats bound = (Floats)Max(largest, (Ints)Splat(1e-33f));
    Store(bound * (1 / kLargest), inverse);
    return kLargest / bound;
  }

  void SetLeftRow(int i, const float* row, int64_t size) {
    Ints largest = {};
    ForEachVector(size, [&](int64_t k, auto lanes) {
      largest = Max((Ints)Abs(Load(row + k, lanes)), largest);
    });
    const Floats factor = FactorFor(Splat(MaxOf(largest)), row_scales_[i]);
    ForEachVector(size, [&](int64_t k, auto lanes) {
      StoreInt16(Finite(Load(row + k, lanes) * factor), left_[i] + k);
    });
  }

  // Keeps sums from overflowing where a scale has made them NaN already.
  JAXOPS_INLINE static Floats Finite(Floats x) { return Max(x, Splat(-kLargest)); }

  // Two vectors for each pair of rows.
  Ints* Panel(int64_t column) const { return right_ + column / kColumnMultiple * kDepth; }

  template <int kRows>
  [[gnu::noinline]] void Tile(int64_t column, float* to, int64_t pitch, bool add) const {
    Ints sums[kRows][2] = {};
    const Ints* b = Panel(column);
    for (int64_t k = 0; k < 2 * pairs_; k += 2) {
      JAXOPS_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Shorts pair = (Shorts)BroadcastLane(left_[i] + k);
        JAXOPS_UNROLL
        for (int v = 0; v < 2; ++v) {
          sums[i][v] = MulAddPairs((Shorts)b[k + v], pair, sums[i][v]);
#if JAXOPS_VECTOR_BYTES == 32
          asm("" : "+x"(sums[i][v]));  // Or GCC reorders the additions, and spills.
#endif
        }
      }
    }
    JAXOPS_UNROLL
    for (int i = 0; i < kRows; ++i) {
      JAXOPS_UNROLL
      for (int v = 0; v < 2; ++v) {
        float* const at = to + i * pitch + v * kLanes;
        const Floats x = ToFloats(sums[i][v]) * Load(column_scales_ + column + v * kLanes);
        Store(MulAdd(x, Load(row_scales_[i]), add ? Load(at) : Floats{}), at);
      }
    }
  }

  int64_t pairs_ = 0;
  const Scratch<Ints> right_{kDepth / 2 * kColumns / kLanes};
  const Scratch<float> column_scales_{kColumns};
  int16_t left_[kTileRows][kDepth];
  float row_scales_[kTileRows][kLanes];
};

}  // namespace jaxops
