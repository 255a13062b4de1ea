#include "cpu/available_cpus.h"

#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <thread>

#include "cpu/thread_pool.h"

namespace jaxops {
namespace {

constexpr int64_t kUnlimited = kMaxThreads;

int64_t AllowedCpus() {
#if defined(__linux__)
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof(cpus), &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::thread::hardware_concurrency();
}

bool Lists(const std::string& comma_separated, const std::string& word) {
  return ("," + comma_separated + ",").find("," + word + ",") != std::string::npos;
}

// Rounded down: a spinning worker takes a whole CPU, and past the quota every thread is stopped.
int64_t QuotaOf(const std::string& cgroup) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(cgroup + "/cpu.max") >> quota >> period)) {
    std::ifstream(cgroup + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kUnlimited;  // No quota is "max", or -1.
}

// The path of this process's cgroup. Version 2 has one for all controllers, and names none.
std::string OwnCgroup(const std::string& root, const std::string& controller) {
  std::ifstream lines(root + "/proc/self/cgroup");
  std::string id, controllers, path;
  while (getline(lines, id, ':') && getline(lines, controllers, ':') && getline(lines, path)) {
    if (Lists(controllers, controller)) return path;
  }
  return "";
}

// mountinfo writes a space or a backslash as \ooo.
std::string Unescaped(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != std::string::npos; ++at) {
    path.replace(at, 4, 1,
                 static_cast<char>(std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8)));
  }
  return path;
}

// The least quota from the cgroup `own` up to `top`, which is mounted at `folder`.
int64_t LeastQuota(std::string own, std::string top, const std::string& folder) {
  if (top == "/") top.clear();
  if (!(own + "/").starts_with(top + "/") || own.starts_with("/..")) return kUnlimited;
  int64_t least = QuotaOf(folder);
  for (own.erase(0, top.size()); !own.empty(); own.erase(own.rfind('/'))) {
    least = std::min(least, QuotaOf(folder + own));
  }
  return least;
}

}  // namespace

int AvailableCpus(const std::string& root) {
  int64_t cpus = AllowedCpus();
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; getline(mounts, line);) {
    std::istringstream fields(line);
    std::string other, top, folder, type, options;
    fields >> other >> other >> other >> top >> folder;
    while (fields >> other && other != "-") {
    }
    fields >> type >> other >> options;
    if (type == "cgroup2" || (type == "cgroup" && Lists(options, "cpu"))) {
      const std::string own = OwnCgroup(root, type == "cgroup" ? "cpu" : "");
      cpus = std::min(cpus, LeastQuota(own, Unescaped(top), root + Unescaped(folder)));
    }
  }
  return std::clamp<int64_t>(cpus, 1, kMaxThreads);
}

}  // namespace jaxops
