// Runs the threads of a block, one at a time.
//
// Each thread runs until it must wait at a barrier or a shuffle, and threads that are released run
// before any new one starts. Threads thus drift as far apart as CUDA allows, which turns a missing
// barrier into a wrong result, every time.
#pragma once

#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
inline dim3 threadIdx, blockIdx, blockDim;

namespace emulator {

constexpr unsigned kMaxThreads = 1024, kWarpSize = 32;

void require(bool condition, const char* message);

// Returns the bytes that the blocks moved, or 0 unless asked to count them.
int64_t run_blocks(unsigned blocks, unsigned threads, bool backwards, bool counts_bytes,
                   const std::function<void()>& kernel);

void synchronize_block();
// Each of these waits for the whole warp.
uint32_t exchange(uint32_t value, unsigned source_lane);
uint32_t lanes_with(uint32_t value);

}  // namespace emulator
