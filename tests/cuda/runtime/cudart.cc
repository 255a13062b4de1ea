// Stands in for libcudart. It has only what the handlers and nvcc's stubs call, so a handler that
// allocates or synchronises does not link. Work is done at once, in place of being queued.
#include <cuda_runtime_api.h>

#include <cstring>
#include <utility>

#include "runtime/device.h"

using emulation::TheDevice;

namespace {

// A fault becomes the error that the handler's next check finds.
template <typename Work>
cudaError_t Attempt(Work work) {
  try {
    work();
    return cudaSuccess;
  } catch (const std::exception& fault) {
    if (!TheDevice().error) TheDevice().error = fault.what();
    return cudaErrorLaunchFailure;
  }
}

void RequireKnown(bool known, const char* what) {
  if (!known) throw ptx::Fault(std::string("an unknown ") + what);
}

// Work on any other would be outside XLA's order, and outside a captured graph.
void RequireXlaStream(cudaStream_t stream) {
  RequireKnown(stream == TheDevice().stream(), "stream");
}

cudaError_t Launch(const cudaLaunchConfig_t& config, const void* function, void** arguments) {
  return Attempt([&] {
    const auto length = [](auto shape) {
      RequireKnown(shape.y == 1 && shape.z == 1, "shape, of several dimensions");
      return shape.x;
    };
    ptx::Grid grid = {length(config.gridDim), length(config.blockDim), /*cluster_size=*/1,
                      int64_t(config.dynamicSmemBytes)};
    for (unsigned i = 0; i < config.numAttrs; ++i) {
      RequireKnown(config.attrs[i].id == cudaLaunchAttributeClusterDimension, "launch attribute");
      grid.cluster_size = length(config.attrs[i].val.clusterDim);
    }
    RequireXlaStream(config.stream);
    TheDevice().Launch(function, grid, arguments);
  });
}

// What nvcc embeds in an object. With --no-compress, it holds each target's PTX as a C string.
struct FatBinary {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t bytes;
};
struct FatBinaryWrapper {
  int magic, version;
  const FatBinary* binary;
};

cudaLaunchConfig_t pushed;  // By <<<...>>>.

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) { return static_cast<void**>(wrapper); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return true; }

void __cudaRegisterFunction(void** wrapper, const char* function, char*, const char* symbol, int,
                            uint3*, uint3*, dim3*, dim3*, int*) {
  const FatBinary* binary = reinterpret_cast<FatBinaryWrapper*>(wrapper)->binary;
  const std::string_view contents(reinterpret_cast<const char*>(binary) + binary->header_bytes,
                                  binary->bytes);
  for (size_t at = 0; (at = contents.find(".version ", at)) != contents.npos;) {
    const std::string_view module = &contents[at];
    TheDevice().instances.emplace(function, emulation::Instance(module, symbol));
    at += module.size();
  }
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes;
  *static_cast<cudaStream_t*>(stream) = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return Launch({grid, block, shared, stream}, kernel, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  return Launch(*config, function, arguments);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  return Attempt([&] {
    RequireXlaStream(stream);
    TheDevice().memory.Fill(to, byte, bytes);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return Attempt([&] {
    RequireXlaStream(stream);
    RequireKnown(kind == cudaMemcpyDeviceToDevice, "kind of copy");
    TheDevice().memory.Copy(to, from, bytes);
  });
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return Attempt([&] {
    const bool is_count = attribute == cudaDevAttrMultiProcessorCount;
    RequireKnown(is_count || attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin, "attribute");
    *value = is_count ? TheDevice().card.multiprocessors : TheDevice().card.shared_bytes;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  return Attempt([&] {
    emulation::Instance& instance = TheDevice().InstanceOf(function);
    attributes->sharedSizeBytes = instance.program().StaticSharedBytes();
    attributes->ptxVersion = instance.target();
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return Attempt([&] {
    RequireKnown(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize, "attribute");
    TheDevice().AllowDynamicBytes(function, value);
  });
}

static std::string last_error;

cudaError_t cudaGetLastError() {
  if (!TheDevice().error) return cudaSuccess;
  last_error = *std::exchange(TheDevice().error, std::nullopt);
  return cudaErrorLaunchFailure;
}

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

}  // extern "C"
