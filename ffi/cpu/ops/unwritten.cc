// Leaves its result as XLA allocated it, so that the pages of a large one are not made resident.
#include "cpu/kernel.h"

namespace jaxops {
namespace {

void Unwritten(Call&, Threads&) {}

JAXOPS_HANDLER("unwritten", Unwritten);

}  // namespace
}  // namespace jaxops
