// Moves runs of floats between dtypes. A kernel that widens its small operands first is compiled
// once, not once per combination of their dtypes.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

template <typename From, typename To>
void Convert(const From* from, int64_t count, To* to) {
  ForEachVector(count, [&](int64_t i, auto lanes) { Store(Load(from + i, lanes), to + i, lanes); });
}

inline void Widen(const void* from, DType dtype, int64_t count, float* to) {
  WithFloat(dtype, [&]<typename T>(T*) { Convert(static_cast<const T*>(from), count, to); });
}

inline void Narrow(const float* from, int64_t count, DType dtype, void* to) {
  WithFloat(dtype, [&]<typename T>(T*) { Convert(from, count, static_cast<T*>(to)); });
}

// `from` as float32: itself if it is that already, or else widened into `spare`.
inline const float* AsFloats(const void* from, DType dtype, int64_t count, float* spare) {
  if (dtype == DType::kF32) return static_cast<const float*>(from);
  Widen(from, dtype, count, spare);
  return spare;
}

}  // namespace jaxops
