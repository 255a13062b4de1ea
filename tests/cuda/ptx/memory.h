// Memory that checks every access.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "ptx/addresses.h"
#include "ptx/history.h"
#include "ptx/program.h"

namespace ptx {

// A buffer or a variable. A slot without one has an array of no bytes.
struct Array {
  std::string name = "every array";
  uint64_t address = 0;
  int64_t bytes = 0;
  std::byte* data = nullptr;
  bool writable = false;
  History history;  // Only of those that are writable.

  // The offset of a range that must lie inside.
  int64_t Offset(uint64_t at, int64_t size) const {
    const int64_t offset = at - address;
    if (offset < 0 || offset + size > bytes) FailOutside(offset);
    return offset;
  }
  [[noreturn]] void FailOutside(int64_t offset) const;
};

// The buffers of one call of a handler, and the parameters of the launch that is running.
class GlobalMemory {
 public:
  enum class Use { kOperand, kResult, kUpdatedInPlace };

  // Gives the buffer its address on the device.
  void* Map(std::string name, void* data, int64_t bytes, Use use);
  void SetParameters(std::vector<std::byte>& parameters);

  Array& At(uint64_t address) {
    const uint64_t slot = address >> kGlobalSlotShift;
    return arrays_[slot < arrays_.size() ? slot : 0];
  }

  // The host's part: what the stream does between launches, and the check after the last.
  void Fill(void* to, int byte, int64_t bytes);
  void Copy(void* to, const void* from, int64_t bytes);
  void RequireWritten(const void* buffer);

  Time clock = kBeforeAnyLaunch;

 private:
  std::byte* HostWrite(void* to, int64_t bytes);

  std::vector<Array> arrays_{kFirstBufferSlot};
};

// The shared variables of one block.
class SharedMemory {
 public:
  SharedMemory(const Program& program, int64_t dynamic_bytes);

  // For the next block.
  void Forget();

  Array& At(uint64_t address) {
    const uint64_t slot = address >> kSharedSlotShift;
    return arrays_[slot < arrays_.size() ? slot : 0];
  }

 private:
  std::vector<Array> arrays_;
  std::vector<std::vector<std::byte>> contents_;
};

}  // namespace ptx
