// Replaces the allocator of the kernels' scratch memory with one whose blocks end at an
// inaccessible page. Unlike a sanitizer, it watches the machine code that is shipped.
#if !defined(__SANITIZE_ADDRESS__)
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

#include "common/tensor.h"

namespace {

constexpr uintptr_t kArenaBytes = uintptr_t{16} << 30;  // Of addresses, which are never reused.
uintptr_t arena = 0;

// A block's pages start with their size, and the block is less than a page after it.
constexpr int64_t kHeaderBytes = 64;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void __libc_free(void*);

void* aligned_alloc(size_t, size_t bytes) noexcept {
  static std::atomic<uintptr_t> next = arena = reinterpret_cast<uintptr_t>(
      mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  const int64_t page = getpagesize(), room = jaxops::RoundUp(bytes + kHeaderBytes, page);
  const uintptr_t start = next.fetch_add(room + page);
  int64_t* const header = reinterpret_cast<int64_t*>(start);
  if (start + room >= arena + kArenaBytes || mprotect(header, room, PROT_READ | PROT_WRITE)) {
    return nullptr;
  }
  *header = room;
  return reinterpret_cast<void*>(start + room - bytes);
}

void free(void* block) noexcept {
  const uintptr_t address = reinterpret_cast<uintptr_t>(block);
  if (!arena || address - arena >= kArenaBytes) return __libc_free(block);
  const uintptr_t page = getpagesize();
  int64_t* const header = reinterpret_cast<int64_t*>((address - kHeaderBytes) / page * page);
  mmap(header, *header, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}
}
#pragma GCC visibility pop
#endif
