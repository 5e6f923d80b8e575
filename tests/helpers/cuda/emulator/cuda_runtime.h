// Stands in for CUDA's header, so that a host compiler can build the kernels and run them.
// Blocks run one after another.
#pragma once

#include <sanitizer/asan_interface.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/macros/Macros.h>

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
#define __shared__ static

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
[[gnu::used]] inline int64_t emulator_largest_32_bit_index = -1;  // a limit of -1 is the real one
[[gnu::used]] inline int64_t emulator_most_small_rows = -1;
[[gnu::used]] inline int64_t emulator_fewest_atomic_rows = -1;
[[gnu::used]] inline int64_t emulator_fewest_rows_for_narrow_bins = -1;
[[gnu::used]] inline int64_t emulator_threads_to_fill_a_gpu = 1 << 18;
[[gnu::used]] inline int64_t emulator_failed_assertions = 0;
[[gnu::used]] inline int64_t emulator_calls_until_error = -1;
[[gnu::used]] inline int64_t emulator_allocations_until_error = -1;
[[gnu::used]] inline int64_t emulator_launches = 0;     // memsets too
[[gnu::used]] inline int64_t emulator_allocations = 0;  // results and scratch
[[gnu::used]] inline int64_t emulator_bytes_moved = 0;
[[gnu::used]] inline int64_t emulator_counts_bytes = 0;  // of kernels, which is slow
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

inline int device_guards = 0;
inline const auto kTorchStream = reinterpret_cast<cudaStream_t>(&device_guards);

inline bool grants_memory() {
  ++emulator_allocations;
  return emulator_allocations_until_error-- != 0;
}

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
    emulator_bytes_moved +=
        run_blocks(blocks, threads, emulator_runs_backwards, emulator_counts_bytes, kernel);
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
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 4096;
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

#define aoti_torch_empty_strided(...) \
  (emulator::grants_memory() ? aoti_torch_empty_strided(__VA_ARGS__) : AOTI_TORCH_FAILURE)
#define aoti_torch_device_type_cuda aoti_torch_device_type_cpu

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
  *memory = emulator::grants_memory() ? malloc(bytes) : nullptr;
  return *memory ? AOTI_TORCH_SUCCESS : AOTI_TORCH_FAILURE;
}

inline AOTITorchError aoti_torch_cuda_caching_allocator_raw_delete(void* memory) {
  free(memory);
  return AOTI_TORCH_SUCCESS;
}
}
