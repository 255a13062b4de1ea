// Lets the tasks of a loop add to one sum in a fixed order, so its bits do not depend on timing.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace jaxops {

// A task's place in a line of tasks, which all pass along the sum's parts in ascending order. Each
// stays behind those that were handed out before it, so they overlap as in a pipeline.
class Turn {
 public:
  using Progress = std::atomic<int64_t>;  // The first part that a task may still write; at first 0.

  Turn(Progress* line, int64_t place) : line_(line), place_(place) {}
  Turn(const Turn&) = delete;
  ~Turn() { Reach(INT64_MAX); }

  // Leaves the parts before this one to later tasks.
  void Reach(int64_t part) const { line_[place_].store(part, std::memory_order_release); }

  // Returns when this task may write the part.
  void Await(int64_t part) const {
    Reach(part);
    for (int64_t i = 0; i < place_; ++i) {
      while (line_[i].load(std::memory_order_acquire) <= part) std::this_thread::yield();
    }
  }

 private:
  Progress* const line_;
  const int64_t place_;
};

}  // namespace jaxops
