#include "ptx/memory.h"

#include <cstring>

namespace ptx {

void Array::FailOutside(int64_t offset) const {
  const std::string place =
      " (byte " + std::to_string(offset) + " of " + std::to_string(bytes) + ")";
  throw Fault("an access outside " + name + (address ? place : ""));
}

void* GlobalMemory::Map(std::string name, void* data, int64_t bytes, Use use) {
  const uint64_t address = GlobalAddress(arrays_.size());
  Array& array = arrays_.emplace_back(
      Array{std::move(name), address, bytes, static_cast<std::byte*>(data), use != Use::kOperand});
  if (array.writable) array.history.Reset(bytes, use == Use::kUpdatedInPlace);
  return reinterpret_cast<void*>(address);
}

void GlobalMemory::SetParameters(std::vector<std::byte>& parameters) {
  arrays_[kParameterSlot] = {"the parameters", GlobalAddress(kParameterSlot),
                             std::ssize(parameters), parameters.data()};
}

std::byte* GlobalMemory::HostWrite(void* to, int64_t bytes) {
  Array& array = At(uint64_t(to));
  const int64_t offset = array.Offset(uint64_t(to), bytes);
  if (!array.writable) throw Fault("a write to " + array.name);
  array.history.RecordHostWrite(offset, bytes);
  return array.data + offset;
}

void GlobalMemory::Fill(void* to, int byte, int64_t bytes) {
  std::memset(HostWrite(to, bytes), byte, bytes);
}

void GlobalMemory::Copy(void* to, const void* from, int64_t bytes) {
  const Array& source = At(uint64_t(from));
  std::memcpy(HostWrite(to, bytes), source.data + source.Offset(uint64_t(from), bytes), bytes);
}

void GlobalMemory::RequireWritten(const void* buffer) {
  const Array& array = At(uint64_t(buffer));
  if (const int64_t byte = array.history.FirstUnwrittenByte(); byte >= 0) {
    throw Fault("byte " + std::to_string(byte) + " of " + array.name + " was never written");
  }
}

SharedMemory::SharedMemory(const Program& program, int64_t dynamic_bytes) {
  std::vector<Variable> variables = program.shared;
  if (program.dynamic_shared) variables.push_back({program.dynamic_shared, dynamic_bytes});
  arrays_.resize(variables.size() + 1);
  for (const auto [address, bytes] : variables) {
    At(address) = {"a shared array", address, bytes, contents_.emplace_back(bytes).data(), true};
  }
}

void SharedMemory::Forget() {
  for (Array& array : arrays_) array.history.Reset(array.bytes, /*written=*/false);
}

}  // namespace ptx
