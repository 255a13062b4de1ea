// Loads, stores, atomics, asynchronous copies, and the conversions of addresses.
#include <algorithm>
#include <cstring>
#include <utility>

#include "ptx/operations.h"

namespace ptx {
namespace {

template <typename T>
T* Elements(const Instruction& instruction, Warp& warp, uint64_t base, Access access) {
  const int bytes = sizeof(T) * instruction.vector;
  const uint64_t address = Aligned(base + instruction.offset, bytes);
  return reinterpret_cast<T*>(warp.Reach(instruction.space, address, bytes, access));
}

template <typename T>
void Load(const Instruction& instruction, Warp& warp, Mask lanes) {
  const Register& addresses = warp[instruction.operands[instruction.vector]];
  warp.ForEach(lanes, [&](int lane) {
    const T* from = Elements<T>(instruction, warp, addresses[lane], Access::kRead);
    for (int i = 0; i < instruction.vector; ++i) warp[instruction.operands[i]][lane] = from[i];
  });
}

// Most loads are of parameters, and most of those have one address for the whole warp.
template <typename T>
void LoadParameter(const Instruction& instruction, Warp& warp, Mask lanes) {
  const Register& addresses = warp[instruction.operands[instruction.vector]];
  uint64_t differing = 0;
  for (const uint64_t address : addresses) differing |= address ^ addresses[0];
  if (differing || lanes != kAllLanes) return Load<T>(instruction, warp, lanes);
  const T* from = Elements<T>(instruction, warp, addresses[0], Access::kRead);
  for (int i = 0; i < instruction.vector; ++i) warp[instruction.operands[i]].fill(from[i]);
}

template <typename T>
void Store(const Instruction& instruction, Warp& warp, Mask lanes) {
  const Register& addresses = warp[instruction.operands[0]];
  warp.ForEach(lanes, [&](int lane) {
    T* to = Elements<T>(instruction, warp, addresses[lane], Access::kWrite);
    for (int i = 0; i < instruction.vector; ++i) to[i] = warp[instruction.operands[i + 1]][lane];
  });
}

template <typename T>
void AddLoadsAndStores(Operations& all, std::initializer_list<std::string> types) {
  const std::pair<std::string, uint8_t> vectors[] = {{"", 1}, {".v2", 2}, {".v4", 4}};
  const std::pair<std::string, Space> spaces[] = {
      {"", Space::kGeneric}, {".global", Space::kGlobal}, {".shared", Space::kShared}};
  for (const std::string& type : types) {
    for (const auto& [vector, count] : vectors) {
      const std::string shape = vector + type;
      for (const auto& [name, space] : spaces) {
        all["ld" + name + shape] = {Load<T>, Flow::kNext, space, count};
        all["st" + name + shape] = {Store<T>, Flow::kNext, space, count};
      }
      all["ld.global.nc" + shape] = all.at("ld.global" + shape);
      all["ld.param" + shape] = {LoadParameter<T>, Flow::kNext, Space::kParameters, count};
    }
  }
}

void AtomicAdd(const Instruction& instruction, Warp& warp, Mask lanes) {
  const auto operand = [&](int i) -> uint64_t& { return warp[instruction.operands[i]][warp.lane]; };
  warp.ForEach(lanes, [&](int) {
    uint32_t& word = *Elements<uint32_t>(instruction, warp, operand(1), Access::kAtomic);
    operand(0) = std::exchange(word, word + operand(2));
  });
}

constexpr int kCopyBytes = sizeof(PendingCopy::bytes);

// The bytes may land at any time up to the wait. So the copy counts as a write both now and then,
// and in between its destination must be left alone.
void StartCopy(const Instruction& instruction, Warp& warp, Mask lanes) {
  const auto operand = [&](int i) { return warp[instruction.operands[i]][warp.lane]; };
  warp.ForEach(lanes, [&](int lane) {
    const uint32_t size = operand(3);
    if (instruction.offset || operand(2) != kCopyBytes || size > kCopyBytes) {
      throw Fault("an unknown form of cp.async");
    }
    PendingCopy copy = {Aligned(operand(0), kCopyBytes), {}, warp.copy_groups[lane]};
    if (size) {
      const uint64_t from = Aligned(operand(1), kCopyBytes);
      std::memcpy(&copy.bytes, warp.Reach(Space::kGlobal, from, size, Access::kRead), size);
    }
    warp.Reach(Space::kShared, copy.to, kCopyBytes, Access::kStartOfCopy);
    warp.copies[lane].push_back(copy);
  });
}

void CommitCopies(const Instruction&, Warp& warp, Mask lanes) {
  warp.ForEach(lanes, [&](int lane) { ++warp.copy_groups[lane]; });
}

void WaitForCopies(const Instruction& instruction, Warp& warp, Mask lanes) {
  warp.ForEach(lanes, [&](int lane) {
    const int first_pending = warp.copy_groups[lane] - int(warp[instruction.operands[0]][lane]);
    std::erase_if(warp.copies[lane], [&](const PendingCopy& copy) {
      if (copy.group >= first_pending) return false;
      std::ranges::copy(copy.bytes,
                        warp.Reach(Space::kShared, copy.to, kCopyBytes, Access::kEndOfCopy));
      return true;
    });
  });
}

}  // namespace

void AddTransfers(Operations& all) {
  AddLoadsAndStores<int8_t>(all, {".s8"});
  AddLoadsAndStores<int16_t>(all, {".s16"});
  AddLoadsAndStores<int32_t>(all, {".s32"});
  AddLoadsAndStores<uint8_t>(all, {".u8", ".b8"});
  AddLoadsAndStores<uint16_t>(all, {".u16", ".b16"});
  AddLoadsAndStores<uint32_t>(all, {".u32", ".b32", ".f32"});
  AddLoadsAndStores<uint64_t>(all, {".u64", ".b64", ".s64", ".f64"});
  all["atom.shared.add.u32"] = {AtomicAdd, Flow::kNext, Space::kShared};

  all["cp.async.cg.shared.global"] = {StartCopy};
  all["cp.async.commit_group"] = {CommitCopies};
  all["cp.async.wait_group"] = {WaitForCopies};

  all["cvta.to.global.u64"] = Lanewise([](uint64_t address) { return address; });
  all["cvta.shared.u64"] = Lanewise([](uint32_t address) { return kSharedWindow | address; });
  all["mapa.u64"] = Lanewise([](uint64_t address, uint32_t rank) {
    return (address & (kSharedWindow | kInBlock)) | (uint64_t{rank} + 1) << kRankShift;
  });
}

}  // namespace ptx
