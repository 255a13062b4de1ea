// linear and expert_linear, for few tokens: one launch lays x out, and one reads the weights.
#include "gpu/ops/weights/float_product.h"
#include "gpu/ops/weights/int8_product.h"

namespace jaxops::gpu::weights {
namespace {

template <typename Step>
int64_t StepsOf(int64_t width) {
  return CeilDiv(width, Step::kWidth);
}

template <typename Step>
void Multiply(void (*kernel)(Product, const Step*), const LinearArgs& args, Call& call,
              Stream& stream) {
  Product product = {args, uint32_t(call.rows()), uint32_t(StepsOf<Step>(args.weight.width))};
  const int64_t steps = call.rows() * product.steps;
  Step* x = static_cast<Step*>(call.Scratch(steps * sizeof(Step)));
  const int64_t blocks = Step::Job::Plan(product);
  Launch<Product, Step*>(stream, PrepareX, {steps, Step::kWidth}, product, x);
  Launch(stream, kernel, {blocks, kProductThreads}, product, x);
}

void Run(const LinearArgs& args, Call& call, Stream& stream) {
  Require(!args.weight.interleaved, "the rows must not be interleaved");
  if (call.rows() == 0) return;
  Require(call.rows() <= INT_MAX && args.weight.width <= INT_MAX / 4, "x is too large");
  if (args.exact || args.weight.format.empty()) {
    const auto choose = []<typename Format>(Format) { return &MultiplyFloats<Format>; };
    Multiply(WithAnyFormat(args.weight, choose), args, call, stream);
  } else {
    const auto choose = []<typename Format>(Format) { return &MultiplyInt8<Format>; };
    Multiply(WithFormat(args.weight.format, choose), args, call, stream);
  }
}

void Linear(Call& call, Stream& stream) { Run(ReadLinearArgs(call, false), call, stream); }
void ExpertLinear(Call& call, Stream& stream) { Run(ReadLinearArgs(call, true), call, stream); }

int64_t LinearScratch(const Sizes& sizes) {
  const int64_t width = sizes.at("width");
  return sizes.at("rows") * Max(StepsOf<FloatStep>(width) * sizeof(FloatStep),
                                StepsOf<Int8Step>(width) * sizeof(Int8Step));
}

JAXOPS_HANDLER("linear", Linear);
JAXOPS_HANDLER("expert_linear", ExpertLinear);
JAXOPS_SCRATCH("linear", LinearScratch);

}  // namespace
}  // namespace jaxops::gpu::weights
