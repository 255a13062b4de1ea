#include "ptx/history.h"

#include <algorithm>
#include <bit>
#include <string>

#include "ptx/program.h"

namespace ptx {
namespace {

[[noreturn]] void FailWithRace(const char* access, uint32_t thread) {
  throw Fault(std::string("a race with a ") + access + " by thread " +
              std::to_string(thread % (1 << kBlockShift)) + " of block " +
              std::to_string(thread >> kBlockShift));
}

}  // namespace

void History::Reset(int64_t bytes, bool written) {
  bytes_ = bytes;
  const Piece fresh = {.write = {.time = written ? kBeforeAnyLaunch : 0}, .read = {}};
  pieces_.assign((bytes + (1 << piece_shift_) - 1) >> piece_shift_, fresh);
}

// Makes pieces small enough that every multiple of `boundaries` starts one.
void History::SplitAt(int64_t boundaries) {
  const int shift = std::countr_zero(uint64_t(boundaries));
  if (shift >= piece_shift_) return;
  std::vector<Piece> finer((bytes_ + (1 << shift) - 1) >> shift);
  for (size_t i = 0; i < finer.size(); ++i) finer[i] = pieces_[i >> (piece_shift_ - shift)];
  pieces_ = std::move(finer);
  piece_shift_ = shift;
}

// The scope of the barrier that is missing between the two, or kOneThread if none is.
inline Scope History::Apart(Touch earlier, uint32_t thread, const Viewpoint& view) {
  if (earlier.time < view.last_barrier[kWholeGrid]) return kOneThread;
  const uint32_t differing = earlier.thread ^ thread;
  Scope scope = differing >= kLanes ? kOneBlock : differing ? kOneWarp : kOneThread;
  if (differing >> kBlockShift) {
    const auto cluster = [&](uint32_t of) { return (of >> kBlockShift) / view.cluster_size; };
    scope = cluster(earlier.thread) == cluster(thread) ? kOneCluster : kWholeGrid;
  }
  scope = std::max(scope, Scope(earlier.spread));
  return earlier.time < view.last_barrier[scope] ? kOneThread : scope;
}

void History::Record(const Viewpoint& view, int lane, int64_t offset, int bytes, Access access) {
  if ((offset | bytes) & ((1 << piece_shift_) - 1)) SplitAt(offset | bytes);
  const uint32_t thread = view.first_thread + lane;
  const bool atomic = access == Access::kAtomic;
  Piece* piece = &pieces_[offset >> piece_shift_];
  for (const Piece* end = piece + (bytes >> piece_shift_); piece < end; ++piece) {
    if (!piece->write.time && (access == Access::kRead || atomic)) {
      throw Fault("a read of unwritten memory");
    }
    if (piece->write.in_flight && access != Access::kEndOfCopy) {
      throw Fault("an access to a copy that was not waited for");
    }
    const Scope from_write = Apart(piece->write, thread, view);
    const Scope from_read = Apart(piece->read, thread, view);
    if (from_write && !(atomic && piece->write.atomic)) FailWithRace("write", piece->write.thread);
    if (access == Access::kRead) {
      piece->read = {thread, *view.now, from_read};
    } else {
      if (from_read) FailWithRace("read", piece->read.thread);
      piece->write = {thread, *view.now, from_write, atomic, access == Access::kStartOfCopy};
    }
  }
}

void History::RecordHostWrite(int64_t offset, int64_t bytes) {
  SplitAt(offset + bytes == bytes_ ? offset : offset | bytes);
  for (int64_t at = offset; at < offset + bytes; at += 1 << piece_shift_) {
    pieces_[at >> piece_shift_].write = {.time = kBeforeAnyLaunch};
  }
}

int64_t History::FirstUnwrittenByte() const {
  const auto found = std::ranges::find_if(pieces_, [](const Piece& p) { return !p.write.time; });
  return found == pieces_.end() ? -1 : (found - pieces_.begin()) << piece_shift_;
}

}  // namespace ptx
