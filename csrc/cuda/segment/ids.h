// Checking and counting ids.
#pragma once

#include <torch/headeronly/macros/Macros.h>

#include "common/segment/call.h"
#include "cuda/threads.h"

namespace tfops::cuda {

__device__ __forceinline__ bool is_segment(int64_t id, int64_t num_segments) {
  return static_cast<uint64_t>(id) < static_cast<uint64_t>(num_segments);
}

// The segment of a row, or num_segments if it has none. Other threads outlive a failed assertion,
// so an id that is too large must be harmless as well.
__device__ __forceinline__ int64_t checked_segment(int64_t id, const SegmentIds& ids) {
  const bool is_kept = is_segment(id, ids.num_segments);
  CUDA_KERNEL_ASSERT((is_kept || (id < 0 ? !ids.refuses_negative : ids.drops_too_large)) &&
                     "segment_ids must be less than num_segments, and an index within dim_size");
  return is_kept ? id : ids.num_segments;
}

// The row of the table that an index names, or 0 if it is bad.
__device__ __forceinline__ int64_t checked_row(int64_t index, int64_t rows) {
  CUDA_KERNEL_ASSERT(index >= 0 && index < rows && "indices must be rows of data");
  return index >= 0 && index < rows ? index : 0;
}

// The row at a position of a caller's grouping, or 0 if that is malformed.
__device__ __forceinline__ int64_t row_in_order(const int64_t* order, int64_t position,
                                                int64_t rows) {
  const int64_t row = order ? order[position] : position;
  CUDA_KERNEL_ASSERT(row >= 0 && row < rows && "order must hold positions of segment_ids");
  return row >= 0 && row < rows ? row : 0;
}

// How many of `count` sorted ids, from `first` on, are at most `segment`. A search for each segment
// takes the same time however the ids are spread.
template <class Ids>
__device__ __forceinline__ int64_t end_of_segment(const Ids& ids, int64_t first, int64_t count,
                                                  int64_t segment) {
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = (low + high) >> 1;
    if (static_cast<int64_t>(ids[first + middle]) <= segment) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

using Count = unsigned long long;  // as atomicAdd spells it

// The number of rows in each segment, without a sort. There must be at least one segment.
const Count* count_rows(Queue& queue, const SegmentIds& ids);

}  // namespace tfops::cuda
