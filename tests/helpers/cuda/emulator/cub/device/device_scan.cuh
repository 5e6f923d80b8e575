// Stands in for CUB's scan.
#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub {

struct DeviceScan {
  template <class T>
  static cudaError_t InclusiveSum(void* workspace, size_t& bytes, const T* in, T* out, size_t count,
                                  cudaStream_t stream) {
    bytes = 1;
    if (!workspace) return cudaSuccess;
    ++emulator_launches;  // which clears the state of the tiles; enqueue counts the scan
    emulator_bytes_moved += 2 * count * sizeof(T);
    return emulator::enqueue(stream, [&] { std::partial_sum(in, in + count, out); });
  }
};

}  // namespace cub
