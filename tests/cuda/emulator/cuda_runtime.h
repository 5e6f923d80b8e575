// Stands in for CUDA's header, so that a host compiler can build the kernels and run them.
//
// Blocks run one after another. Each thread runs until it must wait at a barrier or a shuffle, and
// threads that are released run before any new one starts. Threads thus drift as far apart as CUDA
// allows, which turns a missing barrier into a wrong result, every time.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/macros/Macros.h>
#include <ucontext.h>

#include <concepts>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#include "traffic.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
inline dim3 threadIdx, blockIdx;

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorNoKernelImageForDevice };
enum cudaDeviceAttr { cudaDevAttrL2CacheSize };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

// Tests read and write these through ctypes.
#pragma GCC visibility push(default)
extern "C" {
[[gnu::used]] inline int64_t emulator_runs_backwards = 0;  // last block and last thread first
[[gnu::used]] inline int64_t emulator_largest_32_bit_index = INT32_MAX;
[[gnu::used]] inline int64_t emulator_threads_to_fill_a_gpu = 1 << 18;
[[gnu::used]] inline int64_t emulator_failed_assertions = 0;
[[gnu::used]] inline int64_t emulator_calls_until_error = -1;
[[gnu::used]] inline int64_t emulator_launches = 0;     // memsets too
[[gnu::used]] inline int64_t emulator_allocations = 0;  // results and scratch
[[gnu::used]] inline int64_t emulator_bytes_moved = 0;
[[gnu::used]] inline int64_t emulator_counts_bytes = 0;  // of kernels, which is slow
}
#pragma GCC visibility pop

#define TFOPS_LARGEST_32_BIT_INDEX emulator_largest_32_bit_index
#define TFOPS_THREADS_TO_FILL_A_GPU emulator_threads_to_fill_a_gpu

// The thread carries on, so that tests see what a bad input would make it touch.
#undef CUDA_KERNEL_ASSERT
#define CUDA_KERNEL_ASSERT(condition) emulator_failed_assertions += !(condition)

namespace emulator {

constexpr unsigned kMaxThreads = 1024, kWarpSize = 32;

inline void require(bool condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "emulator: %s\n", message);
  abort();
}

inline unsigned in_order(unsigned index, unsigned count) {
  return emulator_runs_backwards ? count - 1 - index : index;
}

class Block {
 public:
  static inline Block* current;

  Block(unsigned size, const std::function<void()>& kernel) : size_(size), kernel_(kernel) {}

  void run() {
    current = this;
    for (unsigned stacks_used = 0; finished_ < size_;) {
      ucontext_t fresh, *next = &fresh;
      if (released_.empty()) {
        require(started_ < size_, "some threads wait for one that never arrives");
        getcontext(&fresh);
        fresh.uc_stack = {stacks_[stacks_used++], 0, sizeof(stacks_[0])};
        fresh.uc_link = &scheduler_;
        makecontext(&fresh, start_threads, 0);
      } else {
        next = released_.back();
        released_.pop_back();
      }
      swapcontext(&scheduler_, next);
    }
  }

  void synchronize() { wait(at_barrier_, size_); }

  uint32_t exchange(uint32_t value, unsigned source_lane) {
    const unsigned thread = threadIdx.x, warp = thread / kWarpSize;
    // Two sets of slots, because a lane can be one shuffle ahead of another but never two.
    uint32_t* slots = slots_[shuffles_[thread]++ % 2];
    slots[thread] = value;
    wait(at_shuffle_[warp], kWarpSize);
    return slots[warp * kWarpSize + source_lane];
  }

 private:
  using Waiters = std::vector<ucontext_t*>;

  // Threads that never wait share one stack.
  static void start_threads() {
    for (Block& block = *current; block.started_ < block.size_ && block.released_.empty();) {
      threadIdx = in_order(block.started_++, block.size_);
      traffic::is_listening = emulator_counts_bytes;
      block.kernel_();
      traffic::is_listening = false;
      ++block.finished_;
    }
  }

  void wait(Waiters& waiters, unsigned expected) {
    traffic::is_listening = false;
    yield(waiters, expected);
    traffic::is_listening = emulator_counts_bytes;
  }

  void yield(Waiters& waiters, unsigned expected) {
    if (waiters.size() + 1 == expected) {
      released_.insert(released_.end(), waiters.begin(), waiters.end());
      return waiters.clear();
    }
    const dim3 thread = threadIdx;
    ucontext_t self{};
    waiters.push_back(&self);
    swapcontext(&self, &scheduler_);
    threadIdx = thread;
  }

  alignas(64) static inline char stacks_[kMaxThreads][64 << 10];
  const unsigned size_;
  const std::function<void()>& kernel_;
  unsigned started_ = 0, finished_ = 0;
  ucontext_t scheduler_{};
  Waiters released_, at_barrier_, at_shuffle_[kMaxThreads / kWarpSize];
  uint32_t slots_[2][kMaxThreads];
  uint8_t shuffles_[kMaxThreads] = {};
};

inline int device_guards = 0;
inline const auto kTorchStream = reinterpret_cast<cudaStream_t>(&device_guards);

// All work for the device passes through here.
inline cudaError_t enqueue(cudaStream_t stream, const std::function<void()>& work) {
  require(device_guards > 0, "the tensor's device is not current");
  require(stream == kTorchStream, "work is not on torch's current stream");
  if (emulator_calls_until_error-- == 0) return cudaErrorInvalidValue;
  ++emulator_launches;
  work();
  return cudaSuccess;
}

inline cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (blocks == 0 || threads == 0 || threads > kMaxThreads) return cudaErrorInvalidValue;
  return enqueue(config.stream, [&] {
    traffic::start(static_cast<char*>(__builtin_frame_address(0)) - 2 * sizeof(Block));
    for (unsigned block = 0; block < blocks; ++block) {
      blockIdx = in_order(block, blocks);
      Block(threads, kernel).run();
    }
    emulator_bytes_moved += traffic::finish();
  });
}

}  // namespace emulator

inline void __syncthreads() { emulator::Block::current->synchronize(); }

inline uint32_t __shfl_xor_sync(unsigned lanes, uint32_t value, unsigned mask) {
  emulator::require(lanes == ~0u && mask < emulator::kWarpSize, "a shuffle must span its warp");
  return emulator::Block::current->exchange(value, threadIdx.x % emulator::kWarpSize ^ mask);
}

template <class T>
void __stwb(T* address, T value) {
  *address = value;
}

// Integers only: float atomics would make results differ from run to run.
template <std::integral T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

template <std::integral T>
T atomicCAS(T* address, T expected, T value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulator::run_grid(*config, [&] { kernel(arguments...); });
}

inline cudaError_t cudaMemsetAsync(void* memory, int byte, size_t count, cudaStream_t stream) {
  emulator_bytes_moved += count;
  return emulator::enqueue(stream, [&] { memset(memory, byte, count); });
}

// A tiny cache, so that small inputs take the paths meant for large ones.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 4096;
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

#define aoti_torch_empty_strided(...) \
  (++emulator_allocations, aoti_torch_empty_strided(__VA_ARGS__))

// The parts of torch that need a GPU. Nothing that waits for the device is declared in this file,
// so code that did so would not compile.
extern "C" {
inline AOTITorchError aoti_torch_create_device_guard(int32_t, DeviceGuardHandle* guard) {
  ++emulator::device_guards;
  *guard = reinterpret_cast<DeviceGuardHandle>(&emulator::device_guards);
  return AOTI_TORCH_SUCCESS;
}

inline AOTITorchError aoti_torch_delete_device_guard(DeviceGuardHandle) {
  --emulator::device_guards;
  return AOTI_TORCH_SUCCESS;
}

inline AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = emulator::kTorchStream;
  return AOTI_TORCH_SUCCESS;
}

inline AOTITorchError aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes, void** memory) {
  ++emulator_allocations;
  *memory = malloc(bytes);
  return *memory ? AOTI_TORCH_SUCCESS : AOTI_TORCH_FAILURE;
}

inline AOTITorchError aoti_torch_cuda_caching_allocator_raw_delete(void* memory) {
  free(memory);
  return AOTI_TORCH_SUCCESS;
}
}
