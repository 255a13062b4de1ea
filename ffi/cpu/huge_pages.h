#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace jaxops {

// For memory that is about to be written whole. malloc maps a large block afresh for each use, and
// faulting it in 4 KB at a time can take longer than a kernel does. NumPy asks the same.
inline void PreferHugePages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kLeastBytes = 3 << 20, kLargestBasePage = 64 << 10;
  if (bytes < kLeastBytes) return;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(memory) % kLargestBasePage;
  const int64_t whole = (bytes - skipped) / kLargestBasePage * kLargestBasePage;
  madvise(static_cast<char*>(memory) + skipped, whole, MADV_HUGEPAGE);  // Only advice: it may fail.
#endif
}

}  // namespace jaxops
