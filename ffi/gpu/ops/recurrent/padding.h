// The zeros that the recurrent ops give for tokens of no sequence.
#pragma once

#include "common/ops/sequences.h"
#include "gpu/floats.h"

namespace jaxops::gpu {

// Zeroes `count` channels of y [lines, width, heads, size] from `first`, for the tokens of the span
// that are not real. The work is shared between `workers` callers.
__device__ inline void ZeroPadding(const Tensor& y, const Sequence& s, int64_t first, int count,
                                   int worker, int workers) {
  const Floats channels = FloatsOf(y, s.row, first);
  const int64_t before = s.begin - s.span_begin, padding = s.span_end - s.span_begin - s.length;
  for (int64_t i = worker; i < padding * count; i += workers) {
    const int64_t token = s.span_begin + i / count + (i / count < before ? 0 : s.length);
    channels.Set(token * y.dims[2] * y.dims[3] + i % count, 0);
  }
}

}  // namespace jaxops::gpu
