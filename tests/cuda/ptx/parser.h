// Reads the PTX that nvcc writes. Whatever it does not know is a Fault.
#pragma once

#include <string>
#include <string_view>

#include "ptx/program.h"

namespace ptx {

// One kernel's text: the module's shared variables, and then its entry.
std::string EntryOf(std::string_view module, std::string_view name);

// The compute capability that a module was compiled for, such as 90.
int TargetOf(std::string_view module);

Program Parse(std::string_view entry);

}  // namespace ptx
