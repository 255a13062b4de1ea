#include "run.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <list>

#include "cpu/thread_pool.h"

#if defined(__powerpc64__)
// Replaces glibc's, which has an instruction that POWER8 runs but QEMU 7.2's model of it does not.
extern "C" [[gnu::visibility("default")]] int fesetenv(const fenv_t* environment) noexcept {
  __builtin_mtfsf(0xFF, *environment);
  return 0;
}
#endif

namespace jaxops::test {
namespace {

// An array's memory, between two inaccessible pages. It touches the second; what is left before
// it holds canaries.
class GuardedBuffer {
 public:
  GuardedBuffer(const Array& array, char junk)
      : size_(array.ByteCount()), room_(RoundUp(size_, kPage)) {
    void* pages = mmap(nullptr, room_ + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    start_ = static_cast<char*>(pages) + kPage;
    mprotect(start_, room_, PROT_READ | PROT_WRITE);
    std::memset(start_, kCanary, slack());
    std::memset(data(), junk, size_);
    ASAN_POISON_MEMORY_REGION(start_, slack());
  }
  GuardedBuffer(const GuardedBuffer&) = delete;
  ~GuardedBuffer() {
    ASAN_UNPOISON_MEMORY_REGION(start_, slack());
    munmap(start_ - kPage, room_ + 2 * kPage);
  }

  char* data() const { return start_ + slack(); }
  void ForbidWrites() const { mprotect(start_, room_, PROT_READ); }

  bool CanariesLive() const {
    ASAN_UNPOISON_MEMORY_REGION(start_, slack());
    static const std::string canaries(kPage, kCanary);
    return std::memcmp(start_, canaries.data(), slack()) == 0;
  }

 private:
  static inline const int64_t kPage = sysconf(_SC_PAGESIZE);
  static constexpr char kCanary = '\xFF';  // NaN in every float type, should a kernel read it.

  int64_t slack() const { return room_ - size_; }

  const int64_t size_, room_;
  char* start_;
};

class CaseAttributes final : public Attributes {
 public:
  explicit CaseAttributes(const Case& c) : case_(c) {
    for (const Array& operand : c.operands) names_ += (names_.empty() ? "" : ",") + operand.name;
  }

  bool Has(std::string_view name) const override {
    const std::string key(name);
    return case_.ints.contains(key) || case_.floats.contains(key) || case_.strings.contains(key);
  }
  int64_t Int(std::string_view name) const override { return Get(case_.ints, name); }
  double Float(std::string_view name) const override { return Get(case_.floats, name); }
  std::string_view String(std::string_view name) const override {
    return name == "operands" ? names_ : Get(case_.strings, name);
  }

 private:
  template <typename T>
  static const T& Get(const std::map<std::string, T>& values, std::string_view name) {
    const auto found = values.find(std::string(name));
    if (found == values.end()) throw std::runtime_error("the case lacks " + std::string(name));
    return found->second;
  }

  const Case& case_;
  std::string names_;
};

const Case* running = nullptr;
std::vector<std::span<const char>> running_results;

void NameRunningCase(int signal) {
  if (running) std::fprintf(stderr, "%s in %s\n", strsignal(signal), running->Describe().c_str());
  _exit(128 + signal);
}

// While it lives, a crash names the case.
struct CrashReport {
  explicit CrashReport(const Case& c) {
    running = &c;
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT}) {
      std::signal(fault, NameRunningCase);
    }
  }
  ~CrashReport() { running = nullptr; }
};

// As XLA's threads do, on the architectures that can.
void FlushSubnormals() {
#if defined(__x86_64__)
  // QEMU 7.2 would also flush float16 subnormals as it converts them, which no CPU does.
  if (std::getenv("UNDER_QEMU")) return;
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  uint64_t control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
}

void Append(const Array& array, const GuardedBuffer& memory, Buffers& buffers) {
  buffers.items[buffers.count++] = {memory.data(), array.dtype,
                                    static_cast<int>(array.shape.size()), array.shape.data()};
}

}  // namespace

std::vector<Array> Run(const Handlers<Threads>& handlers, const Case& c, int threads, char junk) {
  return Run(handlers, c, Threads(threads, RunOnPool), junk);
}

const std::vector<std::span<const char>>& RunningResults() { return running_results; }

std::vector<Array> Run(const Handlers<Threads>& handlers, const Case& c, Threads threads,
                       char junk) {
  std::list<GuardedBuffer> memory;
  Buffers inputs, outputs;
  for (const Array& operand : c.operands) {
    const GuardedBuffer& buffer = memory.emplace_back(operand, junk);
    operand.bytes.copy(buffer.data(), operand.ByteCount());
    const auto is_alias = [&](const Array& result) { return result.aliased == inputs.count; };
    if (std::none_of(c.results.begin(), c.results.end(), is_alias)) buffer.ForbidWrites();
    Append(operand, buffer, inputs);
  }
  for (const Array& result : c.results) {
    const bool is_new = result.aliased == kNone;
    Append(result,
           is_new ? memory.emplace_back(result, junk) : *std::next(memory.begin(), result.aliased),
           outputs);
  }

  const CrashReport report(c);
  const CaseAttributes attributes(c);
  Call call(inputs, outputs, attributes);
  running_results.clear();
  for (int i = 0; i < outputs.count; ++i) {
    running_results.emplace_back(static_cast<char*>(outputs.items[i].data),
                                 c.results[i].ByteCount());
  }
  // A new thread has no scratch memory left from a larger case, in which an overrun could hide.
  std::async(std::launch::async, [&] {
    FlushSubnormals();
    handlers.at(c.kernel)(call, threads);
  }).get();

  for (const GuardedBuffer& buffer : memory) {
    if (!buffer.CanariesLive()) throw std::runtime_error("it wrote before a buffer's start");
  }
  std::vector<Array> results = c.results;
  for (int i = 0; i < outputs.count; ++i) {
    results[i].bytes.assign(static_cast<char*>(outputs.items[i].data), results[i].ByteCount());
  }
  return results;
}

}  // namespace jaxops::test
