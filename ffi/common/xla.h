// Turns XLA's call frame into a Call. Only each module's entry file includes XLA's headers.
#pragma once

#include <exception>
#include <string>

#include "common/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;

class XlaAttributes final : public Attributes {
 public:
  // Weights pass through the cache between two uses of a call, so all that XLA keeps of it is cold.
  // A search would wait for one name after another.
  explicit XlaAttributes(ffi::Dictionary dictionary) : dictionary_(dictionary) {
    for (const std::string_view name : dictionary) __builtin_prefetch(name.data());
  }

  bool Has(std::string_view name) const override { return dictionary_.contains(name); }
  int64_t Int(std::string_view name) const override { return Get<int64_t>(name); }
  double Float(std::string_view name) const override { return Get<double>(name); }
  std::string_view String(std::string_view name) const override {
    return Get<std::string_view>(name);
  }

 private:
  template <typename T>
  T Get(std::string_view name) const {
    const auto value = dictionary_.get<T>(name);
    if (value.has_value()) return *value;
    throw std::invalid_argument("attribute " + std::string(name) + " is missing or mistyped");
  }

  ffi::Dictionary dictionary_;
};

inline DType FromXla(ffi::DataType dtype) {
  switch (dtype) {
    case ffi::PRED:
      return DType::kBool;
    case ffi::S8:
      return DType::kS8;
    case ffi::S16:
      return DType::kS16;
    case ffi::S32:
      return DType::kS32;
    case ffi::S64:
      return DType::kS64;
    case ffi::U8:
      return DType::kU8;
    case ffi::U16:
      return DType::kU16;
    case ffi::U32:
      return DType::kU32;
    case ffi::U64:
      return DType::kU64;
    case ffi::F8E4M3FN:
      return DType::kF8E4M3;
    case ffi::F16:
      return DType::kF16;
    case ffi::BF16:
      return DType::kBF16;
    case ffi::F32:
      return DType::kF32;
    case ffi::F64:
      return DType::kF64;
    default:
      return DType::kOther;
  }
}

inline void Append(const ffi::AnyBuffer& buffer, Buffers& buffers) {
  Require(buffers.count < Buffers::kMax, "there are too many buffers");
  __builtin_prefetch(buffer.dimensions().begin());
  buffers.items[buffers.count++] = {buffer.untyped_data(), FromXla(buffer.element_type()),
                                    static_cast<int>(buffer.dimensions().size()),
                                    buffer.dimensions().begin()};
}

// Calls `run(kernel name, inputs, outputs, attributes)`, and reports what it throws as an XLA
// error.
template <typename Run>
ffi::Error ServeBuffers(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                        ffi::Dictionary dictionary, Run run) {
  std::string_view kernel;
  try {
    const XlaAttributes attributes(dictionary);
    kernel = attributes.String("kernel");
    Buffers inputs, outputs;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const auto buffer = arguments.get<ffi::AnyBuffer>(i);
      if (buffer.has_error()) return buffer.error();
      Append(*buffer, inputs);
    }
    for (size_t i = 0; i < results.size(); ++i) {
      auto buffer = results.get<ffi::AnyBuffer>(i);
      if (buffer.has_error()) return buffer.error();
      Append(**buffer, outputs);
    }
    run(kernel, inputs, outputs, attributes);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument("jaxops " + std::string(kernel) + ": " + error.what());
  }
}

// The same, for `run(kernel name, call)`.
template <typename Run>
ffi::Error Serve(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 ffi::Dictionary dictionary, Run run) {
  return ServeBuffers(arguments, results, dictionary, [&](std::string_view kernel, auto&... parts) {
    Call call(parts...);
    run(kernel, call);
  });
}

}  // namespace jaxops
