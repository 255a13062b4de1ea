// Run once when the module loads, to see that this jaxlib and this GPU can run its kernels.
#include "gpu/kernel.h"

namespace jaxops::gpu {
namespace {

__global__ void Increment(Tensor x, Tensor out) {
  *out.Row<uint32_t>(blockIdx.x) = *x.Row<uint32_t>(blockIdx.x) + 1;
}

void SelfTest(Call& call, Stream& stream) {
  const Tensor x = call.Input("x", DType::kS32, {});
  const Tensor out = call.Output(DType::kS32, {});
  Launch(stream, Increment, {call.rows(), 1}, x, out);
}

JAXOPS_HANDLER("self_test", SelfTest);

}  // namespace
}  // namespace jaxops::gpu
