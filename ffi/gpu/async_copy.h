// Copies from global to shared memory that take no registers while they are in flight.
#pragma once

#include "gpu/collectives.h"

namespace jaxops::gpu {

// A whole warp calls this. The shuffle changes nothing, but it keeps the address in a register,
// where the assembler would work it out again for every copy.
__device__ inline uint32_t SharedAddress(const void* pointer) {
  return Shuffle(uint32_t(__cvta_generic_to_shared(pointer)), Lane());
}

// Fills 16 aligned bytes: `size` of them from memory, and the rest with zeros.
__device__ inline void CopyAsync(uint32_t to, const void* from, int size = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size)
               : "memory");
}

// Ends a batch of this thread's copies.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's batches but the last kPending.
template <int kPending>
__device__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jaxops::gpu
