// The one way to put work on a GPU: launches and scratch memory, on torch's current stream.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>

#include <cstdint>
#include <memory>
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

  void fill_with_zeros(void* memory, int64_t bytes) const;

  // Runs whole blocks, so the kernel must expect up to kBlockSize - 1 threads too many.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t threads, const Arguments&... arguments) const {
    if (threads == 0) return;
    const cudaLaunchConfig_t config = configure(threads);
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  struct Release {
    void operator()(void* memory) const;
  };

  void* allocate(int64_t bytes);
  cudaLaunchConfig_t configure(int64_t threads) const;

  const char* op_;
  int32_t device_index_;
  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
  std::vector<std::unique_ptr<void, Release>> scratch_;
};

}  // namespace tfops::cuda
