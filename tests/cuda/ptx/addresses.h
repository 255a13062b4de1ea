// The addresses that kernels see. Each array has a slot far from every other, so an index that
// runs off one never lands in the next, and the host cannot read through a device pointer.
#pragma once

#include <cstdint>

namespace ptx {

// Global memory. Slot 0 holds null pointers.
constexpr int kGlobalSlotShift = 44;
constexpr int kParameterSlot = 1, kFirstBufferSlot = 2;

// A shared address is [rank + 1 or 0 for this block | slot | offset], and a generic one adds a
// flag.
constexpr int kSharedSlotShift = 18, kRankShift = 24;
constexpr int kSharedSlots = 1 << (kRankShift - kSharedSlotShift);
constexpr uint64_t kInBlock = (1 << kRankShift) - 1;
constexpr uint64_t kSharedWindow = uint64_t{1} << 60;

// No array is better aligned than it was promised to be.
constexpr uint64_t GlobalAddress(uint64_t slot) { return (slot << kGlobalSlotShift) + 16; }
constexpr uint64_t SharedAddress(uint64_t slot, int alignment) {
  return (slot << kSharedSlotShift) + alignment;
}

}  // namespace ptx
