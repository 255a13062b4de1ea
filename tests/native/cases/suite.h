// Makes seeded cases. C++ evaluates a call's arguments in any order, so a call holds at most one
// random choice, or the cases would differ between machines.
#pragma once

#include <functional>
#include <limits>
#include <random>

#include "run.h"

namespace jaxops::test {

using enum DType;

constexpr DType kFloatTypes[] = {kF32, kBF16, kF16};
// Around every vector length and its small multiples.
constexpr int64_t kAwkwardSizes[] = {0,  1,  2,  3,  4,  5,  7,  8,  9,  15,  16,
                                     17, 31, 32, 33, 47, 63, 64, 65, 96, 129, 257};
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Tolerances: the same bits, or float32 arithmetic in another order and with fused multiply-adds.
constexpr double kExact = 0, kRounding = 1e-5;

// Adds buffers and attributes to one case. The standard distributions vary between libraries, so
// it uses only the generator's bits.
class Builder {
 public:
  Builder(Case& c, uint64_t seed) : case_(c), bits_(seed) {}

  int64_t Between(int64_t low, int64_t high) { return low + bits_() % (high - low + 1); }
  bool OneIn(int64_t count) { return Between(1, count) == 1; }
  float Uniform(float low, float high) { return low + (high - low) * (bits_() >> 40) * 0x1p-24f; }
  float Normal();  // Roughly.
  template <typename T, int kCount>
  T Pick(const T (&choices)[kCount]) {
    return choices[Between(0, kCount - 1)];
  }
  DType FloatType() { return Pick(kFloatTypes); }
  // Mostly within [0, limit], and sometimes far outside.
  int32_t Wild(int32_t limit) {
    return OneIn(5) ? Pick({-1, limit + 1, INT32_MIN, INT32_MAX}) : Between(0, limit);
  }
  // 0 to count - 1, in random order.
  std::vector<int32_t> Shuffled(int64_t count);

  // Operands. The reference lasts until the next is added.
  Array& Input(const std::string& name, DType dtype, const Shape& shape, std::string bytes);
  Array& Floats(const std::string& name, DType dtype, const Shape& shape,
                const std::function<float()>& value);
  Array& Normals(const std::string& name, DType dtype, const Shape& shape, float scale = 1);
  Array& Ints(const std::string& name, const Shape& shape, const std::function<int32_t()>& value);
  Array& Bools(const std::string& name, const Shape& shape);  // Three in four are true.
  Array& RandomBits(const std::string& name, DType dtype, const Shape& shape);

  const std::vector<Array>& operands() const { return case_.operands; }

  // Starts a backward pass: the operands and attributes of `forward`, and its results as operands.
  void Follow(const Case& forward);

  void Output(const std::string& name, DType dtype, const Shape& shape);
  void AliasedOutput(const std::string& operand);

  int64_t SetInt(const std::string& name, int64_t value) { return case_.ints[name] = value; }
  void SetFloat(const std::string& name, double value) { case_.floats[name] = value; }
  void SetString(const std::string& name, const std::string& value) { case_.strings[name] = value; }

 private:
  Case& case_;
  std::mt19937_64 bits_;
};

class Suite {
 public:
  explicit Suite(const Handlers<Threads>& baseline) : baseline_(baseline) {}

  // Builds a case and keeps it, with the baseline's results.
  void Add(const std::string& kernel, double tolerance, const std::function<void(Builder&)>& build);
  // The same, but only returns it.
  Case Make(const std::string& kernel, const std::function<void(Builder&)>& build);

  const std::vector<Case>& cases() const { return cases_; }

 private:
  const Handlers<Threads>& baseline_;
  std::vector<Case> cases_;
  std::map<std::string, uint64_t>
      seeds_;  // By kernel, so new cases leave the other kernels' alone.
};

void AddElementwiseCases(Suite& suite);
void AddWeightCases(Suite& suite);
void AddAttentionCases(Suite& suite);
void AddSelectionCases(Suite& suite);
void AddMambaCases(Suite& suite);

}  // namespace jaxops::test
