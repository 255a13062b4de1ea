// The GPU that is not there: its limits, and the kernels that nvcc's objects have registered.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ptx/grid.h"

namespace emulation {

struct Card {
  int capability, multiprocessors;
  int shared_bytes;  // The most for a block, once its kernel has opted in.
};

// One instance of a kernel's template, as compiled for one compute capability.
class Instance {
 public:
  Instance(std::string_view module, std::string symbol);

  std::string name() const;
  int target() const { return target_; }
  const std::string& text();
  // Runs this PTX instead; nothing means the original again. What it runs counts for no coverage.
  void Replace(const std::optional<std::string>& text);
  ptx::Program& program();

  int64_t Instructions();
  std::vector<int> InstructionsRun() const;

  std::optional<int> allowed_dynamic_bytes;  // By cudaFuncSetAttribute.

 private:
  std::string_view module_;
  std::string symbol_, text_;
  int target_;
  std::optional<ptx::Program> original_, replacement_;
};

struct Device {
  Card card = {};
  std::multimap<const void*, Instance> instances;  // By the address of the host's stub.
  ptx::GlobalMemory memory;
  std::optional<std::string> error;  // Since cudaGetLastError was last called.

  void* stream() { return this; }

  // As the driver chooses: the newest that the card can run.
  Instance& InstanceOf(const void* function);
  void AllowDynamicBytes(const void* function, int bytes);
  void Launch(const void* function, const ptx::Grid& grid, void** arguments);
};

Device& TheDevice();

}  // namespace emulation
