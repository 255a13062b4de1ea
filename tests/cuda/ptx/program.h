// A kernel's PTX, decoded so that it can run.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace ptx {

// Something that a GPU would refuse, or that would leave its result undefined.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

constexpr int kLanes = 32;
using Mask = uint32_t;  // A bit for each lane.
constexpr Mask kAllLanes = ~Mask{0};

// One value for each lane of a warp. Bits past the declared size may be junk, so every
// instruction truncates what it reads.
struct alignas(64) Register : std::array<uint64_t, kLanes> {};

inline Mask LanesWhere(const Register& predicate) {
  uint64_t lanes = 0;
  for (uint64_t lane = 0; lane < kLanes; ++lane) lanes |= (predicate[lane] & 1) << lane;
  return lanes;
}

// The first registers of every warp.
enum Special { kThread, kThreads, kBlock, kBlocks, kRank, kRanks, kSpecials };

enum class Space : uint8_t { kGeneric, kGlobal, kShared, kParameters };

// What an instruction means for the order in which lanes run.
enum class Flow : uint8_t { kNext, kBranch, kExit, kWholeWarp, kBlockBarrier, kClusterBarrier };

struct Warp;
struct Instruction;
using Execute = void (*)(const Instruction&, Warp&, Mask);

// What an opcode, such as "ld.shared.v4.f32", decodes to.
struct Operation {
  Execute execute = nullptr;
  Flow flow = Flow::kNext;
  Space space = Space::kGeneric;
  uint8_t vector = 1;
};

struct Instruction : Operation {
  static constexpr int kUnguarded = -1, kMaxOperands = 14;

  bool guard_negated = false;
  bool has_run = false;
  int guard = kUnguarded;
  // Without their braces and brackets. One that is negative is the complement of a constant's
  // index.
  std::array<int, kMaxOperands> operands = {};
  int64_t offset = 0;  // Of its address; or for a branch, the index of its target.
};

struct Variable {
  uint64_t address;
  int64_t bytes;
};

struct Program {
  std::vector<Instruction> code;
  std::vector<std::string> statements;  // The text of each instruction.
  std::vector<Register> constants;
  int registers = kSpecials;
  int max_threads = 1024;
  std::vector<Variable> parameters, shared;
  uint64_t dynamic_shared = 0;  // Its address, if the kernel has any.

  int64_t StaticSharedBytes() const {
    int64_t bytes = 0;
    for (const Variable& variable : shared) bytes += variable.bytes;
    return bytes;
  }
};

}  // namespace ptx
