// What a Python module offers of the handlers that it was linked with.
#pragma once

#include <vector>

#include "common/registry.h"
#include "gpu/stream.h"

namespace jaxops::gpu {

inline std::vector<std::string_view> KernelNames() {
  std::vector<std::string_view> names;
  for (const auto& [name, handler] : Registry<Stream>()) names.push_back(name);
  return names;
}

inline int64_t ScratchBytesOf(std::string_view kernel, const Sizes& sizes) {
  return ScratchRules().at(kernel)(sizes);
}

inline void RunHandler(std::string_view kernel, Call& call, void* queue) {
  const auto handler = Registry<Stream>().find(kernel);
  Require(handler != Registry<Stream>().end(), "there is no such kernel");
  Stream stream{queue};
  handler->second(call, stream);
}

}  // namespace jaxops::gpu
