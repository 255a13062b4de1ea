// Division by a number that is fixed for a launch. GPUs have no instruction for it, and the
// routine takes longer than all the rest of a small kernel's thread.
#pragma once

#include <cstdint>

namespace jaxops::gpu {

class Divisor {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  Divisor(int64_t value = 1) : value_(value), reciprocal_(value ? UINT64_MAX / value : 0) {}

  __host__ __device__ int64_t value() const { return value_; }

  // `x` is not negative. The reciprocal is rounded down, so the estimate is right or one short.
  __device__ Result Divide(int64_t x) const {
    const int64_t estimate = __umul64hi(x, reciprocal_), rest = x - estimate * value_;
    return rest < value_ ? Result{estimate, rest} : Result{estimate + 1, rest - value_};
  }

 private:
  int64_t value_;
  uint64_t reciprocal_;
};

}  // namespace jaxops::gpu
