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
    depth_ = b.rows;
    Ints largest[kColumns / kLanes] = {};
    b.ForEach([&](int64_t i, int64_t j) {
      largest[j / kLanes] = Max((Ints)Abs(Load(b[i] + j)), largest[j / kLanes]);
    });
    for (int64_t j = 0, rows = b.rows, pitch = b.pitch; j < b.columns; j += kLanes) {
      const Floats factor = FactorFor(largest[j / kLanes], column_scales_ + j);
      Ints* const to = Panel(j) + j / kLanes % 2;
      const float* from = b.data + j;
      for (int64_t i = 0; i < rows; i += 2, from += 2 * pitch) {
        const Ints odd = i + 1 < rows ? Round(Finite(Load(from + pitch) * factor)) : Ints{};
        to[i] = (Ints)((Uints)odd << 16) | (Round(Finite(Load(from) * factor)) & 0xFFFF);
      }
    }
  }

  // to = a b, or with `add` to += a b, where `a(i, place)` gives each of `count` rows, which must
  // last until that place in a tile is asked for again. It takes a step of `ahead` for each tile.
  template <typename Rows>
  void Multiply(Rows a, int64_t count, const Matrix& to, bool add, Lookahead& ahead) {
    for (int64_t first = 0; first < count; first += kTileRows) {
      WithConstant<kTileRows>(count - first, [&](auto rows) {
        SetLeft<rows>([&](int i) { return a(first + i, i); });
        for (int64_t j = 0; j < to.columns; j += kColumnMultiple) {
          ahead.Step();
          Tile<rows>(j, to[first] + j, to.pitch, add);
        }
      });
    }
  }

 private:
  static constexpr int kTileRows = 6;
  static constexpr float kLargest = 3340;
  static_assert(kDepth * kLargest * kLargest < 0x1p31f);

  // From the bits of a largest magnitude, among which NaN comes last. It stores the inverse, which
  // is not finite unless that is.
  JAXOPS_INLINE static Floats FactorFor(Ints largest, float* inverse) {
    const Floats bound = (Floats)Max(largest, (Ints)Splat(1e-33f));
    Store(bound * (1 / kLargest), inverse);
    return kLargest / bound;
  }

  // The rows go side by side, since each alone would wait for its maximum and then its division.
  template <int kRows, typename Rows>
  void SetLeft(Rows row_at) {
    const float* rows[kRows];
    for (int i = 0; i < kRows; ++i) rows[i] = row_at(i);
    Ints largest[kRows] = {};
    ForEachVector(depth_, [&](int64_t k, auto lanes) __attribute__((always_inline)) {
      JAXOPS_UNROLL
      for (int i = 0; i < kRows; ++i)
        largest[i] = Max((Ints)Abs(Load(rows[i] + k, lanes)), largest[i]);
    });
    Floats factors[kRows];
    JAXOPS_UNROLL
    for (int i = 0; i < kRows; ++i)
      factors[i] = FactorFor(Splat(MaxOf(largest[i])), row_scales_[i]);
    ForEachVector(depth_, [&](int64_t k, auto lanes) __attribute__((always_inline)) {
      JAXOPS_UNROLL
      for (int i = 0; i < kRows; ++i)
        StoreInt16(Finite(Load(rows[i] + k, lanes) * factors[i]), left_[i] + k);
    });
  }

  // Keeps sums from overflowing where a scale has made them NaN already.
  JAXOPS_INLINE static Floats Finite(Floats x) { return Max(x, Splat(-kLargest)); }

  // Two vectors for each pair of rows.
  Ints* Panel(int64_t column) const { return right_ + column / kColumnMultiple * kDepth; }

  JAXOPS_INLINE static void AddPairs(Shorts a, Shorts b, Ints& sums) {
#if JAXOPS_VECTOR_BYTES == 32
    // GCC would reorder the additions, copy each sum, and spill.
    Ints products;
    asm("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
#else
    sums = MulAddPairs(a, b, sums);
#endif
  }

  template <int kRows>
  [[gnu::noinline]] void Tile(int64_t column, float* to, int64_t pitch, bool add) const {
    Ints sums[kRows][2] = {};
    const Ints* b = Panel(column);
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth_; k += 2) {
      JAXOPS_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Shorts pair = (Shorts)BroadcastLane(left_[i] + k);
        JAXOPS_UNROLL
        for (int v = 0; v < 2; ++v) AddPairs((Shorts)b[k + v], pair, sums[i][v]);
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

  int64_t depth_ = 0;
  const Scratch<Ints> right_{kDepth / 2 * kColumns / kLanes};
  const Scratch<float> column_scales_{kColumns};
  int16_t left_[kTileRows][kDepth];
  float row_scales_[kTileRows][kLanes];
};

}  // namespace jaxops
