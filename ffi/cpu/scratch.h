// Working memory for a scope. Each thread keeps its blocks between calls, since fresh pages cost
// more than most kernels do.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "common/tensor.h"
#include "cpu/huge_pages.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace jaxops {

class ScratchStack {
 public:
  static ScratchStack& OfThisThread() {
    thread_local ScratchStack stack;
    return stack;
  }

  void* Push(int64_t bytes) {
    if (depth_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[depth_];
    if (block.bytes <= bytes) {
      const int64_t capacity = RoundUp(bytes + 1, kAlignment);
      block = {};
      block.memory.reset(std::aligned_alloc(kAlignment, capacity));
      if (!block.memory) throw std::bad_alloc();
      PreferHugePages(block.memory.get(), capacity);
      block.bytes = capacity;
    }
    ++depth_;
#if defined(__SANITIZE_ADDRESS__)  // It must see the end of this use, not that of the block.
    ASAN_POISON_MEMORY_REGION(block.memory.get(), block.bytes);
    ASAN_UNPOISON_MEMORY_REGION(block.memory.get(), bytes);
    std::memset(block.memory.get(), 0xFF, bytes);  // NaN, should a kernel read before it writes.
#endif
    return block.memory.get();
  }

  void Pop() {
    Block& block = blocks_[--depth_];
    if (block.bytes > kMaxKeptBytes) block = {};
  }

 private:
  static constexpr int64_t kAlignment = 64;
  static constexpr int64_t kMaxKeptBytes = 32 << 20;

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  struct Block {
    std::unique_ptr<void, Free> memory;
    int64_t bytes = 0;
  };

  std::vector<Block> blocks_;
  size_t depth_ = 0;
};

// `count` uninitialised elements, aligned for any vector. Make it a local variable.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(static_cast<T*>(stack_.Push(count * sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { stack_.Pop(); }

  T* data() const { return data_; }
  operator T*() const { return data_; }

 private:
  ScratchStack& stack_ = ScratchStack::OfThisThread();
  T* const data_;
};

}  // namespace jaxops
