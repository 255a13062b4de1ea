// Reads and writes of buffers whose dtypes are known only at run time.
#pragma once

#include "cpu/kernel.h"

namespace jaxops {

inline float ReadFloat(const Tensor& tensor, int64_t row, int64_t index) {
  return WithFloat(tensor.dtype, [&]<typename T>(T*) {
    T lanes[kLanes] = {*tensor.Row<T>(row, index)};
    return Load(lanes)[0];
  });
}

// Widens `tokens` runs of `count` values, which lie `stride` apart, into rows `pitch` apart.
inline void WidenRows(const void* from, DType dtype, int64_t stride, int64_t tokens, int64_t count,
                      float* to, int64_t pitch) {
  WithFloat(dtype, [&]<typename T>(T*) {
    for (int64_t t = 0; t < tokens; ++t) {
      Convert(static_cast<const T*>(from) + t * stride, count, to + t * pitch);
    }
  });
}

// The reverse.
inline void NarrowRows(const float* from, int64_t pitch, int64_t tokens, int64_t count, DType dtype,
                       void* to, int64_t stride) {
  WithFloat(dtype, [&]<typename T>(T*) {
    for (int64_t t = 0; t < tokens; ++t) {
      Convert(from + t * pitch, count, static_cast<T*>(to) + t * stride);
    }
  });
}

}  // namespace jaxops
