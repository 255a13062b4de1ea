// What the sequence keywords mean, for the kernels of the recurrent ops on every platform.
// jaxops/_ops/sequences.py says the same for the references.
//
// A row of the call holds tokens [lines, width], a pool of states and some sequences: one per
// line, or with cu_seqlens any number along the only line. Whatever the integers are, every token
// and slot given out here is in range.
#pragma once

#include "common/call.h"

namespace jaxops {

constexpr int64_t kNoSlot = -1;

// Tokens are counted through its row's [lines, width].
struct Sequence {
  int64_t row;     // Of the call: the first argument of Tensor::Row.
  int64_t index;   // Among that row's sequences.
  int64_t begin;   // Its first token.
  int64_t length;  // Its real tokens. If there are none, it writes no state.
  // It answers for y over this span, which is zero outside the real tokens. The spans tile the row.
  int64_t span_begin, span_end;
  int64_t source;    // The slot that it starts from, or kNoSlot for zeros.
  int64_t accepted;  // num_accepted - 1, and at least 0.

  JAXOPS_HOST_DEVICE int64_t end() const { return begin + length; }
};

struct Sequences {
  int64_t rows, per_row;  // With no sequence in a row, there is no span: zero all of y.
  int64_t lines, width;
  int64_t pool_size;
  int64_t slot_columns;  // 1, or K + 1 for a speculative state update.
  Tensor lengths, cu_seqlens, slots, dst_slots, has_initial_state, num_accepted;

  JAXOPS_HOST_DEVICE int64_t count() const { return rows * per_row; }
  JAXOPS_HOST_DEVICE int64_t tokens_per_row() const { return lines * width; }
  JAXOPS_HOST_DEVICE bool speculative() const { return num_accepted.present; }

  // `number` is in [0, count()).
  JAXOPS_HOST_DEVICE Sequence operator[](int64_t number) const {
    Sequence s;
    s.row = number / per_row;
    s.index = number % per_row;
    if (cu_seqlens) {
      const int32_t* bounds = cu_seqlens.Row<int32_t>(s.row, s.index);
      s.begin = Clamp(bounds[0], 0, width);
      s.length = Clamp(bounds[1], s.begin, width) - s.begin;
    } else {
      s.begin = s.index * width;
      s.length = width;
    }
    s.span_begin = s.index == 0 ? 0 : s.begin;
    s.span_end = s.index == per_row - 1 ? tokens_per_row() : s.end();
    if (lengths) s.length = Clamp(*lengths.Row<int32_t>(s.row, s.index), 0, s.length);
    s.accepted = 0;
    if (num_accepted) {
      s.accepted = Clamp(*num_accepted.Row<int32_t>(s.row, s.index), 1, INT32_MAX) - 1;
    }
    s.source = Slot(slots, s, Clamp(s.accepted, 0, slot_columns - 1));
    if (s.source == kNoSlot) s.length = 0;
    if (has_initial_state && !*has_initial_state.Row<uint8_t>(s.row, s.index)) s.source = kNoSlot;
    return s;
  }

  // The slot that a sequence with tokens writes (first, if it writes several), or kNoSlot.
  JAXOPS_HOST_DEVICE int64_t Destination(const Sequence& s, int64_t column = 0) const {
    if (column >= slot_columns) return kNoSlot;
    return dst_slots ? Slot(dst_slots, s, column) : Slot(slots, s, column);
  }

  // Where a recurrence's state goes after the token at `position`. Only drafts keep every one.
  JAXOPS_HOST_DEVICE int64_t DestinationAfter(const Sequence& s, int64_t position) const {
    if (speculative()) return Destination(s, position);
    return position == s.length - 1 ? Destination(s) : kNoSlot;
  }

 private:
  JAXOPS_HOST_DEVICE int64_t Slot(const Tensor& table, const Sequence& s, int64_t column) const {
    const int64_t slot =
        table ? *table.Row<int32_t>(s.row, s.index * slot_columns + column) : s.index;
    return slot >= 0 && slot < pool_size ? slot : kNoSlot;
  }
};

// The states [slots, dims...]. A row that has just one gets it as "own_state", without that axis.
template <typename... Dims>
Tensor ReadStates(Call& call, Dims... dims) {
  if (call.Has("state")) return call.Input("state", kFloats, {kAny, dims...});
  Tensor state = call.Input("own_state", kFloats, {dims...});
  for (int i = sizeof...(dims); i > 0; --i) state.dims[i] = state.dims[i - 1];
  state.dims[0] = 1;
  ++state.rank;
  return state;
}

// `x` starts with [lines, width], and `state` with the pool's slots.
inline Sequences ReadSequences(Call& call, const Tensor& x, const Tensor& state) {
  Sequences s;
  s.rows = call.rows();
  s.lines = x.dims[0];
  s.width = x.dims[1];
  s.pool_size = state.dims[0];
  s.cu_seqlens = call.OptionalInput("cu_seqlens", DType::kS32, {kAny});
  s.per_row = s.cu_seqlens ? s.cu_seqlens.dims[0] - 1 : s.lines;
  Require(!s.cu_seqlens || (s.lines == 1 && s.per_row >= 0),
          "cu_seqlens needs one line of tokens and at least one bound");
  s.lengths = call.OptionalInput("lengths", DType::kS32, {s.per_row});
  s.slots = call.OptionalInput("slots", DType::kS32, {s.per_row, kAny});
  s.slot_columns = s.slots ? s.slots.dims[1] : 1;
  Require(s.slot_columns > 0, "slots must have a column");
  s.dst_slots = call.OptionalInput("dst_slots", DType::kS32, {s.per_row, s.slot_columns});
  s.has_initial_state = call.OptionalInput("has_initial_state", DType::kBool, {s.per_row});
  s.num_accepted = call.OptionalInput("num_accepted", DType::kS32, {s.per_row});
  return s;
}

}  // namespace jaxops
