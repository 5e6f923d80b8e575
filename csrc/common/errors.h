// Python sees std::invalid_argument as ValueError, std::out_of_range as IndexError and
// std::runtime_error as RuntimeError.
#pragma once

#include <sstream>
#include <stdexcept>

namespace tfops {

// Never call this inside parallel_for: the stable ABI drops the text of errors raised there.
template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace tfops
