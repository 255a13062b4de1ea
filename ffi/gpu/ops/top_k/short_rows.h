// Many short rows: a warp holds a row in registers, and takes its best entry k times.
#pragma once

#include "gpu/ops/top_k/lists.h"

namespace jaxops::gpu::top_k {

template <typename Bits, int kItems>
__global__ void SelectInWarp(List<Bits> in, Tensor lengths, List<Bits> out, int64_t rows) {
  const int64_t row = GlobalThread() / kWarp;
  if (row >= rows) return;
  in = in.From(row);
  const int length = RowLength(lengths, row, in.width);

  // Tags are distinct and fall as indices rise. An entry that is absent or taken is all zeros.
  Key<Bits> keys[kItems];
  int tags[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int index = i * kWarp + Lane();
    keys[i] = index < length ? in.KeyAt(index) : 0;
    tags[i] = index < length ? INT_MAX - index : 0;
  }

  Key<Bits> my_key = 0;
  int my_tag = 0;
  for (int place = 0; place < out.width; ++place) {
    Key<Bits> key = 0;
    int tag = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) key = Max(key, keys[i]);
    key = WarpMax(key);
#pragma unroll
    for (int i = 0; i < kItems; ++i) tag = keys[i] == key ? Max(tag, tags[i]) : tag;
    tag = WarpMax(tag);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (tags[i] == tag) keys[i] = 0, tags[i] = 0;
    }
    if (Lane() == place) my_key = key, my_tag = tag;
  }
  if (Lane() < out.width) out.From(row).Store(Lane(), my_key, my_tag ? INT_MAX - my_tag : -1);
}

}  // namespace jaxops::gpu::top_k
