// What an instruction can see and change.
#pragma once

#include <bit>
#include <span>

#include "ptx/memory.h"
#include "ptx/program.h"

namespace ptx {

// Lanes that are about to run the same instruction.
struct Path {
  int next;
  Mask lanes;
};

// A cp.async that its thread has not yet waited for.
struct PendingCopy {
  uint64_t to;
  std::array<std::byte, 16> bytes;
  int group;
};

struct Block;

struct Warp {
  Register *registers, *constants;
  GlobalMemory* global;
  Block* block;
  Viewpoint view;
  Mask threads;             // The lanes that the block has.
  std::vector<Path> paths;  // The earliest is last.
  Path waiting;             // For the rest of their warp, block or cluster.
  int lane;                 // The one being served, for a fault's message.
  std::array<std::vector<PendingCopy>, kLanes> copies;
  std::array<int, kLanes> copy_groups;  // Committed so far.

  Register& operator[](int operand) const {
    return operand < 0 ? constants[~operand] : registers[operand];
  }

  template <typename Visit>
  void ForEach(Mask lanes, Visit visit) {
    for (; lanes; lanes &= lanes - 1) visit(lane = std::countr_zero(lanes));
  }

  // The host's address for an access by `lane`, after every check.
  std::byte* Reach(Space space, uint64_t address, int bytes, Access access);

 private:
  Array& Find(Space space, uint64_t& address);
};

struct Block {
  SharedMemory shared;
  std::vector<Warp> warps;
  std::span<Block> cluster;
  bool ended;
};

// Leaves `address` as the array counts it.
inline Array& Warp::Find(Space space, uint64_t& address) {
  if (space == Space::kShared) return block->shared.At(address = uint32_t(address));
  if (space != Space::kGeneric || !(address & kSharedWindow)) return global->At(address);
  const uint64_t rank_plus_one = (address ^ kSharedWindow) >> kRankShift;
  if (rank_plus_one > block->cluster.size()) throw Fault("an access outside the cluster");
  Block& owner = rank_plus_one ? block->cluster[rank_plus_one - 1] : *block;
  if (owner.ended) throw Fault("an access to the shared memory of a block that has ended");
  return owner.shared.At(address &= kInBlock);
}

inline std::byte* Warp::Reach(Space space, uint64_t address, int bytes, Access access) {
  Array& array = Find(space, address);
  const int64_t offset = array.Offset(address, bytes);
  if (array.writable) {
    array.history.Record(view, lane, offset, bytes, access);
  } else if (access != Access::kRead) {
    throw Fault("a write to " + array.name);
  }
  return array.data + offset;
}

inline uint64_t Aligned(uint64_t address, int alignment) {
  if (address & (alignment - 1)) throw Fault("a misaligned address");
  return address;
}

}  // namespace ptx
