// Lets the tasks of a loop add to one sum in a fixed order, so its bits do not depend on timing.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace jaxops {

// Tasks that all pass along a sum's parts in ascending order. Each stays behind those that joined
// the queue before it, so they overlap as in a pipeline.
struct Queue {
  explicit Queue(int64_t places) : progress(places) {}

  std::atomic<int64_t> joined = 0;
  std::vector<std::atomic<int64_t>> progress;  // The first part that each may still write.
};

// The next place in a queue, which says what the task is to do. Those ahead have all started.
class Turn {
 public:
  explicit Turn(Queue& queue) : queue_(queue), place_(queue.joined++) {}
  Turn(const Turn&) = delete;
  ~Turn() { Reach(INT64_MAX); }

  int64_t place() const { return place_; }

  // Leaves the parts before this one to later tasks.
  void Reach(int64_t part) const { queue_.progress[place_].store(part, std::memory_order_release); }

  // Returns when this task may write the part.
  void Await(int64_t part) const {
    Reach(part);
    for (int64_t i = 0; i < place_; ++i) {
      while (queue_.progress[i].load(std::memory_order_acquire) <= part) std::this_thread::yield();
    }
  }

 private:
  Queue& queue_;
  const int64_t place_;
};

}  // namespace jaxops
