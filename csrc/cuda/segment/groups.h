// Sorts the rows by segment. The sort is stable, which fixes the order of every sum.
#pragma once

#include "common/segment.h"
#include "cuda/queue.h"

namespace tfops::cuda {

// 32-bit indices halve the time of the sort. Choosing at run time spares a copy of every kernel.
struct Indices {
  const void* data;
  bool is_64_bit;

  __device__ __forceinline__ int64_t operator[](int64_t index) const {
    if (is_64_bit) return static_cast<const uint64_t*>(data)[index];
    return static_cast<const uint32_t*>(data)[index];
  }

  // Replaces each index by its element, or leaves it if there is no data.
  template <int kCount>
  __device__ __forceinline__ void look_up(int64_t (&indices)[kCount]) const {
    if (!data) return;
    if (is_64_bit) {
#pragma unroll
      for (int64_t& index : indices) index = static_cast<const uint64_t*>(data)[index];
    } else {
#pragma unroll
      for (int64_t& index : indices) index = static_cast<const uint32_t*>(data)[index];
    }
  }
};

// A position is a row's place in sorted order. Dropped rows come last, in segment num_segments.
struct Groups {
  Indices segments;  // by position
  Indices rows;      // by position; null if the values themselves were sorted
  Indices offsets;   // the first position of each segment, up to and including num_segments
};

Groups group_rows(Queue& queue, const SegmentIds& ids);

// For a call that reads `values` alone. A row that is no larger than an index is sorted in place
// of its index, which spares a random access to it; `call.values` then points to the sorted rows.
Groups group_values(Queue& queue, SegmentCall& call, int64_t element_bytes);

}  // namespace tfops::cuda
