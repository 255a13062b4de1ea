#include "cases/suite.h"

#include <algorithm>

#include "cpu/simd/convert.h"

namespace jaxops::test {

float Builder::Normal() {
  float sum = 0;
  for (int i = 0; i < 3; ++i) sum += Uniform(-1, 1);
  return sum;
}

std::vector<int32_t> Builder::Shuffled(int64_t count) {
  std::vector<int32_t> order;
  for (int32_t i = 0; i < count; ++i) order.insert(order.begin() + Between(0, i), i);
  return order;
}

Array& Builder::Input(const std::string& name, DType dtype, const Shape& shape, std::string bytes) {
  return case_.operands.emplace_back(Array{name, dtype, shape, std::move(bytes)});
}

Array& Builder::Floats(const std::string& name, DType dtype, const Shape& shape,
                       const std::function<float()>& value) {
  std::vector<float> values(Count(shape));
  std::generate(values.begin(), values.end(), value);
  std::string bytes(values.size() * SizeOf(dtype), 0);
  Narrow(values.data(), values.size(), dtype, bytes.data());
  return Input(name, dtype, shape, bytes);
}

Array& Builder::Normals(const std::string& name, DType dtype, const Shape& shape, float scale) {
  return Floats(name, dtype, shape, [&] { return scale * Normal(); });
}

Array& Builder::Ints(const std::string& name, const Shape& shape,
                     const std::function<int32_t()>& value) {
  std::string bytes(Count(shape) * sizeof(int32_t), 0);
  for (size_t i = 0; i < bytes.size(); i += sizeof(int32_t)) StoreBits(value(), &bytes[i]);
  return Input(name, kS32, shape, bytes);
}

Array& Builder::Bools(const std::string& name, const Shape& shape) {
  Array& array = RandomBits(name, kBool, shape);
  for (char& byte : array.bytes) byte = (byte & 3) != 0;
  return array;
}

Array& Builder::RandomBits(const std::string& name, DType dtype, const Shape& shape) {
  std::string bytes(Count(shape) * SizeOf(dtype), 0);
  for (char& byte : bytes) byte = bits_();
  return Input(name, dtype, shape, bytes);
}

void Builder::Follow(const Case& forward) {
  case_.ints = forward.ints;
  case_.floats = forward.floats;
  case_.operands = forward.operands;
  for (size_t i = 0; i < forward.results.size(); ++i) {
    const Array& result = forward.results[i];
    Input("result" + std::to_string(i), result.dtype, result.shape, result.bytes);
  }
}

void Builder::Output(const std::string& name, DType dtype, const Shape& shape) {
  case_.results.push_back({name, dtype, shape, ""});
}

void Builder::AliasedOutput(const std::string& operand) {
  int index = 0;
  while (case_.operands.at(index).name != operand) ++index;
  Output(operand, case_.operands[index].dtype, case_.operands[index].shape);
  case_.results.back().aliased = index;
}

Case Suite::Make(const std::string& kernel, const std::function<void(Builder&)>& build) {
  Case c = {};
  c.kernel = kernel;
  Builder builder(c, ++seeds_[kernel]);
  build(builder);
  try {
    c.results = Run(baseline_, c, /*threads=*/1, /*junk=*/0x55);
  } catch (const std::exception& error) {
    throw std::runtime_error(c.Describe() + ": " + error.what());
  }
  return c;
}

void Suite::Add(const std::string& kernel, double tolerance,
                const std::function<void(Builder&)>& build) {
  cases_.push_back(Make(kernel, build));
  cases_.back().tolerance = tolerance;
}

}  // namespace jaxops::test
