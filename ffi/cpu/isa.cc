#include "cpu/isa.h"

#include <dlfcn.h>

#include <stdexcept>

namespace jaxops {
namespace {

struct Candidate {
  std::string_view name;
  bool runs;
  bool preferred = true;  // To those before it.
};

// Each extends the one before it, and takes from it the kernels that it does not build itself.
std::vector<Candidate> Candidates() {
  std::vector<Candidate> candidates = {{"portable", true}};
#if defined(__x86_64__)
#define HAS(feature) (__builtin_cpu_supports(feature) != 0)
  const bool avx2 = HAS("avx2") && HAS("fma") && HAS("f16c") && HAS("bmi") && HAS("bmi2");
  candidates.push_back({"avx2", avx2});
  candidates.push_back(
      {"avx512", HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")});
  candidates.push_back({"avx512_vnni", HAS("avx512vnni")});
  // Intel's bf16 dot product is slower than its two float32 multiply-adds.
  candidates.push_back({"avx512_bf16", HAS("avx512bf16"), __builtin_cpu_is("amd") != 0});
#undef HAS
#endif
  return candidates;
}

const Handlers<Threads>& Open(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "jaxops_handlers") : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  return *reinterpret_cast<const Handlers<Threads>* (*)()>(entry)();
}

}  // namespace

std::vector<Isa> LoadIsas(const std::string& folder) {
  std::vector<Isa> isas;
  Handlers<Threads> handlers;
  for (const Candidate& candidate : Candidates()) {
    if (!candidate.runs) break;
    const std::string path = folder + "/libjaxops_" + std::string(candidate.name) + ".so";
    for (const auto& [name, handler] : Open(path)) handlers[name] = handler;
    isas.insert(isas.begin() + (candidate.preferred ? 0 : 1), {candidate.name, handlers});
  }
  return isas;
}

}  // namespace jaxops
