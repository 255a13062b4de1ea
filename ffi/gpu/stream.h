// What the module and the handlers share. It needs no GPU compiler.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace jaxops::gpu {

// XLA's stream for this call. Handlers launch on it and do nothing else, so a graph can capture
// them.
struct Stream {
  void* handle;
  bool rehearsal = false;  // Nothing is launched: the run only measures its scratch.
};

// Python sizes a kernel's scratch by asking the code that will use it, with the call's dimensions.
using Sizes = std::map<std::string, int64_t>;
using ScratchRule = int64_t (*)(const Sizes&);

inline std::map<std::string_view, ScratchRule>& ScratchRules() {
  static std::map<std::string_view, ScratchRule> rules;
  return rules;
}

#define JAXOPS_SCRATCH(name, rule)                    \
  [[maybe_unused]] const bool k##rule##IsRegistered = \
      ::jaxops::gpu::ScratchRules().emplace(name, rule).second

}  // namespace jaxops::gpu
