// Loads the parallel loop from several callers at once, for ThreadSanitizer. The bodies use plain
// memory, so any ordering that the pool fails to give shows as a race.
#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace jaxops {
namespace {

constexpr int kCallers = 4, kRounds = 150;

bool VisitsEachItemOnce(const Threads& threads, int64_t count) {
  std::vector<int> visits(count);
  threads.ForRanges(count, Threads::kMinRangeWork / 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++visits[i];
  });
  threads.ForEach(count, [&](int64_t i) {
    const Scratch<int> seen(i + 1);
    seen[i] = visits[i];
    std::this_thread::yield();  // Lets the workers in, however few the cores.
    visits[i] = seen[i] + 1;
  });
  return visits == std::vector<int>(count, 2);
}

bool Nests(const Threads& threads) {
  bool right[3];
  threads.ForEach(3, [&](int64_t i) { right[i] = VisitsEachItemOnce(threads, 5); });
  return right[0] && right[1] && right[2];
}

bool Rethrows(const Threads& threads) {
  try {
    threads.ForEach(8, [](int64_t task) {
      std::this_thread::yield();
      if (task % 3 == 2) throw std::out_of_range("on purpose");
    });
  } catch (const std::out_of_range&) {
    return true;
  }
  return false;
}

}  // namespace
}  // namespace jaxops

int main() {
  using namespace jaxops;
  std::atomic<int> counts[2] = {};  // Failed and passed.
  const auto call = [&](int caller) {
    for (int round = 0; round < kRounds; ++round) {
      const Threads threads(1 + (round + caller) % 6, RunOnPool);
      for (const bool right :
           {VisitsEachItemOnce(threads, round % 40), Nests(threads), Rethrows(threads)}) {
        counts[right].fetch_add(1, std::memory_order_relaxed);
      }
      // Long enough for the workers to fall asleep.
      if (round % 25 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  };
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < kCallers; ++caller) callers.emplace_back(call, caller);
  callers.clear();
  std::printf("pool: %d passed, %d failed\n", counts[true].load(), counts[false].load());
  return counts[false] > 0;
}
