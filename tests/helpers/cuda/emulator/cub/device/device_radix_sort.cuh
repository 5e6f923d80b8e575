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
    // As CUB 3 works from sm_70 on. One block sorts a tile. More takes two memsets, a histogram
    // and a scan, and then a memset and a sweep for each 8 bits.
    constexpr size_t kTile = 256 * 19 * 4 / sizeof(Key);
    const int sweeps = count > kTile ? (end_bit - begin_bit + 7) / 8 : 1;
    emulator_bytes_moved += sweeps * 2 * count * (sizeof(Key) + sizeof(Value));
    if (count > kTile) {
      emulator_launches += 4 + 2 * sweeps - 1;  // enqueue counts one
      emulator_bytes_moved += count * sizeof(Key);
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
