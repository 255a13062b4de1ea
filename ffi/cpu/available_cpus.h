#pragma once

#include <string>

namespace jaxops {

// How many threads this process can keep running: the CPUs that it may use, within the quotas of
// its cgroups. Tests lay out a /proc and a /sys of their own under `root`.
int AvailableCpus(const std::string& root = "");

}  // namespace jaxops
