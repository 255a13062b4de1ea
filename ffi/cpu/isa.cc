#include "cpu/isa.h"

#include <dlfcn.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <stdexcept>

namespace jaxops {
namespace {

struct Candidate {
  std::string_view name;
  bool runs;
  bool preferred = true;  // To those before it.
};

#if defined(__x86_64__)
// clang's __builtin_cpu_supports does not know it before version 19.
bool HasF16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#elif defined(__APPLE__)
bool SystemReports(const char* feature) {
  int value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value != 0;
}
#endif

// Each extends the one before it, and takes from it the kernels that it does not build itself.
std::vector<Candidate> Candidates() {
  std::vector<Candidate> candidates = {{"portable", true}};
#if defined(__x86_64__)
#define HAS(feature) (__builtin_cpu_supports(feature) != 0)
  const bool avx2 = HAS("avx2") && HAS("fma") && HasF16c() && HAS("bmi") && HAS("bmi2");
  candidates.push_back({"avx2", avx2});
  candidates.push_back(
      {"avx512", HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")});
  candidates.push_back({"avx512_vnni", HAS("avx512vnni")});
  // Intel's bf16 dot product is slower than its two float32 multiply-adds.
  candidates.push_back({"avx512_bf16", HAS("avx512bf16"), __builtin_cpu_is("amd") != 0});
#undef HAS
#elif defined(__aarch64__)
  candidates.push_back({"neon", true});
  // Sums must be float32, so neon_fp16 needs more than plain half-precision arithmetic.
#if defined(__APPLE__)
  candidates.push_back({"neon_dotprod", SystemReports("hw.optional.arm.FEAT_DotProd")});
  candidates.push_back({"neon_fp16", SystemReports("hw.optional.arm.FEAT_FHM")});
  candidates.push_back({"neon_i8mm", SystemReports("hw.optional.arm.FEAT_I8MM")});
#elif defined(__linux__)
  candidates.push_back({"neon_dotprod", (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0});
  candidates.push_back({"neon_fp16", (getauxval(AT_HWCAP) & HWCAP_ASIMDFHM) != 0});
  candidates.push_back({"neon_i8mm", (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0});
#endif
#elif defined(__powerpc64__) && defined(__LITTLE_ENDIAN__)
  candidates.push_back({"vsx", true});
#if defined(__linux__)
  candidates.push_back({"vsx_power9", (getauxval(AT_HWCAP2) & PPC_FEATURE2_ARCH_3_00) != 0});
#endif
#endif
  return candidates;
}

std::vector<Candidate> Runnable() {
  std::vector<Candidate> candidates = Candidates();
  const auto runs = [](const Candidate& candidate) { return candidate.runs; };
  candidates.erase(std::find_if_not(candidates.begin(), candidates.end(), runs), candidates.end());
  return candidates;
}

}  // namespace

bool IsKnownArchitecture() { return Candidates().size() > 1; }

std::vector<std::string_view> RunnableIsas() {
  std::vector<std::string_view> names;
  for (const Candidate& candidate : Runnable()) names.push_back(candidate.name);
  return names;
}

const Handlers<Threads>& OpenIsa(const std::string& folder, std::string_view name) {
  const std::string path = folder + "/libjaxops_" + std::string(name) + ".so";
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "jaxops_handlers") : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  return *reinterpret_cast<const Handlers<Threads>* (*)()>(entry)();
}

std::vector<Isa> LoadIsas(const std::string& folder) {
  std::vector<Isa> isas;
  Handlers<Threads> handlers;
  for (const Candidate& candidate : Runnable()) {
    for (const auto& [name, handler] : OpenIsa(folder, candidate.name)) handlers[name] = handler;
    isas.insert(isas.begin() + (candidate.preferred ? 0 : 1), {candidate.name, handlers});
  }
  return isas;
}

}  // namespace jaxops
