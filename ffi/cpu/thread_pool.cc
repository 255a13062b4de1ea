// A decode step is hundreds of loops of some tens of microseconds, about what waking a thread
// costs. So workers spin briefly between loops before they sleep. A caller works too, and waits
// only for workers that have started, so a sleeping or descheduled one delays nobody.
#include "cpu/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "common/tensor.h"
#include "cpu/available_cpus.h"
#include "cpu/shares.h"

namespace jaxops {
namespace {

// Longer than XLA's own ops take between two products of a prompt.
constexpr std::chrono::microseconds kSpinBeforeSleep{2000};
constexpr unsigned kSpinsBetweenYields = 512;    // Longer than the gaps in a decode step.
constexpr int64_t kMaxFetchedBytes = 384 << 10;  // What stays in a core's own cache.

// Spins until `done()`, giving the core away whenever another thread wants it.
template <typename Done>
void SpinUntil(Done done) {
  for (unsigned spins = 1; !done(); ++spins) {
    if (spins % kSpinsBetweenYields == 0) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
}

// How floats are rounded and flushed. On x86 the whole fenv_t takes hundreds of cycles to move.
#if defined(__x86_64__)
struct FloatMode {
  static constexpr unsigned kFlags = 0x3F;  // What has happened, and not a setting.
  const unsigned bits = _mm_getcsr();
  void Adopt() const {
    if ((_mm_getcsr() ^ bits) & ~kFlags) _mm_setcsr(bits);
  }
};
#else
struct FloatMode {
  std::fenv_t environment;
  FloatMode() { fegetenv(&environment); }
  void Adopt() const { fesetenv(&environment); }
};
#endif

class Job {
 public:
  Job(const Loop& loop, int threads) : loop_(loop), shares_(loop_, threads) {}

  // Workers flush denormals exactly when the caller does, or results would depend on timing.
  void AdoptEnvironment() const { mode_.Adopt(); }

  // The caller is thread 0.
  int FirstShare(int thread) const { return thread % shares_.count(); }

  Upcoming UpcomingFor(int thread) const {
    const int64_t share = loop_.upcoming.bytes / shares_.count();
    return {loop_.upcoming.address + FirstShare(thread) * share, std::min(share, kMaxFetchedBytes)};
  }

  // Runs one range. Returns false if it found none.
  bool Step(int& share, bool is_caller) {
    const Shares::Range range = shares_.Take(share, is_caller);
    try {
      if (range) loop_.body(loop_.context, range.begin, range.end);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    return bool(range);
  }

  void RethrowError() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const Loop loop_;
  const FloatMode mode_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
  Shares shares_;
};

class alignas(64) Worker {
 public:
  // Offers the job, unless the worker has another. `thread` is the worker's number, from 1.
  bool Offer(Job& job, int thread) {
    uintptr_t idle = 0;
    if (mailbox_.load(std::memory_order_relaxed) != idle) return false;
    if (!mailbox_.compare_exchange_strong(idle, Offered(job))) return false;
    if (asleep_.load()) Wake(thread);
    return true;
  }

  // Takes the offer back, or waits until the worker has left the job.
  void Dismiss(Job& job) {
    uintptr_t offered = Offered(job);
    if (mailbox_.compare_exchange_strong(offered, 0)) return;
    SpinUntil([&] { return mailbox_.load() != (Offered(job) | kAccepted); });
  }

 private:
  static constexpr uintptr_t kAccepted = 1;
  static uintptr_t Offered(Job& job) { return reinterpret_cast<uintptr_t>(&job); }

  void Wake(int thread) {
    const std::lock_guard lock(mutex_);
    if (!started_) {
      try {
        std::thread([this, thread] { Work(thread); }).detach();
        started_ = true;
      } catch (const std::system_error&) {
        // Out of threads: the offer is never accepted, and the caller does the work.
      }
    }
    asleep_.store(false);
    woken_.notify_one();
  }

  // Between a decode step's products the caller runs small ops alone, and memory would be idle.
  void Fetch(Upcoming& upcoming) const {
    for (; upcoming.bytes > 0 && mailbox_.load(std::memory_order_relaxed) == 0;
         upcoming.bytes -= 64, upcoming.address += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(upcoming.address), 0, 2);
    }
  }

  void Work(int thread) {
    for (Upcoming upcoming;;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinBeforeSleep;
      uintptr_t offer;
      SpinUntil([&, spins = 0u]() mutable {
        return (offer = mailbox_.load()) != 0 ||
               (++spins % kSpinsBetweenYields == 0 && std::chrono::steady_clock::now() > deadline);
      });
      if (offer == 0) {
        std::unique_lock lock(mutex_);
        asleep_.store(true);
        woken_.wait(lock, [&] { return !asleep_.load() || mailbox_.load() != 0; });
        asleep_.store(false);
      } else if (mailbox_.compare_exchange_strong(offer, offer | kAccepted)) {
        Job& job = *reinterpret_cast<Job*>(offer);
        job.AdoptEnvironment();
        for (int share = job.FirstShare(thread); job.Step(share, false);) {
        }
        if (const Upcoming next = job.UpcomingFor(thread); next.bytes) upcoming = next;
        mailbox_.store(0);
        Fetch(upcoming);
      }
    }
  }

  std::atomic<uintptr_t> mailbox_{0};  // Zero, or a job's address, with kAccepted once it runs.
  std::atomic<bool> asleep_{true};
  bool started_ = false;
  std::mutex mutex_;
  std::condition_variable woken_;
};

}  // namespace

void RunOnPool(const Loop& loop, int threads) {
  const int wanted = ThreadsFor(loop, threads) - 1;
  if (wanted <= 0) return loop.body(loop.context, 0, loop.count);

  // Never freed: detached workers outlive static destructors.
  static Worker* const workers = new Worker[kMaxThreads];
  static const int cpus = AvailableCpus();
  const int pool = std::max(threads, cpus) - 1;
  Job job(loop, wanted + 1);
  Worker* hired[kMaxThreads];
  int count = 0, share = 0;
  do {  // Workers that other callers hold may come free while this loop runs.
    for (int i = 0; i < pool && count < wanted; ++i) {
      if (workers[i].Offer(job, i + 1)) hired[count++] = &workers[i];
    }
  } while (job.Step(share, true));
  for (int i = 0; i < count; ++i) hired[i]->Dismiss(job);
  job.RethrowError();
}

}  // namespace jaxops
