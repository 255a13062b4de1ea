// The gated delta rule on a tile: some neighbouring columns of a head's state, with all their rows.
//
// Each column evolves alone, and every sum goes down its rows in order. So a token has the same
// bits wherever the tile is kept, and however many tokens came in the call.
#pragma once

#include "cpu/kernel.h"

namespace jaxops::delta {

// With 128 rows a tile takes 16 KB, and stays in L1 from one token to the next.
constexpr int kTileWidth = 32;
constexpr int kTileVectors = kTileWidth / kLanes;

// A value for each column of a tile.
struct Columns {
  Floats of[kTileVectors] = {};
};

struct Token {
  const float *query, *key;
  const float* value;  // From the tile's first column on.
  float decay, beta;
};

// key · S, for a tile whose rows lie `stride` apart. It calls `each_row()` as it goes.
template <typename T, typename EachRow>
JAXOPS_INLINE Columns Recall(const T* tile, int64_t rows, int64_t stride, const float* key,
                             EachRow each_row) {
  Columns recalled;
  for (int64_t row = 0; row < rows; ++row, tile += stride) {
    each_row();
    const Floats k = Splat(key[row]);
    JAXOPS_UNROLL
    for (int i = 0; i < kTileVectors; ++i) {
      recalled.of[i] = MulAdd(Load(tile + i * kLanes), k, recalled.of[i]);
    }
  }
  return recalled;
}

// Takes in a token, given what its key `recalled`, and writes query · S to `out`. To spare a pass
// over the tile, it returns what `next_key` recalls from the new one.
template <typename T, typename EachRow>
JAXOPS_INLINE Columns Update(const T* from, T* to, int64_t rows, int64_t stride, const Token token,
                             const Columns& recalled, const float* next_key, float* out,
                             EachRow each_row) {
  const Floats decay = Splat(token.decay);
  Columns correction, read, next;
  JAXOPS_UNROLL
  for (int i = 0; i < kTileVectors; ++i) {
    correction.of[i] = token.beta * MulAdd(-decay, recalled.of[i], Load(token.value + i * kLanes));
  }
  for (int64_t row = 0; row < rows; ++row, from += stride, to += stride) {
    each_row();
    const Floats k = Splat(token.key[row]), q = Splat(token.query[row]);
    const Floats next_k = Splat(next_key[row]);
    JAXOPS_UNROLL
    for (int i = 0; i < kTileVectors; ++i) {
      const Floats s = MulAdd(Load(from + i * kLanes), decay, k * correction.of[i]);
      Store(s, to + i * kLanes);
      read.of[i] = MulAdd(s, q, read.of[i]);
      next.of[i] = MulAdd(s, next_k, next.of[i]);
    }
  }
  JAXOPS_UNROLL
  for (int i = 0; i < kTileVectors; ++i) Store(read.of[i], out + i * kLanes);
  return next;
}

}  // namespace jaxops::delta
