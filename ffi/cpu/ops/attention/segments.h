// Finds where the keys with each query's segment id lie, in time linear in the tokens.
#pragma once

#include <unordered_map>

#include "cpu/ops/attention/attention.h"

namespace jaxops::attention {

// Fills `to` for the real queries of a sequence that is a whole row.
inline void FindSegments(const AttentionArgs& args, const AttentionSequence& sequence,
                         Segment* to) {
  const auto for_each_run = [](const int32_t* ids, int32_t count, auto visit) {
    for (int32_t begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && ids[end] == ids[begin]) ++end;
      visit(ids[begin], begin, end);
    }
  };
  std::unordered_map<int32_t, Segment> segments;
  for_each_run(args.key_segments.Row<int32_t>(sequence.row), sequence.keys,
               [&](int32_t id, int32_t begin, int32_t end) {
                 const auto [entry, is_new] = segments.try_emplace(id, Segment{begin, end, false});
                 if (!is_new) entry->second = {entry->second.low, end, true};
               });
  for_each_run(args.query_segments.Row<int32_t>(sequence.row), sequence.end,
               [&](int32_t id, int32_t begin, int32_t end) {
                 std::fill(to + begin, to + end, segments[id]);
               });
}

// The same for every row, if there are segment ids. `to` is [rows, queries].
inline void FindSegments(const AttentionArgs& args, Threads& threads, Segment* to) {
  if (!args.query_segments) return;
  threads.ForRanges(args.rows, args.queries + args.capacity, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      FindSegments(args, args.Sequence(row, 0), to + row * args.queries);
    }
  });
}

}  // namespace jaxops::attention
