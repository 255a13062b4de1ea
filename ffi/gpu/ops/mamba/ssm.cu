// mamba_chunk_scan and selective_state_update.
#include "gpu/ops/mamba/chunks.h"
#include "gpu/ops/mamba/recurrence.h"

namespace jaxops::gpu::mamba {
namespace {

void StateUpdate(Call& call, Stream& stream) {
  CopyMovedStates(call, stream);
  const SsmArgs args = ReadSsmArgs(call);
  if (args.sequences.count() == 0) return Zero(stream, args.y, call.rows());
  RunRecurrence(args, stream);
}

void ChunkScan(Call& call, Stream& stream) {
  CopyMovedStates(call, stream);
  const SsmArgs args = ReadChunkScanArgs(call);
  if (args.sequences.count() == 0) return Zero(stream, args.y, call.rows());
  (FitsChunks(args) ? RunChunks : RunRecurrence)(args, stream);
}

JAXOPS_HANDLER("selective_state_update", StateUpdate);
JAXOPS_HANDLER("mamba_chunk_scan", ChunkScan);

}  // namespace
}  // namespace jaxops::gpu::mamba
