// The parallel loops of the CPU kernels. Which thread runs what depends on timing, so an item's
// result must not depend on the range that it falls in.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace jaxops {

// Memory that a later streaming loop will probably read from end to end. It is only prefetched, so
// it need not exist any more.
struct Upcoming {
  uintptr_t address = 0;
  int64_t bytes = 0;
};

struct Loop {
  int64_t count;
  int64_t grain;    // Every range but the last is a multiple of this.
  bool long_first;  // Ranges start long and shrink, which suits streaming through memory.
  void (*body)(const void* context, int64_t begin, int64_t end);
  const void* context;
  Upcoming upcoming = {};
};

class Threads {
 public:
  // A range of fewer elementary steps (a few cycles per vector of them) is not worth handing over.
  static constexpr int64_t kMinRangeWork = 1 << 13;

  // The pool lives in the module, and every instruction set's library reaches it through `run`.
  Threads(int count, void (*run)(const Loop&, int threads)) : count_(count), run_(run) {}

  int count() const { return count_; }

  // Calls `body(begin, end)` over [0, count), for items of about `work` elementary steps each.
  // Afterwards, idle workers fetch the start of their parts of `upcoming`.
  template <typename Body>
  void ForRanges(int64_t count, int64_t work, const Body& body, Upcoming upcoming = {}) const {
    const int64_t grain = std::max<int64_t>(kMinRangeWork / std::max<int64_t>(work, 1), 1);
    // Each thread costs the caller as much to hire, and saves less time than the one before it.
    const double worth = std::sqrt(double(count) * std::max<int64_t>(work, 1) / kHiringWork);
    Run(count, grain, true, std::clamp<double>(worth, 1, count_), body, upcoming);
  }

  // Calls `body(task)` for tasks that are large or uneven, starting them roughly in order.
  template <typename Body>
  void ForEach(int64_t count, const Body& body) const {
    Run(count, 1, false, count_, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) body(task);
    });
  }

 private:
  static constexpr int64_t kHiringWork = 1 << 10;

  template <typename Body>
  void Run(int64_t count, int64_t grain, bool long_first, int threads, const Body& body,
           Upcoming upcoming = {}) const {
    const auto call = [](const void* context, int64_t begin, int64_t end) {
      (*static_cast<const Body*>(context))(begin, end);
    };
    if (count > 0) run_({count, grain, long_first, call, &body, upcoming}, threads);
  }

  int count_;
  void (*run_)(const Loop&, int threads);
};

}  // namespace jaxops
