#pragma once

#include "cpu/threads.h"

namespace jaxops {

constexpr int kMaxThreads = 1024;

// Runs `loop` on the calling thread and on up to `threads - 1` idle workers, and rethrows what its
// body throws. Any number of threads may call it at once.
void RunOnPool(const Loop& loop, int threads);

}  // namespace jaxops
