// many_cores FOLDER ISA: plays the hot loops of real models on 64 imagined threads, which take
// turns, and counts the threads that get work and those that write any one cache line.
#include <cstdio>
#include <cstring>
#include <set>

#include "cases/suite.h"
#include "cpu/shares.h"

namespace jaxops::test {
namespace {

constexpr int kThreads = 64, kLine = 64;
constexpr size_t kMaxWriters = 8;

// Of one call.
struct Counts {
  size_t workers = 0;  // In its widest loop.
  size_t writers = 0;  // Of its most shared line: of a result, or a share's counter.
} counts;

// Who has changed each line of the results.
class Writes {
 public:
  Writes() {
    for (const std::span<const char> result : RunningResults()) {
      before_.emplace_back(result.begin(), result.end());
    }
  }

  void Note(int thread) {
    for (size_t i = 0; i < before_.size(); ++i) {
      const std::span<const char> now = RunningResults()[i];
      for (size_t at = 0, size; at < now.size(); at += size) {
        const uintptr_t address = reinterpret_cast<uintptr_t>(&now[at]);
        size = std::min<size_t>(kLine - address % kLine, now.size() - at);
        if (std::memcmp(&now[at], &before_[i][at], size) == 0) continue;
        std::memcpy(&before_[i][at], &now[at], size);
        Note(thread, address / kLine);
      }
    }
  }

  void Note(int thread, uintptr_t line) {
    lines_[line].insert(thread);
    counts.writers = std::max(counts.writers, lines_[line].size());
  }

 private:
  std::vector<std::string> before_;
  std::map<uintptr_t, std::set<int>> lines_;
};

// Every fifth thread takes three turns over a range, so that the others come to help it.
void Play(const Loop& loop, int allowed) {
  const int threads = ThreadsFor(loop, allowed);
  Shares shares(loop, threads);
  Writes writes;
  std::map<int, int> share_of;  // For each thread that has not left.
  for (int thread = 0; thread < threads; ++thread) share_of[thread] = thread;
  std::set<int> workers;
  for (int turn = 0; !share_of.empty(); ++turn) {
    for (auto at = share_of.begin(); at != share_of.end();) {
      auto& [thread, share] = *at++;
      if (thread % 5 == 4 && turn % 3) continue;
      if (const Shares::Range range = shares.Take(share, thread == 0)) {
        loop.body(loop.context, range.begin, range.end);
        writes.Note(thread);
        writes.Note(thread, share);
        workers.insert(thread);
      } else {
        share_of.erase(int{thread});
      }
    }
  }
  counts.workers = std::max(counts.workers, workers.size());
}

auto Linear(int64_t tokens, int64_t rows, int64_t width) {
  return [=](Builder& b) {
    b.Normals("x", kF32, {tokens, width});
    b.Input("weight", kU8, {rows, width / 32 * 18}, std::string(rows * width / 32 * 18, 0x21));
    b.SetString("format", "q4_0");
    b.SetInt("exact", false);
    b.Output("out", kF32, {tokens, rows});
  };
}

auto Attention(int64_t queries, int64_t keys, int64_t heads, int64_t kv_heads) {
  return [=](Builder& b) {
    b.Normals("query", kF32, {queries, heads, 64});
    for (const char* name : {"cached_key", "cached_value"})
      b.Normals(name, kF16, {kv_heads, keys, 64});
    b.SetFloat("scale", 0.125);
    b.SetInt("right", 0);
    b.SetInt("residual", false);
    b.Output("out", kF32, {queries, heads, 64});
  };
}

auto Scan(int64_t tokens) {
  return [=](Builder& b) {
    b.Normals("x", kF32, {1, tokens, 48, 64});
    b.Floats("dt", kF32, {1, tokens, 48, 1}, [] { return 0.1f; });
    for (const char* name : {"B", "C"}) b.Normals(name, kF32, {1, tokens, 1, 128});
    b.Normals("own_state", kF32, {48, 64, 128});
    b.Floats("A", kF32, {48, 1, 1}, [] { return -1.0f; });
    b.SetInt("dt_softplus", false);
    b.Output("y", kF32, {1, tokens, 48, 64});
    b.AliasedOutput("own_state");
  };
}

void Norm(Builder& b) {
  b.Normals("x", kF32, {4, 2048});
  b.SetFloat("eps", 1e-5);
  b.SetInt("groups", 1);
  b.Output("out", kF32, {4, 2048});
}

const struct {
  const char *what, *kernel;
  std::function<void(Builder&)> build;
  size_t least_workers, most_workers;
} kCalls[] = {
    {"one token by 2048 x 2048", "linear", Linear(1, 2048, 2048), 64, 64},
    {"one token by 576 x 576", "linear", Linear(1, 576, 576), 8, 20},
    {"16 tokens by 2048 x 2048", "linear", Linear(16, 2048, 2048), 32, 64},
    {"a prompt by 2048 x 2048", "linear", Linear(256, 2048, 2048), 32, 64},
    {"one query, 2048 keys", "attention", Attention(1, 2048, 32, 32), 32, 64},
    {"one query, 16 keys", "attention", Attention(1, 16, 9, 3), 1, 1},
    {"a prompt's attention", "attention", Attention(256, 256, 15, 5), 64, 64},
    {"a prompt's scan", "mamba_chunk_scan", Scan(64), 48, 64},
    {"a step of the scan", "selective_state_update", Scan(1), 16, 48},
    {"four tokens' norm", "rms_norm", Norm, 1, 1},
};

}  // namespace
}  // namespace jaxops::test

int main(int count, char** arguments) {
  using namespace jaxops;
  using namespace jaxops::test;
  Require(count == 3, "usage: many_cores FOLDER ISA");
  const Handlers<Threads>& handlers = OpenIsa(arguments[1], arguments[2]);
  bool passed = true;
  for (const auto& call : kCalls) {
    const Case c = Suite(handlers).Make(call.kernel, call.build);
    counts = {};
    const std::vector<Array> results = Run(handlers, c, Threads(kThreads, Play), /*junk=*/0x6B);
    const bool is_right = results[0].bytes == c.results[0].bytes && counts.writers <= kMaxWriters &&
                          counts.workers >= call.least_workers &&
                          counts.workers <= call.most_workers;
    std::printf("%s%s: %zu threads work, and at most %zu write one line\n",
                is_right ? "" : "FAILED ", call.what, counts.workers, counts.writers);
    passed &= is_right;
  }
  return !passed;
}
