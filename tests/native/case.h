// One call of a kernel as plain data. Cases travel in a file, so that those made on this machine,
// with the portable baseline's results, can be checked on an emulated one.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/tensor.h"

namespace jaxops::test {

using Shape = std::vector<int64_t>;

int64_t Count(const Shape& shape);

constexpr int kNone = -1;

struct Array {
  std::string name;
  DType dtype;
  Shape shape;
  std::string bytes;
  int free_axis = kNone;  // Of an operand: the one whose size no other buffer depends on.
  int aliased = kNone;    // Of a result: the operand whose memory it is.

  int64_t ByteCount() const { return Count(shape) * SizeOf(dtype); }
  // For a dtype of kFloats.
  std::vector<float> AsFloats() const;
};

struct Case {
  std::string kernel;
  // How far a float result may be from the baseline's, past its own rounding, as a share of the
  // array's largest. At 0 the bits must be equal.
  double tolerance;
  std::map<std::string, int64_t> ints;
  std::map<std::string, double> floats;
  std::map<std::string, std::string> strings;
  std::vector<Array> operands, results;

  std::string Describe() const;
};

void Save(std::vector<Case> cases, const std::string& path);
std::vector<Case> Restore(const std::string& path);

}  // namespace jaxops::test
