// Finds races, and reads of what nothing wrote, whatever order the threads happen to run in.
//
// Each piece of writable memory remembers its last write and its last read. An earlier access
// comes before this one only if a barrier that spans both threads lies between them.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace ptx {

enum class Access { kRead, kWrite, kAtomic, kStartOfCopy, kEndOfCopy };
enum Scope { kOneThread, kOneWarp, kOneBlock, kOneCluster, kWholeGrid, kScopes };

// Ticks at every barrier and launch. 0 means never.
using Time = uint32_t;
constexpr Time kBeforeAnyLaunch = 1;

// Threads are numbered as block << kBlockShift | thread.
constexpr int kBlockShift = 10;

// What the threads of one warp know to be in the past.
struct Viewpoint {
  const Time* now;
  uint32_t first_thread, cluster_size;
  std::array<Time, kScopes> last_barrier;  // That spanned each scope.

  void PassBarrier(Scope scope) {
    for (int within = kOneWarp; within <= scope; ++within) last_barrier[within] = *now;
  }
};

class History {
 public:
  void Reset(int64_t bytes, bool written);
  // Throws a Fault if the access races, or reads what was never written.
  void Record(const Viewpoint& view, int lane, int64_t offset, int bytes, Access access);
  // By a copy or fill, between launches.
  void RecordHostWrite(int64_t offset, int64_t bytes);
  // Or -1 if there is none.
  int64_t FirstUnwrittenByte() const;

 private:
  // One access, or several that are in no order; then `spread` says how far apart they were.
  struct Touch {
    uint32_t thread = 0;
    Time time : 27 = 0;
    uint32_t spread : 3 = kOneThread;
    uint32_t atomic : 1 = false;
    uint32_t in_flight : 1 = false;
  };
  struct Piece {
    Touch write, read;
  };

  static Scope Apart(Touch earlier, uint32_t thread, const Viewpoint& view);
  void SplitAt(int64_t boundaries);

  int64_t bytes_ = 0;
  int piece_shift_ = 4;  // Pieces are as large as the smallest access so far.
  std::vector<Piece> pieces_;
};

}  // namespace ptx
