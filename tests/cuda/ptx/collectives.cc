// What lanes do together: shuffles, votes, reductions and barriers. Only barriers order memory.
#include <algorithm>

#include "ptx/operations.h"

namespace ptx {
namespace {

void RequireInEveryLane(const Register& operand, uint32_t value) {
  bool differs = false;
  for (const uint64_t x : operand) differs |= uint32_t(x) != value;
  if (differs) throw Fault("an unknown form, for part of a warp");
}

// shfl d|p, value, lane, clamp, members
template <bool kButterfly>
void Shuffle(const Instruction& instruction, Warp& warp, Mask) {
  const auto operand = [&](int i) -> Register& { return warp[instruction.operands[i]]; };
  RequireInEveryLane(operand(4), kLanes - 1);
  RequireInEveryLane(operand(5), kAllLanes);
  const Register values = operand(2);
  Register &result = operand(0), &sources = operand(3);
  for (int lane = 0; lane < kLanes; ++lane) {
    result[lane] = values[(kButterfly ? lane ^ sources[lane] : sources[lane]) % kLanes];
  }
  operand(1).fill(true);
}

void Ballot(const Instruction& instruction, Warp& warp, Mask) {
  RequireInEveryLane(warp[instruction.operands[2]], kAllLanes);
  warp[instruction.operands[0]].fill(LanesWhere(warp[instruction.operands[1]]));
}

template <typename T, typename Combine>
Operation Reduction(Combine) {
  const auto reduce = [](const Instruction& instruction, Warp& warp, Mask) {
    RequireInEveryLane(warp[instruction.operands[2]], kAllLanes);
    const Register& values = warp[instruction.operands[1]];
    T result = values[0];
    for (int lane = 1; lane < kLanes; ++lane) result = Combine()(result, T(values[lane]));
    warp[instruction.operands[0]].fill(result);
  };
  return {reduce, Flow::kWholeWarp};
}

void SyncWarp(const Instruction& instruction, Warp& warp, Mask) {
  RequireInEveryLane(warp[instruction.operands[0]], kAllLanes);
  ++warp.global->clock;
  warp.view.PassBarrier(kOneWarp);
}

}  // namespace

void AddCollectives(Operations& all) {
  const auto larger = [](auto a, auto b) { return std::max(a, b); };
  all["shfl.sync.idx.b32"] = {Shuffle<false>, Flow::kWholeWarp};
  all["shfl.sync.bfly.b32"] = {Shuffle<true>, Flow::kWholeWarp};
  all["vote.sync.ballot.b32"] = {Ballot, Flow::kWholeWarp};
  all["redux.sync.add.s32"] = Reduction<uint32_t>(std::plus());
  all["redux.sync.max.s32"] = Reduction<int32_t>(larger);
  all["redux.sync.max.u32"] = Reduction<uint32_t>(larger);

  all["bar.warp.sync"] = {SyncWarp, Flow::kWholeWarp};
  all["bar.sync"] = {.flow = Flow::kBlockBarrier};
  // The parser sees to it that the wait follows at once.
  all["barrier.cluster.arrive"] = {[](const Instruction&, Warp&, Mask) {}};
  all["barrier.cluster.wait"] = {.flow = Flow::kClusterBarrier};
}

}  // namespace ptx
