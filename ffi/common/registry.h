// The handlers of one library, by name. Each op's file adds its own, so no list is kept by hand.
#pragma once

#include <map>
#include <string_view>

#include "common/call.h"

namespace jaxops {

// `Context` is what a platform runs work on: threads, or a stream.
template <typename Context>
using Handlers = std::map<std::string_view, void (*)(Call&, Context&)>;

template <typename Context>
Handlers<Context>& Registry() {
  static Handlers<Context> handlers;
  return handlers;
}

template <typename Context>
bool Register(std::string_view name, void (*handler)(Call&, Context&)) {
  return Registry<Context>().emplace(name, handler).second;
}

#define JAXOPS_HANDLER(name, handler) \
  [[maybe_unused]] const bool k##handler##IsRegistered = ::jaxops::Register(name, handler)

}  // namespace jaxops
