// mma and ldmatrix. The layouts are those of CUTLASS's SM80 MMA_Traits and SM75 Copy_Traits, in
// its notation, so that they share nothing with the kernels' own reading of the manual.
#include <algorithm>
#include <cmath>

#include "ptx/operations.h"

namespace ptx {
namespace {

struct Mode {
  int size, stride;
};

// Maps lane + 32 * value to an index, by taking that number apart from its fastest mode on.
template <int kValues>
constexpr auto Layout(std::initializer_list<Mode> modes) {
  std::array<std::array<int, kLanes>, kValues> indices = {};
  for (int number = 0; number < kLanes * kValues; ++number) {
    int rest = number;
    for (const auto [size, stride] : modes) {
      indices[number / kLanes][number % kLanes] += rest % size * stride;
      rest /= size;
    }
  }
  return indices;
}

constexpr int kM = 16, kN = 8, kK = 16;
constexpr auto kLayoutA = Layout<8>({{4, 32}, {8, 1}, {2, 16}, {2, 8}, {2, 128}});  // m + kM * k
constexpr auto kLayoutB = Layout<4>({{4, 16}, {8, 1}, {2, 8}, {2, 64}});            // n + kN * k
constexpr auto kLayoutC = Layout<4>({{4, 32}, {8, 1}, {2, 16}, {2, 8}});            // m + kM * n

// Into the 32 rows of eight 16-bit elements that the lanes name.
constexpr auto kLoaded = Layout<8>({{32, 2}, {2, 1}, {4, 64}});
constexpr auto kLoadedTransposed = Layout<8>({{4, 16}, {8, 1}, {2, 8}, {4, 64}});

double KeepingBits(double x, int fraction_bits) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(x) & ~uint64_t{0} << (52 - fraction_bits));
}

// Adds a * b to one column of sums. As has been measured on an H100, the terms are lined up with
// the largest and cut 25 bits below it, and their sum is rounded toward zero.
void AddProducts(const double* a, const double* b, double* sums) {
  double terms[kK + 1][kM], largest[kM] = {}, units[kM], inverses[kM], totals[kM] = {};
  for (int k = 0; k < kK; ++k) {
    for (int m = 0; m < kM; ++m) terms[k][m] = a[m + kM * k] * b[kN * k];
  }
  std::copy_n(sums, kM, terms[kK]);
  for (const auto& term : terms) {
    for (int m = 0; m < kM; ++m) largest[m] = std::max(largest[m], std::abs(term[m]));
  }
  for (int m = 0; m < kM; ++m) {
    const bool usual = largest[m] > 0 && largest[m] < INFINITY;
    units[m] = usual ? KeepingBits(largest[m], 0) * 0x1p-25 : 1;
    inverses[m] = 1 / units[m];
  }
  for (const auto& term : terms) {
    for (int m = 0; m < kM; ++m) totals[m] += std::trunc(term[m] * inverses[m]);
  }
  for (int m = 0; m < kM; ++m) sums[m] = KeepingBits(totals[m] * units[m], 23);
}

// mma {d: 4 registers}, {a: 4}, {b: 2}, {c: 4}
template <float kWiden(uint16_t)>
void MultiplyAdd(const Instruction& instruction, Warp& warp, Mask) {
  const auto operand = [&](int i) -> Register& { return warp[instruction.operands[i]]; };
  const auto gather_pairs = [&](int first, const auto& layout, double* matrix) {
    for (size_t value = 0; value < layout.size(); ++value) {
      const Register& pairs = operand(first + value / 2);
      for (int lane = 0; lane < kLanes; ++lane) {
        matrix[layout[value][lane]] = kWiden(pairs[lane] >> value % 2 * 16);
      }
    }
  };
  double a[kM * kK], b[kN * kK], sums[kM * kN];
  gather_pairs(4, kLayoutA, a);
  gather_pairs(8, kLayoutB, b);
  for (int value = 0; value < 4; ++value) {
    const Register& c = operand(10 + value);
    for (int lane = 0; lane < kLanes; ++lane)
      sums[kLayoutC[value][lane]] = FromBits<float>(c[lane]);
  }
  for (int n = 0; n < kN; ++n) AddProducts(a, b + n, sums + kM * n);
  for (int value = 0; value < 4; ++value) {
    Register& d = operand(value);
    for (int lane = 0; lane < kLanes; ++lane) d[lane] = ToBits(float(sums[kLayoutC[value][lane]]));
  }
}

// ldmatrix {4 registers}, [row]
template <const auto& kLayout>
void LoadMatrices(const Instruction& instruction, Warp& warp, Mask) {
  constexpr int kRowBytes = 16;
  uint16_t elements[kLanes * 8];
  warp.ForEach(kAllLanes, [&](int lane) {
    const uint64_t row =
        Aligned(warp[instruction.operands[4]][lane] + instruction.offset, kRowBytes);
    std::copy_n(warp.Reach(Space::kShared, row, kRowBytes, Access::kRead), kRowBytes,
                reinterpret_cast<std::byte*>(elements + 8 * lane));
  });
  for (int i = 0; i < 4; ++i) {
    Register& pairs = warp[instruction.operands[i]];
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t low = elements[kLayout[2 * i][lane]],
                     high = elements[kLayout[2 * i + 1][lane]];
      pairs[lane] = high << 16 | low;
    }
  }
}

}  // namespace

void AddTensorCores(Operations& all) {
  const std::string mma = "mma.sync.aligned.m16n8k16.row.col.f32";
  all[mma + ".f16.f16.f32"] = {MultiplyAdd<FromHalf>, Flow::kWholeWarp};
  all[mma + ".bf16.bf16.f32"] = {MultiplyAdd<FromBFloat16>, Flow::kWholeWarp};
  const std::string ldmatrix = "ldmatrix.sync.aligned.m8n8.x4";
  all[ldmatrix + ".shared.b16"] = {LoadMatrices<kLoaded>, Flow::kWholeWarp};
  all[ldmatrix + ".trans.shared.b16"] = {LoadMatrices<kLoadedTransposed>, Flow::kWholeWarp};
}

}  // namespace ptx
