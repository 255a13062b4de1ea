#include "common/call.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

namespace jaxops {
namespace {

[[noreturn]] void Fail(std::string_view name, std::string_view problem) {
  throw std::invalid_argument(std::string(name) + " " + std::string(problem));
}

std::string Describe(const int64_t* dims, size_t rank) {
  std::string text;
  for (size_t i = 0; i < rank; ++i) {
    text += (i ? ", " : "") + (dims[i] == kAny ? "any" : std::to_string(dims[i]));
  }
  return "[" + text + "]";
}

std::vector<std::string_view> Split(std::string_view list) {
  std::vector<std::string_view> names;
  for (size_t start = 0, end = 0; start < list.size(); start = end + 1) {
    end = std::min(list.find(',', start), list.size());
    names.push_back(list.substr(start, end - start));
  }
  return names;
}

int64_t Product(const int64_t* dims, int rank) {
  int64_t product = 1;
  for (int i = 0; i < rank; ++i) product *= dims[i];
  return product;
}

// Checks everything but the leading dimensions.
Tensor View(std::string_view name, const Buffer& buffer, DTypes dtypes, CoreView core) {
  if (!dtypes.Has(buffer.dtype)) Fail(name, "has a dtype that this kernel does not take");
  const int rank = core.size();
  const int64_t* dims = buffer.dims + std::max(buffer.rank - rank, 0);
  const auto matches = [](int64_t wanted, int64_t size) {
    return wanted == kAny || wanted == size;
  };
  if (buffer.rank < rank || !std::equal(core.begin(), core.end(), dims, matches)) {
    Fail(name, "must end in " + Describe(core.data(), rank) + ", got " +
                   Describe(buffer.dims, buffer.rank));
  }
  Tensor tensor;
  tensor.present = true;
  tensor.dtype = buffer.dtype;
  tensor.data = static_cast<char*>(buffer.data);
  std::copy_n(dims, rank, tensor.dims);
  tensor.rank = rank;
  tensor.row_size = Product(dims, rank);
  return tensor;
}

}  // namespace

Call::Call(const Buffers& inputs, const Buffers& outputs, const Attributes& attributes)
    : inputs_(inputs), outputs_(outputs), attributes_(attributes) {
  const std::string_view names = attributes.String("operands");
  Require(std::count(names.begin(), names.end(), ',') + !names.empty() == inputs.count,
          "the operands do not match their names in number");
  auto start = names.begin();
  for (int i = 0; i < inputs.count; ++i) {
    const auto end = std::find(start, names.end(), ',');
    names_[i] = {start, end};
    start = end + (end != names.end());
  }
}

int Call::Find(std::string_view name) const {
  for (int i = 0; i < inputs_.count; ++i) {
    if (names_[i] == name) return i;
  }
  return -1;
}

const Buffer& Call::Named(std::string_view name) const {
  const int index = Find(name);
  if (index < 0) Fail(name, "is missing");
  return inputs_.items[index];
}

const Buffer& Call::NextOutput() {
  Require(outputs_taken_ < outputs_.count, "a result is missing");
  return outputs_.items[outputs_taken_++];
}

Tensor Call::PerRow(std::string_view name, const Buffer& buffer, DTypes dtypes, CoreView core) {
  const Tensor tensor = View(name, buffer, dtypes, core);
  const int rank = buffer.rank - core.size();
  if (row_rank_ < 0) {
    row_dims_ = buffer.dims;
    row_rank_ = rank;
    rows_ = Product(buffer.dims, rank);
  }
  if (!std::equal(row_dims_, row_dims_ + row_rank_, buffer.dims, buffer.dims + rank)) {
    Fail(name, "must have the rows " + Describe(row_dims_, row_rank_) + ", got " +
                   Describe(buffer.dims, rank));
  }
  return tensor;
}

Tensor Call::Input(std::string_view name, DTypes dtypes, Core core) {
  return PerRow(name, Named(name), dtypes, core);
}

Tensor Call::Shared(std::string_view name, DTypes dtypes, Core core) {
  const Buffer& buffer = Named(name);
  Tensor tensor = View(name, buffer, dtypes, core);
  const int rank = buffer.rank - core.size();
  if (rank > row_rank_) Fail(name, "has more leading dimensions than the rows");
  RowMap& map = tensor.map;
  map.per_row = false;
  int64_t period = 1;
  bool in_term = false;
  for (int i = 1; i <= rank; ++i) {
    const int64_t size = buffer.dims[rank - i], rows = row_dims_[row_rank_ - i];
    if (size != rows && size != 1) Fail(name, "does not broadcast to the rows");
    if (rows == 1) continue;
    if (size == rows && !in_term) {
      if (map.terms == RowMap::kMaxTerms) Fail(name, "is broadcast in too many places");
      map.period[map.terms] = period;
      map.size[map.terms++] = 1;
    }
    in_term = size == rows;
    if (in_term) map.size[map.terms - 1] *= size;
    period *= rows;
  }
  return tensor;
}

Tensor Call::OptionalInput(std::string_view name, DTypes dtypes, Core core) {
  return Has(name) ? Input(name, dtypes, core) : Tensor();
}

Tensor Call::OptionalShared(std::string_view name, DTypes dtypes, Core core) {
  return Has(name) ? Shared(name, dtypes, core) : Tensor();
}

Tensor Call::Output(DTypes dtypes, Core core) {
  return PerRow("a result", NextOutput(), dtypes, core);
}

Tensor Call::AliasedOutput(const Tensor& input) {
  const Buffer& buffer = NextOutput();
  const int64_t size = Product(buffer.dims, buffer.rank);
  Require(buffer.dtype == input.dtype && size == rows_ * input.row_size,
          "a state's result must be like its operand");
  Tensor result = input;
  result.data = static_cast<char*>(buffer.data);
  if (size == 0 || result.data == input.data) return result;
  const int64_t bytes = size * SizeOf(input.dtype);
  Require(copier_.copy && std::abs(intptr_t(result.data) - intptr_t(input.data)) >= bytes,
          "a state's result must alias its operand");
  copier_.copy(copier_.queue, result.data, input.data, bytes);
  return result;
}

Tensor Call::Gradient(std::string_view name, const Tensor& operand) {
  const std::vector<std::string_view> wanted = Split(attributes_.String("wanted"));
  const int index = std::find(wanted.begin(), wanted.end(), name) - wanted.begin();
  if (index == std::ssize(wanted) || !operand) return {};
  Require(index < outputs_.count, "a gradient is missing");
  const DTypes dtypes = operand.map.per_row ? operand.dtype : operand.dtype | DType::kF32;
  return PerRow("a gradient", outputs_.items[index], dtypes, CoreView(operand.dims, operand.rank));
}

void* Call::Scratch(int64_t bytes) {
  const Buffer& buffer = NextOutput();
  Require(buffer.dtype == DType::kU8 && buffer.rank == 1, "the scratch must be a vector of bytes");
  Require(buffer.dims[0] >= bytes, "the scratch buffer is too small");
  return buffer.data;
}

}  // namespace jaxops
