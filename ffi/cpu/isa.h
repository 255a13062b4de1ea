// The kernels are built once per instruction set, each into a library of its own that is opened
// only on a CPU that runs it. So no inline function or initialiser can leak from one to another.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/registry.h"
#include "cpu/threads.h"

namespace jaxops {

struct Isa {
  std::string_view name;
  Handlers<Threads> handlers;
};

// Whether any library but the portable one is written for this architecture.
bool IsKnownArchitecture();

// The instruction sets that this CPU runs, each after those that it extends.
std::vector<std::string_view> RunnableIsas();

// The kernels of one library in `folder`. One that extends another holds only some.
const Handlers<Threads>& OpenIsa(const std::string& folder, std::string_view name);

// Opens the libraries in `folder` that this CPU runs, the fastest first.
std::vector<Isa> LoadIsas(const std::string& folder);

}  // namespace jaxops
