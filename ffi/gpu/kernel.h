// What every file in gpu/ops includes.
#pragma once

#include <climits>
#include <stdexcept>

#include "common/call.h"
#include "common/registry.h"
#include "gpu/collectives.h"
#include "gpu/stream.h"
#include "gpu/vendor.h"

namespace jaxops::gpu {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

inline void CheckLaunch() {
  if (const char* error = TakeLaunchError()) throw std::runtime_error(error);
}

#ifndef __HIPCC__
inline int DeviceAttribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  CheckLaunch();
  return value;
}

inline int Multiprocessors() { return DeviceAttribute(cudaDevAttrMultiProcessorCount); }

template <typename Kernel>
cudaFuncAttributes AttributesOf(Kernel kernel) {
  cudaFuncAttributes attributes = {};
  cudaFuncGetAttributes(&attributes, kernel);
  CheckLaunch();
  return attributes;
}

template <typename Kernel>
int MaxDynamicSharedBytes(Kernel kernel) {
  return DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
         AttributesOf(kernel).sharedSizeBytes;
}
#endif

template <typename Kernel>
void Prepare(Kernel kernel, const Grid& grid) {
  Require(grid.blocks <= INT_MAX, "the call is too large for one launch");
#ifndef __HIPCC__
  // Always the most, since another thread may be launching this kernel with another size.
  if (grid.shared_bytes > 16 << 10) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         MaxDynamicSharedBytes(kernel));
  }
#endif
}

// Grids have one dimension, the only one that takes more than 65535 blocks.
template <typename... Parameters, typename... Arguments>
void Launch(Stream& stream, void (*kernel)(Parameters...), Grid grid, Arguments... arguments) {
  if (grid.blocks == 0 || stream.rehearsal) return;
  Prepare(kernel, grid);
  const auto queue = static_cast<VendorStream>(stream.handle);
  kernel<<<unsigned(grid.blocks), grid.threads, grid.shared_bytes, queue>>>(arguments...);
  CheckLaunch();
}

#ifndef __HIPCC__
inline void Zero(Stream& stream, const Tensor& tensor, int64_t rows) {
  const int64_t bytes = rows * tensor.row_size * SizeOf(tensor.dtype);
  if (bytes) cudaMemsetAsync(tensor.data, 0, bytes, static_cast<VendorStream>(stream.handle));
  CheckLaunch();
}

// For a kernel that updates in place, before it reads its arguments. When a state is a slice of a
// larger array, as under lax.scan, XLA may give its operand and its result different addresses.
inline void CopyMovedStates(Call& call, Stream& stream) {
  const auto copy = [](void* queue, void* to, const void* from, int64_t bytes) {
    cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, static_cast<VendorStream>(queue));
    CheckLaunch();
  };
  call.set_copier({copy, stream.handle});
}
#endif

// Deals out aligned pieces of the scratch buffer. Without a buffer, it only measures them.
class Arena {
 public:
  explicit Arena(void* buffer = nullptr) : start_(reinterpret_cast<uintptr_t>(buffer)) {}

  template <typename T>
  T* Take(int64_t count) {
    const uintptr_t address = start_ + bytes_;
    bytes_ += RoundUp(count * sizeof(T), 256);
    return reinterpret_cast<T*>(address);
  }
  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  int64_t bytes_ = 0;
};

template <typename Args>
using Runner = void (*)(const Args&, Arena&, Stream&);

template <typename Args>
int64_t ScratchBytes(Runner<Args> run, const Args& args) {
  Arena arena;
  Stream stream = {nullptr, /*rehearsal=*/true};
  run(args, arena, stream);
  return arena.bytes();
}

template <typename Args>
void RunWithScratch(Runner<Args> run, const Args& args, Call& call, Stream& stream) {
  Arena arena(call.Scratch(ScratchBytes(run, args)));
  run(args, arena, stream);
}

__device__ inline int64_t GlobalThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace jaxops::gpu
