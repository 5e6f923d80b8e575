// Counts the memory that a launch moves, by listening to AddressSanitizer's checks.
//
// The model is a cache that holds everything during a launch and nothing between two: a sector
// costs 32 bytes if the launch reads it, and 32 more if it writes it.
#include "traffic.h"

#include <unordered_set>
#include <utility>

// The bounds of this library, which holds shared memory and the threads' stacks.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

namespace emulator::traffic {
namespace {

constexpr uintptr_t kSectorBytes = 32;
std::unordered_set<uintptr_t> sectors;
uintptr_t arguments_from;

void touch(uintptr_t address, size_t size, bool writes) {
  constexpr uintptr_t kArgumentBytes = 1 << 16;
  if (address >= uintptr_t(__ehdr_start) && address < uintptr_t(_end)) return;
  if (address - arguments_from < kArgumentBytes) return;
  is_listening = false;  // the set's own code may be shared with an instrumented file
  for (uintptr_t at = address / kSectorBytes; at * kSectorBytes < address + size; ++at) {
    sectors.insert(at * 2 + writes);
  }
  is_listening = true;
}

}  // namespace

bool is_listening = false;

void start(const void* stack) { arguments_from = uintptr_t(stack); }

int64_t finish() { return std::exchange(sectors, {}).size() * kSectorBytes; }

// The linker's --wrap sends the checks here.
#define LISTEN(name, size, writes)                        \
  extern "C" void __real_##name(uintptr_t, size_t);       \
  extern "C" void __wrap_##name(uintptr_t at, size_t N) { \
    if (is_listening) touch(at, size, writes);            \
    __real_##name(at, N);                                 \
  }
#define LISTEN_TO_SIZE(size) \
  LISTEN(__asan_load##size, size, false) LISTEN(__asan_store##size, size, true)
LISTEN_TO_SIZE(1)
LISTEN_TO_SIZE(2)
LISTEN_TO_SIZE(4)
LISTEN_TO_SIZE(8)
LISTEN_TO_SIZE(16)
LISTEN_TO_SIZE(N)

}  // namespace emulator::traffic
