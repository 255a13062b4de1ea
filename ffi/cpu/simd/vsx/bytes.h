// portable/bytes.h says what each function does.
#pragma once

#include "cpu/simd/simd.h"

namespace jaxops {

JAXOPS_INLINE Uints ShuffleBytes(Uints table, Uints indices) {
  return vec_perm(table, Uints{}, vec_min((Bytes)indices, Bytes{} + 16));
}

#define JAXOPS_HAS_BYTE_DOT 1
JAXOPS_INLINE Ints AddByteProducts(Ints sum, Uints w, Uints x) {
  return vec_msum((Vector<int8_t>)x, (Bytes)w, sum);
}

}  // namespace jaxops
