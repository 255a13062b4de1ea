// One call of a kernel. A handler gets at a buffer only by saying what it must look like, so no
// buffer goes unchecked. Nothing here depends on XLA.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string_view>

#include "common/tensor.h"

namespace jaxops {

struct Buffer {
  void* data;
  DType dtype;
  int rank;
  const int64_t* dims;
};

struct Buffers {
  static constexpr int kMax = 32;
  Buffer items[kMax];
  int count = 0;
};

// Each throws if the attribute is absent or of another type.
class Attributes {
 public:
  virtual bool Has(std::string_view name) const = 0;
  virtual int64_t Int(std::string_view name) const = 0;
  virtual double Float(std::string_view name) const = 0;
  virtual std::string_view String(std::string_view name) const = 0;

 protected:
  ~Attributes() = default;
};

// In a core's expected shape, a dimension of any size.
constexpr int64_t kAny = -1;
using Core = std::initializer_list<int64_t>;
using CoreView = std::span<const int64_t>;

// The thrown message reaches Python as an XLA error.
inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Copies between two buffers, ahead of whatever is given to `queue` next.
struct Copier {
  void (*copy)(void* queue, void* to, const void* from, int64_t bytes) = nullptr;
  void* queue = nullptr;
};

class Call {
 public:
  // The attribute "operands" names the inputs: "x,weight".
  Call(const Buffers& inputs, const Buffers& outputs, const Attributes& attributes);

  const Attributes& attributes() const { return attributes_; }
  bool Has(std::string_view name) const { return Find(name) >= 0; }

  // The product of the leading dimensions, which the first call of Input fixes.
  int64_t rows() const { return rows_; }

  // An operand with every row dimension.
  Tensor Input(std::string_view name, DTypes dtypes, Core core);
  // An operand whose leading dimensions, if it has any, broadcast to the rows.
  Tensor Shared(std::string_view name, DTypes dtypes, Core core);
  // The same two, for operands that may be absent; the tensor is then false.
  Tensor OptionalInput(std::string_view name, DTypes dtypes, Core core);
  Tensor OptionalShared(std::string_view name, DTypes dtypes, Core core);

  // Without one, an aliased result must be at its operand's address.
  void set_copier(Copier copier) { copier_ = copier; }

  // The next result.
  Tensor Output(DTypes dtypes, Core core);
  // The next result, which holds the values of `input`, and is to be updated in its place.
  [[nodiscard]] Tensor AliasedOutput(const Tensor& input);
  // In a backward kernel, each row's gradient of this operand: in its dtype or, where it is a term
  // of a sum over rows, in float32. It is false unless the attribute "wanted" lists the name.
  Tensor Gradient(std::string_view name, const Tensor& operand);
  // The next result, as working memory of at least this size.
  void* Scratch(int64_t bytes);

 private:
  int Find(std::string_view name) const;
  const Buffer& Named(std::string_view name) const;
  const Buffer& NextOutput();
  Tensor PerRow(std::string_view name, const Buffer& buffer, DTypes dtypes, CoreView core);

  const Buffers& inputs_;
  const Buffers& outputs_;
  const Attributes& attributes_;
  std::string_view names_[Buffers::kMax];
  Copier copier_;
  int outputs_taken_ = 0;
  const int64_t* row_dims_ = nullptr;
  int row_rank_ = -1;
  int64_t rows_ = 0;
};

}  // namespace jaxops
