// The Python module jaxops._cuda or jaxops._hip: one XLA handler, which finds each call's kernel by
// its attributes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "common/xla.h"
#include "gpu/handlers.h"

namespace jaxops::gpu {
namespace {

ffi::Error Handle(void* queue, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return Serve(arguments, results, attributes,
               [&](std::string_view kernel, Call& call) { RunHandler(kernel, call, queue); });
}

XLA_FFI_DEFINE_HANDLER(
    kHandler, Handle,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jaxops::gpu

// The extra level expands the module's name, which the build defines, before nanobind pastes it.
#define JAXOPS_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

JAXOPS_DEFINE_MODULE(JAXOPS_MODULE, m) {
  using namespace jaxops::gpu;
  m.def("kernels", KernelNames);
  m.def("scratch_bytes", ScratchBytesOf);
  m.def("handler", [] { return nanobind::capsule(reinterpret_cast<void*>(kHandler)); });
}
