#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator::traffic {

// Whether an access counts. The emulator's own do not.
extern bool is_listening;

// A launch's arguments lie on the host's stack, from `stack` up.
void start(const void* stack);
// The bytes moved since `start`.
int64_t finish();

}  // namespace emulator::traffic
