// Every opcode that the interpreter knows. To add one, follow NVIDIA's PTX ISA manual.
#pragma once

#include <bit>
#include <string>
#include <type_traits>
#include <unordered_map>

#include "ptx/warp.h"

namespace ptx {

using Operations = std::unordered_map<std::string, Operation>;

void AddIntegers(Operations&);
void AddFloats(Operations&);
void AddTransfers(Operations&);
void AddCollectives(Operations&);
void AddTensorCores(Operations&);

template <typename T>
T FromBits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(uint32_t(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else {
    return T(bits);
  }
}

// Float32 arithmetic on a GPU has only one NaN.
inline uint64_t ToBits(float x) { return x != x ? 0x7FFFFFFF : std::bit_cast<uint32_t>(x); }
inline uint64_t ToBits(double x) { return std::bit_cast<uint64_t>(x); }
inline uint64_t ToBits(std::integral auto x) { return x; }

inline float FromHalf(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
inline float FromBFloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

template <typename Function, typename... Sources, size_t... kIndex>
void RunOnLanes(const Instruction& instruction, Warp& warp, Mask lanes,
                std::index_sequence<kIndex...>) {
  const uint64_t* sources[] = {warp[instruction.operands[kIndex + 1]].data()...};
  Register& destination = warp[instruction.operands[0]];
  const auto result = [&](int lane) {
    return ToBits(Function()(FromBits<Sources>(sources[kIndex][lane])...));
  };
  if (lanes != kAllLanes) {
    return warp.ForEach(lanes, [&](int lane) { destination[lane] = result(lane); });
  }
#pragma GCC ivdep
  for (int lane = 0; lane < kLanes; ++lane) destination[lane] = result(lane);
}

template <typename Function, typename Result, typename... Sources>
Operation LanewiseOf(Result (Function::*)(Sources...) const) {
  return {[](const Instruction& instruction, Warp& warp, Mask lanes) {
    RunOnLanes<Function, Sources...>(instruction, warp, lanes,
                                     std::index_sequence_for<Sources...>());
  }};
}

// `destination = function(sources...)` in each lane. Its parameters' types say how to read them.
template <typename Function>
Operation Lanewise(Function) {
  return LanewiseOf(&Function::operator());
}

}  // namespace ptx
