// Run once when the module loads, to see that this jaxlib can call its handlers.
#include "cpu/kernel.h"

namespace jaxops {
namespace {

void SelfTest(Call& call, Threads&) {
  const Tensor x = call.Input("x", DType::kS32, {});
  const Tensor out = call.Output(DType::kS32, {});
  for (int64_t row = 0; row < call.rows(); ++row) {
    *out.Row<uint32_t>(row) = *x.Row<uint32_t>(row) + 1;
  }
}

JAXOPS_HANDLER("self_test", SelfTest);

}  // namespace
}  // namespace jaxops
