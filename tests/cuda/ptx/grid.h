// Runs the threads of one launch, on the calling thread.
#pragma once

#include "ptx/memory.h"
#include "ptx/program.h"

namespace ptx {

struct Grid {
  uint32_t blocks, threads, cluster_size;
  int64_t dynamic_shared_bytes;
};

// `arguments` point to the kernel's parameters. It marks the instructions that run.
void Run(Program& program, const Grid& grid, void** arguments, GlobalMemory& memory);

}  // namespace ptx
