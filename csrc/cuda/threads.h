// What a kernel knows of its own thread and its neighbours.
#pragma once

#include <cstring>

#include "cuda/queue.h"

// A constant, so that how work is shared does not depend on the GPU. The emulator can lower it.
#ifndef TFOPS_THREADS_TO_FILL_A_GPU
#define TFOPS_THREADS_TO_FILL_A_GPU (1 << 18)
#endif

namespace tfops::cuda {

constexpr int kWarpSize = 32;

__device__ __forceinline__ int64_t thread_index() {
  return int64_t{blockIdx.x} * kBlockSize + threadIdx.x;
}

template <class To, class From>
__device__ __forceinline__ To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// The `value` of the lane whose index differs by the bits of `mask`. The whole warp must call this.
template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int mask) {
  uint32_t words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = __shfl_xor_sync(~0u, word, mask);
  memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

}  // namespace tfops::cuda
