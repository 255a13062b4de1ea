// The Python module _emulated_cuda: the GPU's handlers as one for XLA's CPU platform, and the
// controls of the device.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <utility>

#include "common/xla.h"
#include "gpu/handlers.h"
#include "runtime/device.h"

namespace emulation {
namespace {

using namespace jaxops;
using Use = ptx::GlobalMemory::Use;

std::set<std::string> kernels_with_scratch;  // Their last result need not be written.
bool states_move = false;  // Whether a state's operand comes at another address than its result.

int64_t BytesOf(const Buffer& buffer) {
  int64_t bytes = SizeOf(buffer.dtype);
  for (int i = 0; i < buffer.rank; ++i) bytes *= buffer.dims[i];
  return bytes;
}

// XLA's buffers, at addresses on the device.
struct MappedBuffers {
  Buffers inputs, outputs;
  std::vector<std::vector<std::byte>> moved_states;

  MappedBuffers(const Buffers& operands, const Buffers& results, ptx::GlobalMemory& memory)
      : inputs(operands), outputs(results) {
    const auto map = [&](const char* role, int index, Buffer& buffer, Use use) {
      buffer.data = memory.Map(role + std::to_string(index), buffer.data, BytesOf(buffer), use);
    };
    for (int i = 0; i < results.count; ++i) {
      const bool in_place = Find(operands, results.items[i]) >= 0 && !states_move;
      map("result ", i, outputs.items[i], in_place ? Use::kUpdatedInPlace : Use::kResult);
    }
    for (int i = 0; i < operands.count; ++i) {
      Buffer& input = inputs.items[i];
      const int result = Find(results, input);
      if (result >= 0 && !states_move) {
        input.data = outputs.items[result].data;
        continue;
      }
      if (result >= 0) {
        const auto* state = static_cast<std::byte*>(input.data);
        input.data = moved_states.emplace_back(state, state + BytesOf(input)).data();
      }
      map("operand ", i, input, Use::kOperand);
    }
  }

  static int Find(const Buffers& buffers, const Buffer& wanted) {
    for (int i = 0; i < buffers.count; ++i) {
      const Buffer& buffer = buffers.items[i];
      if (buffer.data == wanted.data && BytesOf(buffer) > 0 && BytesOf(wanted) > 0) return i;
    }
    return -1;
  }
};

void Run(std::string_view kernel, const Buffers& operands, const Buffers& results,
         const Attributes& attributes) {
  static std::mutex one_call_at_a_time;
  const std::lock_guard lock(one_call_at_a_time);
  Device& device = TheDevice();
  device.memory = {};
  const MappedBuffers buffers(operands, results, device.memory);
  Call call(buffers.inputs, buffers.outputs, attributes);
  gpu::RunHandler(kernel, call, device.stream());
  Require(!std::exchange(device.error, std::nullopt), "the handler left an error unchecked");
  const int due = results.count - kernels_with_scratch.contains(std::string(kernel));
  for (int i = 0; i < due; ++i) device.memory.RequireWritten(buffers.outputs.items[i].data);
}

ffi::Error Handle(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return ServeBuffers(arguments, results, attributes, Run);
}

XLA_FFI_DEFINE_HANDLER(kHandler, Handle, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

}  // namespace
}  // namespace emulation

NB_MODULE(_emulated_cuda, m) {
  using namespace emulation;
  m.def("kernels", gpu::KernelNames);
  m.def("scratch_bytes", gpu::ScratchBytesOf);
  m.def("handler", [] { return nanobind::capsule(reinterpret_cast<void*>(kHandler)); });

  m.def("set_kernels_with_scratch", [](std::set<std::string> all) { kernels_with_scratch = all; });
  m.def("set_states_move", [](bool move) { states_move = move; });
  m.def("set_card", [](int capability, int multiprocessors, int shared_bytes) {
    TheDevice().card = {capability, multiprocessors, shared_bytes};
    for (auto& [_, instance] : TheDevice().instances) instance.allowed_dynamic_bytes.reset();
  });

  nanobind::class_<Instance>(m, "Instance")
      .def_prop_ro("name", &Instance::name)
      .def_prop_ro("target", &Instance::target)
      .def_prop_ro("text", &Instance::text)
      .def("replace", &Instance::Replace, nanobind::arg("text").none())
      .def("instructions", &Instance::Instructions)
      .def("instructions_run", &Instance::InstructionsRun);
  m.def(
      "instances",
      [] {
        std::vector<Instance*> all;
        for (auto& [_, instance] : TheDevice().instances) all.push_back(&instance);
        return all;
      },
      nanobind::rv_policy::reference);
}
