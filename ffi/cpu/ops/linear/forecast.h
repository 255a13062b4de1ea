// A decode step multiplies by the same matrices in the same order every time, so the one that
// followed a matrix last time will follow it again. A wrong guess only wastes some prefetches,
// which is why callers on other threads and colliding addresses may overwrite each other here.
#pragma once

#include <atomic>

#include "cpu/threads.h"

namespace jaxops {

// Notes that this matrix is read now, and gives the one to expect next.
inline Upcoming Forecast(const void* matrix, int64_t bytes) {
  struct Successor {
    std::atomic<uintptr_t> address;
    std::atomic<int64_t> bytes;
  };
  constexpr int kBits = 12;
  constexpr auto kRelaxed = std::memory_order_relaxed;
  static Successor successors[1 << kBits];
  static std::atomic<Successor*> of_previous{successors};

  const auto address = reinterpret_cast<uintptr_t>(matrix);
  Successor& own = successors[address * uint64_t{0x9E3779B97F4A7C15} >> (64 - kBits)];
  Successor& previous = *of_previous.exchange(&own, kRelaxed);
  previous.address.store(address, kRelaxed);
  previous.bytes.store(bytes, kRelaxed);
  return {own.address.load(kRelaxed), own.bytes.load(kRelaxed)};
}

}  // namespace jaxops
