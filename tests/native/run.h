#pragma once

#include "case.h"
#include "cpu/isa.h"

namespace jaxops::test {

// Calls the case's handler and returns its results; what the handler throws comes through.
//
// Every buffer ends where an inaccessible page begins, and operands are read-only, so a stray
// access ends the program, which then names the case. Results start as bytes of `junk`.
std::vector<Array> Run(const Handlers<Threads>& handlers, const Case& c, int threads, char junk);
// The same, on any kind of threads.
std::vector<Array> Run(const Handlers<Threads>& handlers, const Case& c, Threads threads,
                       char junk);

// The memory of the results of the case that is running.
const std::vector<std::span<const char>>& RunningResults();

}  // namespace jaxops::test
