// Stands in for CUB's sort: stable, blind to bits outside the range, and free to use either buffer.
#pragma once

#include <cuda_runtime.h>

#include <map>

namespace cub {

template <class T>
struct DoubleBuffer {
  T* buffers[2];
  int selector = 0;

  DoubleBuffer(T* current, T* alternate) : buffers{current, alternate} {}
  T* Current() const { return buffers[selector]; }
};

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* workspace, size_t& bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, size_t count, int begin_bit,
                               int end_bit, cudaStream_t stream) {
    if (!workspace) {
      bytes = 1;
      return cudaSuccess;
    }
    return emulator::enqueue(stream, [&] {
      std::multimap<uint64_t, std::pair<Key, Value>> sorted;
      for (size_t index = 0; index < count; ++index) {
        const Key key = keys.Current()[index];
        sorted.insert(
            {key % (uint64_t{1} << end_bit) >> begin_bit, {key, values.Current()[index]}});
      }
      keys.selector ^= 1;
      values.selector ^= 1;
      for (size_t index = 0; const auto& [digits, pair] : sorted) {
        keys.Current()[index] = pair.first;
        values.Current()[index++] = pair.second;
      }
    });
  }
};

}  // namespace cub
