// A warp runs until it meets a barrier, a block until it meets its cluster's, and clusters run
// one after another. The verdict on races does not depend on this order.
#include "ptx/grid.h"

#include <algorithm>
#include <cfenv>
#include <climits>
#include <cstring>
#include <utility>

#include "ptx/warp.h"

namespace ptx {
namespace {

// XLA's threads flush subnormals to zero, and a GPU does not.
class DefaultFloats {
 public:
  DefaultFloats() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloats() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

// Lanes that reach the same instruction go on together.
void AddPath(Warp& warp, Path path) {
  if (!path.lanes) return;
  const auto place = std::ranges::find_if(warp.paths, [&](Path p) { return p.next <= path.next; });
  if (place != warp.paths.end() && place->next == path.next) {
    place->lanes |= path.lanes;
  } else {
    warp.paths.insert(place, path);
  }
}

void Release(Warp& warp) { AddPath(warp, std::exchange(warp.waiting, {})); }

class Cluster {
 public:
  Cluster(Program& program, const Grid& grid, GlobalMemory& memory)
      : program_(program), grid_(grid), memory_(memory), launched_(++memory.clock) {
    const size_t warps = (grid.threads + kLanes - 1) / kLanes;
    static std::vector<Register>
        registers;  // Kept, since fresh pages cost more than most launches.
    if (const size_t needed = grid.cluster_size * warps * program.registers;
        registers.size() < needed) {
      registers = std::vector<Register>(needed);
    }
    Register* unused = registers.data();
    blocks_.reserve(grid.cluster_size);
    while (blocks_.size() < grid.cluster_size) {
      Block& block = blocks_.emplace_back(Block{{program, grid.dynamic_shared_bytes},
                                                std::vector<Warp>(warps),
                                                {blocks_.data(), grid.cluster_size}});
      for (Warp& warp : block.warps) {
        warp.registers = std::exchange(unused, unused + program.registers);
        warp.constants = program.constants.data();
        warp.global = &memory;
        warp.block = &block;
      }
    }
  }

  void Run(uint32_t first_block) {
    for (uint32_t rank = 0; rank < blocks_.size(); ++rank) Start(first_block + rank, rank);
    while (true) {
      for (Block& block : blocks_) RunBlock(block);
      if (std::ranges::all_of(blocks_, &Block::ended)) return;
      PassBarrier(blocks_, kOneCluster);
    }
  }

 private:
  void Start(uint32_t index, uint32_t rank) {
    Block& block = blocks_[rank];
    block.shared.Forget();
    block.ended = false;
    uint32_t first = 0;
    for (Warp& warp : block.warps) {
      warp.threads = kAllLanes >> (kLanes - std::min<int>(grid_.threads - first, kLanes));
      warp.paths = {{0, warp.threads}};
      warp.view = {&memory_.clock, index << kBlockShift | first, grid_.cluster_size};
      warp.view.last_barrier.fill(launched_);
      warp.copy_groups = {};
      for (auto& copies : warp.copies) copies.clear();
      for (uint64_t& thread : warp[kThread]) thread = first++;
      warp[kThreads].fill(grid_.threads);
      warp[kBlock].fill(index);
      warp[kBlocks].fill(grid_.blocks);
      warp[kRank].fill(rank);
      warp[kRanks].fill(grid_.cluster_size);
    }
  }

  // Until it ends, or waits for its cluster.
  void RunBlock(Block& block) {
    while (true) {
      for (Warp& warp : block.warps) RunWarp(warp);
      const Warp* waiting = FirstWaiting({&block, 1});
      block.ended = !waiting;
      if (block.ended || AwaitedBy(*waiting) == Flow::kClusterBarrier) return;
      PassBarrier({&block, 1}, kOneBlock);
    }
  }

  static const Warp* FirstWaiting(std::span<Block> blocks) {
    for (const Block& block : blocks) {
      for (const Warp& warp : block.warps) {
        if (warp.waiting.lanes) return &warp;
      }
    }
    return nullptr;
  }

  Flow AwaitedBy(const Warp& warp) const { return program_.code[warp.waiting.next - 1].flow; }

  void PassBarrier(std::span<Block> blocks, Scope scope) {
    const int after = FirstWaiting(blocks)->waiting.next;
    ++memory_.clock;
    for (Block& block : blocks) {
      for (Warp& warp : block.warps) {
        const Mask absent = warp.threads & ~(warp.waiting.next == after ? warp.waiting.lanes : 0);
        if (absent) Fail("a thread missed a barrier", warp, std::countr_zero(absent), after - 1);
        warp.view.PassBarrier(scope);
        Release(warp);
      }
    }
  }

  // The lanes that are furthest behind go first, which reunites them after a branch.
  void RunWarp(Warp& warp) {
    while (!warp.paths.empty()) {
      Path path = warp.paths.back();
      warp.paths.pop_back();
      try {
        Follow(warp, path, warp.paths.empty() ? INT_MAX : warp.paths.back().next);
      } catch (const Fault& fault) {
        Fail(fault.what(), warp, warp.lane, path.next - 1);
      }
      AddPath(warp, path);
    }
    if (warp.waiting.lanes && AwaitedBy(warp) == Flow::kWholeWarp) {
      Fail("a lane missed its warp's instruction", warp, std::countr_one(warp.waiting.lanes),
           warp.waiting.next - 1);
    }
  }

  // Until some lanes leave the path, or it gets to `limit`, where others are.
  void Follow(Warp& warp, Path& path, int limit) {
    while (path.next < limit) {
      Instruction& instruction = program_.code.at(path.next++);
      Mask lanes = path.lanes;
      if (instruction.guard != Instruction::kUnguarded) {
        const Mask holds = LanesWhere(warp[instruction.guard]);
        lanes &= instruction.guard_negated ? ~holds : holds;
      }
      instruction.has_run = true;
      if (!lanes) continue;
      const Flow flow = instruction.flow;
      if (flow == Flow::kNext || (flow == Flow::kWholeWarp && lanes == kAllLanes)) {
        instruction.execute(instruction, warp, lanes);
      } else if (flow == Flow::kBranch && lanes == path.lanes) {
        path.next = instruction.offset;
      } else {
        path.lanes &= ~lanes;
        if (flow == Flow::kBranch) return AddPath(warp, {int(instruction.offset), lanes});
        if (flow != Flow::kExit) Wait(warp, {path.next, lanes}, instruction);
        return;
      }
    }
  }

  static void Wait(Warp& warp, Path arriving, const Instruction& instruction) {
    if (warp.waiting.lanes && warp.waiting.next != arriving.next) {
      warp.lane = std::countr_zero(arriving.lanes);
      throw Fault("a warp's lanes wait in two places");
    }
    warp.waiting = {arriving.next, warp.waiting.lanes | arriving.lanes};
    if (instruction.flow == Flow::kWholeWarp && warp.waiting.lanes == kAllLanes) {
      instruction.execute(instruction, warp, kAllLanes);
      Release(warp);
    }
  }

  [[noreturn]] void Fail(std::string what, const Warp& warp, int lane, int instruction) const {
    throw Fault(what + ", in thread " + std::to_string(warp[kThread][lane]) + " of block " +
                std::to_string(warp[kBlock][lane]) + " at instruction " +
                std::to_string(instruction) + " (" + program_.statements[instruction] + ")");
  }

  Program& program_;
  const Grid& grid_;
  GlobalMemory& memory_;
  const Time launched_;
  std::vector<Block> blocks_;
};

}  // namespace

void Run(Program& program, const Grid& grid, void** arguments, GlobalMemory& memory) {
  std::vector<std::byte> parameters;
  for (const auto [address, bytes] : program.parameters) {
    const int64_t offset = address - GlobalAddress(kParameterSlot);
    parameters.resize(offset + bytes);
    std::memcpy(&parameters[offset], *arguments++, bytes);
  }
  memory.SetParameters(parameters);
  const DefaultFloats default_floats;
  Cluster cluster(program, grid, memory);
  for (uint32_t block = 0; block < grid.blocks; block += grid.cluster_size) cluster.Run(block);
}

}  // namespace ptx
