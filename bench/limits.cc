// Probes of one core's limits, compiled for this very CPU by limits.py.
#include <cstdint>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats [[gnu::vector_size(kBytes), gnu::aligned(4)]] = float;

// Several streams at once, and prefetched: a core reads faster so than straight through.
extern "C" float read_memory(const float* data, int64_t count) {
  constexpr int kStreams = 4, kLanes = kBytes / 4, kAhead = 512;
  const int64_t length = count / kStreams;
  Floats sums[kStreams] = {};
  for (int64_t i = 0; i + kLanes <= length; i += kLanes) {
    for (int s = 0; s < kStreams; ++s) {
      __builtin_prefetch(data + s * length + i + kAhead, 0, 2);
      sums[s] += *reinterpret_cast<const Floats*>(data + s * length + i);
    }
  }
  return (sums[0] + sums[1] + sums[2] + sums[3])[0];
}

// Returns the operations done; `sink` keeps the compiler from dropping them.
extern "C" int64_t multiply_add(int64_t steps, float* sink) {
  constexpr int kChains = 12;
  Floats chains[kChains];
  const Floats factor = *sink + Floats{};
  for (int c = 0; c < kChains; ++c) chains[c] = factor + static_cast<float>(c);
  for (int64_t step = 0; step < steps; ++step) {
    for (int c = 0; c < kChains; ++c) chains[c] = chains[c] * factor + factor;
  }
  for (int c = 0; c < kChains; ++c) *sink += chains[c][c % 4];
  return steps * kChains * (kBytes / 4) * 2;
}
