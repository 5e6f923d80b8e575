// Stands in for CUDA's header, so that a host compiler can build the kernels and run them.
// Blocks run one after another.
#pragma once

#include <sanitizer/asan_interface.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/macros/Macros.h>

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#include "threads.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

// No macro can reach from CUDA's keywords into a kernel, so test_cuda_emulator.py writes these two
// into its copy of the sources.
#define EMULATED_BOUNDS(threads) emulator::keep_to_bounds(threads);
#define EMULATED_SHARED(...)                              \
  static __VA_ARGS__;                                     \
  {                                                       \
    struct Variables {                                    \
      __VA_ARGS__;                                        \
    };                                                    \
    static int64_t last_grid;                             \
    emulator::share_memory(last_grid, sizeof(Variables)); \
  }

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

using cudaStream_t = struct CUstream_st*;
enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorUnsupportedPtxVersion = 222,
};
enum cudaDeviceAttr { cudaDevAttrL2CacheSize };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

// Tests read and write these through ctypes.
#pragma GCC visibility push(default)
extern "C" {
[[gnu::used]] inline int64_t emulator_runs_backwards = 0;  // last block and last thread first
[[gnu::used]] inline int64_t emulator_largest_32_bit_index = -1;  // a limit of -1 is the real one
[[gnu::used]] inline int64_t emulator_most_small_rows = -1;
[[gnu::used]] inline int64_t emulator_fewest_atomic_rows = -1;
[[gnu::used]] inline int64_t emulator_fewest_rows_for_narrow_bins = -1;
[[gnu::used]] inline int64_t emulator_threads_to_fill_a_gpu = 1 << 18;
[[gnu::used]] inline int64_t emulator_failed_assertions = 0;
[[gnu::used]] inline int64_t emulator_calls_until_error = -1;
[[gnu::used]] inline int64_t emulator_error = cudaErrorInvalidValue;
[[gnu::used]] inline int64_t emulator_allocations_until_error = -1;
[[gnu::used]] inline int64_t emulator_launches = 0;     // memsets too
[[gnu::used]] inline int64_t emulator_allocations = 0;  // results and scratch
[[gnu::used]] inline int64_t emulator_bytes_moved = 0;
[[gnu::used]] inline int64_t emulator_counts_bytes = 0;  // of kernels, which is slow
[[gnu::used]] inline int64_t emulator_peak_bytes = 0;    // of the whole heap, at any launch
size_t __sanitizer_get_current_allocated_bytes();
}
#pragma GCC visibility pop

#define TFOPS_LIMIT(name, value) (emulator_##name < 0 ? int64_t{value} : emulator_##name)
#define TFOPS_FORBID_MEMORY __asan_poison_memory_region
#define TFOPS_ALLOW_MEMORY __asan_unpoison_memory_region
#define TFOPS_THREADS_TO_FILL_A_GPU emulator_threads_to_fill_a_gpu

// The thread carries on, so that tests see what a bad input would make it touch.
#undef CUDA_KERNEL_ASSERT
#define CUDA_KERNEL_ASSERT(condition) emulator_failed_assertions += !(condition)

namespace emulator {

// Every tensor claims to be on a device that is not current until a guard makes it so.
constexpr int32_t kTensorDevice = 3;
inline int32_t current_device = 0;
inline const auto kTorchStream = reinterpret_cast<cudaStream_t>(&current_device);

inline void require_tensor_device(int32_t index) {
  require(index == kTensorDevice, "work or memory is not on the tensors' device");
}

inline int64_t grids = 0, shared_bytes = 0;
inline bool has_bounds = false;

inline void keep_to_bounds(unsigned threads) {
  require(blockDim.x <= threads, "a block exceeds its kernel's launch bounds");
  has_bounds = true;
}

// Each declaration counts once in a launch. Every GPU gives a block this much without being asked.
inline void share_memory(int64_t& last_grid, size_t bytes) {
  if (std::exchange(last_grid, grids) != grids) shared_bytes += bytes;
  require(shared_bytes <= 48 << 10, "a block exceeds the limit on shared memory");
}

inline bool grants_memory() {
  ++emulator_allocations;
  return emulator_allocations_until_error-- != 0;
}

// All work for the device passes through here.
inline cudaError_t enqueue(cudaStream_t stream, const std::function<void()>& work) {
  require_tensor_device(current_device);
  require(stream == kTorchStream, "work is not on torch's current stream");
  if (emulator_calls_until_error-- == 0) return cudaError_t(emulator_error);
  ++emulator_launches;
  emulator_peak_bytes =
      std::max<int64_t>(emulator_peak_bytes, __sanitizer_get_current_allocated_bytes());
  work();
  return cudaSuccess;
}

inline cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (blocks == 0 || threads == 0 || threads > kMaxThreads) return cudaErrorInvalidValue;
  return enqueue(config.stream, [&] {
    ++grids, shared_bytes = 0, has_bounds = false;
    emulator_bytes_moved +=
        run_blocks(blocks, threads, emulator_runs_backwards, emulator_counts_bytes, kernel);
    // Without bounds, a thread may take 255 of a processor's 65,536 registers.
    require(has_bounds || threads <= 256, "a block of over 256 threads needs launch bounds");
  });
}

}  // namespace emulator

inline void __syncthreads() { emulator::synchronize_block(); }
inline void __syncwarp() { emulator::exchange(0, 0); }

inline uint32_t __shfl_xor_sync(unsigned lanes, uint32_t value, unsigned mask) {
  emulator::require(lanes == ~0u && mask < emulator::kWarpSize, "a shuffle must span its warp");
  return emulator::exchange(value, threadIdx.x % emulator::kWarpSize ^ mask);
}

inline unsigned __match_any_sync(unsigned lanes, int value) {
  emulator::require(lanes == ~0u, "a match must span its warp");
  return emulator::lanes_with(value);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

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
T atomicMax(T* address, T value) {
  return std::exchange(*address, *address < value ? value : *address);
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
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device) {
  emulator::require_tensor_device(device);
  *value = 4096;
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

#define aoti_torch_get_device_index(tensor, index) \
  (*(index) = emulator::kTensorDevice, AOTI_TORCH_SUCCESS)
#define aoti_torch_empty_strided(rank, sizes, strides, dtype, type, index, out) \
  (emulator::require_tensor_device(index),                                      \
   emulator::grants_memory()                                                    \
       ? aoti_torch_empty_strided(rank, sizes, strides, dtype, type, -1, out)   \
       : AOTI_TORCH_FAILURE)
#define aoti_torch_device_type_cuda aoti_torch_device_type_cpu

// The parts of torch that need a GPU. Nothing that waits for the device is declared in this file,
// so code that did so would not compile.
extern "C" {
inline AOTITorchError aoti_torch_create_device_guard(int32_t index, DeviceGuardHandle* guard) {
  *guard = reinterpret_cast<DeviceGuardHandle>(
      new int32_t(std::exchange(emulator::current_device, index)));
  return AOTI_TORCH_SUCCESS;
}

inline AOTITorchError aoti_torch_delete_device_guard(DeviceGuardHandle guard) {
  emulator::current_device = *reinterpret_cast<int32_t*>(guard);
  delete reinterpret_cast<int32_t*>(guard);
  return AOTI_TORCH_SUCCESS;
}

inline AOTITorchError aoti_torch_get_current_cuda_stream(int32_t index, void** stream) {
  emulator::require_tensor_device(index);
  *stream = emulator::kTorchStream;
  return AOTI_TORCH_SUCCESS;
}

inline AOTITorchError aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes, void** memory) {
  emulator::require_tensor_device(emulator::current_device);
  *memory = emulator::grants_memory() ? malloc(bytes) : nullptr;
  return *memory ? AOTI_TORCH_SUCCESS : AOTI_TORCH_FAILURE;
}

inline AOTITorchError aoti_torch_cuda_caching_allocator_raw_delete(void* memory) {
  free(memory);
  return AOTI_TORCH_SUCCESS;
}
}
