// The one way to put work on a GPU: launches and scratch memory, on torch's current stream.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/integers.h"

namespace tfops::cuda {

constexpr int kBlockSize = 256;

// Makes a device current while it lives. No method waits for the device.
class Queue {
 public:
  Queue(const char* op, int32_t device_index);

  cudaStream_t stream() const { return stream_; }
  int64_t cache_bytes() const;
  void check(cudaError_t status) const;

  // Uninitialised, and valid for all work on this queue: torch reuses memory in stream order.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

  // Lets the next few calls of `scratch` share one allocation, if they ask for no more than this.
  void expect_scratch(int64_t bytes);

  // Calls one of CUB's functions twice: with no workspace, it only says how much it needs.
  template <class Run>
  void with_workspace(const Run& run) {
    size_t bytes = 0;
    check(run(nullptr, bytes));
    check(run(scratch<uint8_t>(bytes), bytes));
  }

  void fill_with_zeros(void* memory, int64_t bytes) const;

  // Runs whole blocks, so the kernel must expect up to kBlockSize - 1 threads too many.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t threads, const Arguments&... arguments) const {
    launch_blocks(kernel, ceil_div(threads, kBlockSize), kBlockSize, arguments...);
  }

  template <class... Parameters, class... Arguments>
  void launch_blocks(void (*kernel)(Parameters...), int64_t blocks, int block_size,
                     const Arguments&... arguments) const {
    if (blocks == 0) return;
    const cudaLaunchConfig_t config = configure(blocks, block_size);
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  struct Release {
    void operator()(void* memory) const;
  };

  void* allocate(size_t bytes);
  char* borrow_from_torch(size_t bytes);
  cudaLaunchConfig_t configure(int64_t blocks, int block_size) const;

  const char* op_;
  int32_t device_index_;
  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
  std::vector<std::unique_ptr<void, Release>> scratch_;
  std::span<char> spare_;  // the rest of the last allocation
  size_t expected_bytes_ = 0;
};

}  // namespace tfops::cuda
