#include "threads.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "traffic.h"

namespace emulator {
namespace {

// A place to resume. swapcontext would cost a system call for each switch.
struct Fiber {
  void* registers[5];
};

[[gnu::noipa]] void resume(Fiber& fiber) { __builtin_longjmp(fiber.registers, 1); }

[[gnu::noipa]] void switch_fibers(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.registers) == 0) resume(to);
}

Fiber scheduler, fibers[kMaxThreads], *running;

class Block {
 public:
  static inline Block* current;

  Block(bool backwards, bool counts_bytes, const std::function<void()>& kernel)
      : backwards_(backwards), counts_bytes_(counts_bytes), kernel_(kernel) {}

  void run() {
    current = this;
    started_ = finished_ = 0;
    for (unsigned fibers_used = 0; finished_ < blockDim.x;) {
      if (released_.empty()) {
        require(started_ < blockDim.x, "some threads wait for one that never arrives");
        running = &fibers[fibers_used];
        enter(fibers_used++);
      } else {
        running = released_.back();
        released_.pop_back();
        switch_fibers(scheduler, *running);
      }
    }
  }

  void synchronize() { wait(at_barrier_, blockDim.x); }

  // Returns the values of the whole warp.
  const uint32_t* share(uint32_t value) {
    const unsigned warp = threadIdx.x / kWarpSize;
    // Two sets of slots, because a lane can be one shuffle ahead of another but never two.
    uint32_t* slots = slots_[shuffles_[threadIdx.x]++ % 2];
    slots[threadIdx.x] = value;
    wait(at_shuffle_[warp], kWarpSize);
    return slots + warp * kWarpSize;
  }

 private:
  using Waiters = std::vector<Fiber*>;

  [[gnu::noipa]] static void enter(unsigned index) {
    alignas(64) static char stacks[kMaxThreads][64 << 10];
    static unsigned fibers_made = 0;
    if (index < fibers_made) return switch_fibers(scheduler, fibers[index]);
    static ucontext_t fresh;
    getcontext(&fresh);
    fresh.uc_stack = {stacks[fibers_made++], 0, sizeof(stacks[0])};
    makecontext(&fresh, serve, 0);
    if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&fresh);
  }

  static void serve() {
    for (;; switch_fibers(*running, scheduler)) current->start_threads();
  }

  // Threads that never wait share one fiber.
  void start_threads() {
    for (; started_ < blockDim.x && released_.empty(); ++finished_) {
      threadIdx = backwards_ ? blockDim.x - ++started_ : started_++;
      traffic::is_listening = counts_bytes_;
      kernel_();
      traffic::is_listening = false;
    }
  }

  void wait(Waiters& waiters, unsigned expected) {
    traffic::is_listening = false;
    if (waiters.size() + 1 == expected) {
      released_.insert(released_.end(), waiters.begin(), waiters.end());
      waiters.clear();
    } else {
      const dim3 thread = threadIdx;
      waiters.push_back(running);
      switch_fibers(*running, scheduler);
      threadIdx = thread;
    }
    traffic::is_listening = counts_bytes_;
  }

  const bool backwards_, counts_bytes_;
  const std::function<void()>& kernel_;
  unsigned started_, finished_;
  Waiters released_, at_barrier_, at_shuffle_[kMaxThreads / kWarpSize];
  uint32_t slots_[2][kMaxThreads];
  uint8_t shuffles_[kMaxThreads] = {};
};

}  // namespace

void require(bool condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "emulator: %s\n", message);
  abort();
}

int64_t run_blocks(unsigned blocks, unsigned threads, bool backwards, bool counts_bytes,
                   const std::function<void()>& kernel) {
  Block block(backwards, counts_bytes, kernel);
  traffic::start(&block);
  blockDim = threads;
  for (unsigned index = 0; index < blocks; ++index) {
    blockIdx = backwards ? blocks - 1 - index : index;
    block.run();
  }
  return traffic::finish();
}

void synchronize_block() { Block::current->synchronize(); }

uint32_t exchange(uint32_t value, unsigned source_lane) {
  return Block::current->share(value)[source_lane];
}

uint32_t lanes_with(uint32_t value) {
  const uint32_t* values = Block::current->share(value);
  uint32_t lanes = 0;
  for (unsigned lane = 0; lane < kWarpSize; ++lane)
    lanes |= uint32_t{values[lane] == value} << lane;
  return lanes;
}

}  // namespace emulator
