#include "runtime/device.h"

#include <cxxabi.h>

#include <climits>
#include <cstdlib>
#include <memory>

#include "ptx/parser.h"

namespace emulation {
namespace {

constexpr int kSharedBytesWithoutOptIn = 48 << 10, kLargestPortableCluster = 8;

void Require(bool condition, const char* otherwise) {
  if (!condition) throw ptx::Fault(std::string("a bad launch: ") + otherwise);
}

void CheckLimits(const Card& card, Instance& instance, const ptx::Grid& grid) {
  const ptx::Program& program = instance.program();
  const int64_t fixed = program.StaticSharedBytes();
  const int64_t allowed = instance.allowed_dynamic_bytes.value_or(kSharedBytesWithoutOptIn - fixed);
  Require(grid.blocks > 0 && grid.blocks <= INT_MAX, "no blocks, or too many");
  Require(grid.threads > 0 && grid.threads <= uint32_t(program.max_threads),
          "no threads, or too many");
  Require(fixed <= kSharedBytesWithoutOptIn && grid.dynamic_shared_bytes <= allowed &&
              fixed + grid.dynamic_shared_bytes <= card.shared_bytes,
          "too much shared memory");
  Require(grid.cluster_size <= (card.capability >= 90 ? kLargestPortableCluster : 1),
          "too large a cluster");
  Require(grid.cluster_size > 0 && grid.blocks % grid.cluster_size == 0,
          "the clusters do not divide the grid");
}

}  // namespace

Instance::Instance(std::string_view module, std::string symbol)
    : module_(module), symbol_(std::move(symbol)), target_(ptx::TargetOf(module)) {}

std::string Instance::name() const {
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      abi::__cxa_demangle(symbol_.c_str(), nullptr, nullptr, nullptr), std::free);
  return demangled ? demangled.get() : symbol_;
}

const std::string& Instance::text() {
  if (text_.empty()) text_ = ptx::EntryOf(module_, symbol_);
  return text_;
}

void Instance::Replace(const std::optional<std::string>& text) {
  replacement_ = text ? std::optional(ptx::Parse(*text)) : std::nullopt;
}

ptx::Program& Instance::program() {
  if (replacement_) return *replacement_;
  if (!original_) original_ = ptx::Parse(text());
  return *original_;
}

int64_t Instance::Instructions() { return program().code.size(); }

std::vector<int> Instance::InstructionsRun() const {
  std::vector<int> indices;
  for (size_t i = 0; original_ && i < original_->code.size(); ++i) {
    if (original_->code[i].has_run) indices.push_back(i);
  }
  return indices;
}

Instance& Device::InstanceOf(const void* function) {
  Instance* newest = nullptr;
  for (auto [entry, end] = instances.equal_range(function); entry != end; ++entry) {
    Instance& instance = entry->second;
    if (instance.target() > card.capability) continue;
    if (!newest || instance.target() > newest->target()) newest = &instance;
  }
  Require(newest, "the kernel was not compiled for this card");
  return *newest;
}

void Device::AllowDynamicBytes(const void* function, int bytes) {
  Instance& instance = InstanceOf(function);
  Require(instance.program().StaticSharedBytes() + bytes <= card.shared_bytes,
          "the card has less shared memory than the kernel opts for");
  instance.allowed_dynamic_bytes = bytes;
}

void Device::Launch(const void* function, const ptx::Grid& grid, void** arguments) {
  Instance& instance = InstanceOf(function);
  try {
    CheckLimits(card, instance, grid);
    ptx::Run(instance.program(), grid, arguments, memory);
  } catch (const ptx::Fault& fault) {
    throw ptx::Fault(fault.what() + (", in " + instance.name()));
  }
}

// Never freed: a computation may still be running when the process exits.
Device& TheDevice() {
  static Device& device = *new Device;
  return device;
}

}  // namespace emulation
