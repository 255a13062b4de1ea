// check                      prints the instruction sets that this CPU runs
// check CASES FOLDER ISA...  tests their libraries in FOLDER on the cases that `record` wrote
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <set>
#include <utility>

#include "run.h"

namespace jaxops::test {
namespace {

// Both differ from record's, so a result must not depend on them.
constexpr int kThreads = 3;
constexpr char kJunk = 0x6B;

// The gap between neighbouring floats of `dtype` near `value`, at most.
float Spacing(DType dtype, float value) {
  if (dtype == DType::kF16) return std::max(std::abs(value) * 0x1p-10f, 0x1p-24f);
  return std::abs(value) * (dtype == DType::kBF16 ? 0x1p-7f : 0x1p-23f);
}

void RequireSameBits(const Array& actual, const Array& expected) {
  const auto [at, _] =
      std::mismatch(actual.bytes.begin(), actual.bytes.end(), expected.bytes.begin());
  if (at == actual.bytes.end()) return;
  const int64_t index = (at - actual.bytes.begin()) / SizeOf(actual.dtype);
  throw std::runtime_error(actual.name + "[" + std::to_string(index) + "] has other bits");
}

// A NaN's sign and payload vary between architectures, so any NaN matches.
void RequireClose(const Array& actual, const Array& expected, float tolerance) {
  const std::vector<float> got = actual.AsFloats(), wanted = expected.AsFloats();
  float largest = 0;
  for (const float value : wanted) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  for (size_t i = 0; i < got.size(); ++i) {
    const float a = got[i], b = wanted[i];
    if (std::memcmp(&a, &b, sizeof(a)) == 0 || (std::isnan(a) && std::isnan(b))) continue;
    const float allowed = Spacing(actual.dtype, b) + tolerance * largest;
    if (tolerance > 0 && std::isfinite(b) && std::abs(a - b) <= allowed) continue;
    char message[128];
    std::snprintf(message, sizeof(message), "[%zu] is %.9g, not %.9g", i, a, b);
    throw std::runtime_error(actual.name + message);
  }
}

void RequireBaselineResults(const Handlers<Threads>& handlers, const Case& c) {
  const std::vector<Array> results = Run(handlers, c, kThreads, kJunk);
  for (size_t i = 0; i < results.size(); ++i) {
    const Array &actual = results[i], &expected = c.results[i];
    if (actual.bytes == expected.bytes) continue;
    kFloats.Has(actual.dtype) ? RequireClose(actual, expected, c.tolerance)
                              : RequireSameBits(actual, expected);
  }
}

// Spoils each buffer in turn: its dtype, the size of each axis, and a state's aliasing.
void RequireMismatchesRefused(const Handlers<Threads>& handlers, Case c) {
  const auto require_refusal = [&](auto& field, auto wrong) {
    const auto right = std::exchange(field, wrong);
    try {
      Run(handlers, c, 1, kJunk);
    } catch (const std::invalid_argument&) {
      field = right;
      return;
    }
    throw std::runtime_error("it accepts the mismatched " + c.Describe());
  };
  constexpr int64_t kGrowth = 37;  // Too odd to fit another buffer by chance.
  for (std::vector<Array>* arrays : {&c.operands, &c.results}) {
    for (Array& array : *arrays) {
      require_refusal(array.dtype, DType::kF64);
      if (array.aliased != kNone) require_refusal(array.aliased, kNone);
      for (int axis = 0; axis < std::ssize(array.shape); ++axis) {
        int64_t& size = array.shape[axis];
        if (axis != array.free_axis) require_refusal(size, size + kGrowth);
      }
    }
  }
  require_refusal(c.results, std::vector(c.results.begin(), c.results.end() - 1));
}

bool HasEmptyBuffer(const Case& c) {
  const auto empty = [](const Array& array) { return Count(array.shape) == 0; };
  return std::any_of(c.operands.begin(), c.operands.end(), empty) ||
         std::any_of(c.results.begin(), c.results.end(), empty);
}

class Tally {
 public:
  template <typename Name, typename Test>
  void Try(Name name, Test test) {
    try {
      test();
      ++passed_;
    } catch (const std::exception& error) {
      if (++failed_ <= kMaxShown) std::printf("FAILED %s\n  %s\n", name().c_str(), error.what());
    }
  }

  bool Report(const std::string& isa) const {
    std::printf("%s: %d passed, %d failed\n", isa.c_str(), passed_, failed_);
    return passed_ > 0 && failed_ == 0;
  }

 private:
  static constexpr int kMaxShown = 12;
  int passed_ = 0, failed_ = 0;
};

bool Check(const std::vector<Case>& cases, const std::string& folder, const std::string& isa) {
  const Handlers<Threads>& handlers = OpenIsa(folder, isa);
  Tally tally;
  std::map<std::string_view, std::set<std::string>> spoiled;  // Operands, by kernel.
  for (const Case& c : cases) {
    if (!handlers.contains(c.kernel)) continue;
    const auto name = [&] { return c.Describe(); };
    tally.Try(name, [&] { RequireBaselineResults(handlers, c); });
    if (HasEmptyBuffer(c)) continue;
    bool has_new_operand = false;
    for (const Array& operand : c.operands) {
      has_new_operand |= spoiled[c.kernel].insert(operand.name).second;
    }
    if (has_new_operand) tally.Try(name, [&] { RequireMismatchesRefused(handlers, c); });
  }
  for (const auto& entry : handlers) {
    if (entry.first == "unwritten") continue;  // It touches no memory.
    tally.Try(
        [&] { return std::string(entry.first); },
        [&] { Require(spoiled.contains(entry.first), "it has no case in tests/native/cases"); });
  }
  return tally.Report(isa);
}

}  // namespace
}  // namespace jaxops::test

int main(int count, char** arguments) {
  using namespace jaxops;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (count == 1) {
    for (const std::string_view isa : RunnableIsas()) std::puts(std::string(isa).c_str());
    return 0;
  }
  Require(count > 3, "usage: check CASES FOLDER ISA...");
  const std::vector<test::Case> cases = test::Restore(arguments[1]);
  bool passed = true;
  for (int i = 3; i < count; ++i) passed &= test::Check(cases, arguments[2], arguments[i]);
  return !passed;
}
