// The one symbol that an instruction set's library exports.
#include "common/registry.h"
#include "cpu/threads.h"

extern "C" [[gnu::visibility("default")]] const jaxops::Handlers<jaxops::Threads>*
jaxops_handlers() {
  return &jaxops::Registry<jaxops::Threads>();
}
