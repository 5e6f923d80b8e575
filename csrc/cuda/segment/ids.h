// Checking and counting ids.
#pragma once

#include <torch/headeronly/macros/Macros.h>

#include "common/segment.h"
#include "cuda/threads.h"

namespace tfops::cuda {

// The segment of a row, or num_segments if it has none. Other threads outlive a failed assertion,
// so an id that is too large must be harmless as well.
__device__ __forceinline__ int64_t checked_segment(int64_t id, int64_t num_segments) {
  CUDA_KERNEL_ASSERT(id < num_segments && "segment_ids must be less than num_segments");
  return id >= 0 && id < num_segments ? id : num_segments;
}

using Count = unsigned long long;  // as atomicAdd spells it

// The number of rows in each segment, without a sort. There must be at least one segment.
const Count* count_rows(Queue& queue, const SegmentIds& ids);

}  // namespace tfops::cuda
