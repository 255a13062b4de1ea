// mamba_chunk_scan and selective_state_update. Each sequence takes the form that suits its length.
#include "cpu/ops/mamba/chunked.h"
#include "cpu/ops/mamba/recurrence.h"
#include "cpu/ops/recurrent/sequences.h"

namespace jaxops {
namespace {

// Fewer tokens do not repay transposing the state in and out.
constexpr int64_t kMinChunkedLength = 10;
// Their states stay in L2, and sharing C . B any further gains little.
constexpr int64_t kMaxHeadsPerTask = 8;
constexpr int64_t kTasksPerThread = 3;

void ZeroPaddingOfHeads(const SsmArgs& a, const Sequence& s, int64_t first, int64_t count) {
  ZeroPadding(a.y, s, a.heads * a.head_size, first * a.head_size, count * a.head_size);
}

void RunTokenByToken(const SsmArgs& a, Threads& threads) {
  const int64_t mean_length = CeilDiv(a.sequences.tokens_per_row(), a.sequences.per_row);
  const int64_t work = mean_length * a.head_size * a.state_size;
  const Scratch<Sequence> room(a.sequences.count());
  const std::span<const Sequence> active = FinishIdle(a.y, a.sequences, room);
  threads.ForRanges(active.size() * a.heads, work, [&](int64_t begin, int64_t end) {
    const Recurrence recurrence(a);
    for (int64_t i = begin; i < end; ++i) {
      const Sequence& s = active[i / a.heads];
      ZeroPaddingOfHeads(a, s, i % a.heads, 1);
      recurrence.Run({a, s, i % a.heads});
    }
  });
}

void RunInChunks(const SsmArgs& a, Threads& threads) {
  const int64_t per_group = a.heads / a.groups;
  // Sequences may be very uneven, so each one alone must keep the threads busy.
  const int64_t per_task =
      Clamp(a.heads / (threads.count() * kTasksPerThread), 1, kMaxHeadsPerTask);
  const int64_t tasks_per_group = CeilDiv(per_group, per_task);
  const int64_t tasks_per_sequence = a.groups * tasks_per_group;
  const Scratch<Sequence> room(a.sequences.count());
  const std::span<const Sequence> active = FinishIdle(a.y, a.sequences, room);
  threads.ForEach(active.size() * tasks_per_sequence, [&](int64_t task) {
    const Sequence& s = active[task / tasks_per_sequence];
    const int64_t group = task % tasks_per_sequence / tasks_per_group;
    const int64_t in_group = task % tasks_per_group * per_task;
    const int64_t first = group * per_group + in_group;
    const int64_t count = std::min(per_task, per_group - in_group);
    ZeroPaddingOfHeads(a, s, first, count);
    if (s.length >= kMinChunkedLength) return ChunkedScan(a, count).Run(s, first);
    const Recurrence recurrence(a);
    for (int64_t head = first; head < first + count; ++head) recurrence.Run({a, s, head});
  });
}

void Run(const SsmArgs& a, Threads& threads) {
  if (FinishIfEmpty(a.y, a.sequences)) return;
  const bool chunks =
      a.sequences.width >= kMinChunkedLength && a.decays_per_head() && !a.sequences.speculative();
  chunks ? RunInChunks(a, threads) : RunTokenByToken(a, threads);
}

void MambaChunkScan(Call& call, Threads& threads) { Run(ReadChunkScanArgs(call), threads); }
void SelectiveStateUpdate(Call& call, Threads& threads) { Run(ReadSsmArgs(call), threads); }

JAXOPS_HANDLER("mamba_chunk_scan", MambaChunkScan);
JAXOPS_HANDLER("selective_state_update", SelectiveStateUpdate);

}  // namespace
}  // namespace jaxops
