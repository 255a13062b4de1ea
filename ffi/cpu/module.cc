// The Python module jaxops._cpu: one XLA handler, which finds each call's kernel by its attributes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "common/xla.h"
#include "cpu/available_cpus.h"
#include "cpu/huge_pages.h"
#include "cpu/isa.h"
#include "cpu/thread_pool.h"

namespace jaxops {
namespace {

// Never freed: a computation may still be running when the process exits.
std::vector<Isa>& isas = *new std::vector<Isa>;
const int kAvailableCpus = AvailableCpus();

const Isa& FindIsa(std::string_view name) {
  for (const Isa& isa : isas) {
    if (name.empty() || name == isa.name) return isa;
  }
  throw std::invalid_argument("this CPU does not run " + std::string(name));
}

// A state that is updated in place is not fresh, and may be written only in part.
void PrepareFreshResults(const Buffers& inputs, const Buffers& outputs) {
  for (const Buffer& result : std::span(outputs.items, outputs.count)) {
    const auto is_result = [&](const Buffer& input) { return input.data == result.data; };
    if (std::any_of(inputs.items, inputs.items + inputs.count, is_result)) continue;
    PreferHugePages(result.data, std::accumulate(result.dims, result.dims + result.rank,
                                                 SizeOf(result.dtype), std::multiplies()));
  }
}

void Run(std::string_view kernel, const Buffers& inputs, const Buffers& outputs,
         const Attributes& attributes) {
  if (kernel != "unwritten") PrepareFreshResults(inputs, outputs);
  Call call(inputs, outputs, attributes);
  const Handlers<Threads>& handlers = FindIsa(call.attributes().String("isa")).handlers;
  const auto handler = handlers.find(kernel);
  Require(handler != handlers.end(), "there is no such kernel");
  const int count = Clamp(call.attributes().Int("threads"), 0, kMaxThreads);
  Threads threads(count ? count : kAvailableCpus, RunOnPool);
  handler->second(call, threads);
}

ffi::Error Handle(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return ServeBuffers(arguments, results, attributes, Run);
}

XLA_FFI_DEFINE_HANDLER(kHandler, Handle, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

}  // namespace
}  // namespace jaxops

NB_MODULE(_cpu, m) {
  using namespace jaxops;
  m.def("load_isas", [](const std::string& folder) {
    if (isas.empty()) isas = LoadIsas(folder);
    // CMake says so too, but pip hides what it prints.
    if (IsKnownArchitecture()) return;
    const char* warning = "jaxops has no SIMD kernels for this architecture, only portable ones";
    if (PyErr_WarnEx(PyExc_RuntimeWarning, warning, 1)) throw nanobind::python_error();
  });
  m.def("isas", [] {
    std::vector<std::string_view> names;
    for (const Isa& isa : isas) names.push_back(isa.name);
    return names;
  });
  m.def("kernels", [] {
    std::vector<std::string_view> names;
    for (const auto& [name, handler] : FindIsa("").handlers) names.push_back(name);
    return names;
  });
  m.def("available_cpus", [] { return kAvailableCpus; });
  m.def("available_cpus_under", AvailableCpus);
  m.def("handler", [] { return nanobind::capsule(reinterpret_cast<void*>(kHandler)); });
}
