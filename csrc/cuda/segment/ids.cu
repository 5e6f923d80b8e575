#include "cuda/segment/ids.h"
#include "cuda/segment/kernels.h"

namespace tfops::cuda {
namespace {

__global__ void check_ids_kernel(SegmentIds ids, Gather gather) {
  const int64_t row = thread_index();
  if (row >= ids.rows) return;
  const bool is_kept = checked_segment(ids[row], ids.num_segments) < ids.num_segments;
  if (gather.is_used && is_kept) checked_row(gather.indices[row], gather.indices.num_segments);
}

constexpr int kRowsPerThread = 16;
constexpr int kSlots = 1024;

// Atomics on one address take turns, so each block counts in shared memory where it can. The first
// segment to ask for a slot keeps it, and a large segment is likely to ask early.
__global__ void count_rows_kernel(SegmentIds ids, Count* counts) {
  constexpr Count kVacant = ~Count{0};
  __shared__ Count owners[kSlots];
  __shared__ unsigned tallies[kSlots];
  for (int slot = threadIdx.x; slot < kSlots; slot += kBlockSize) {
    owners[slot] = kVacant;
    tallies[slot] = 0;
  }
  __syncthreads();

  int64_t row = int64_t{blockIdx.x} * kBlockSize * kRowsPerThread + threadIdx.x;
  for (int step = 0; step < kRowsPerThread && row < ids.rows; ++step, row += kBlockSize) {
    const int64_t segment = checked_segment(ids[row], ids.num_segments);
    if (segment == ids.num_segments) continue;
    const int slot = segment & (kSlots - 1);
    const Count owner = atomicCAS(&owners[slot], kVacant, Count(segment));
    if (owner == kVacant || owner == Count(segment)) {
      atomicAdd(&tallies[slot], 1u);
    } else {
      atomicAdd(&counts[segment], Count{1});
    }
  }
  __syncthreads();

  for (int slot = threadIdx.x; slot < kSlots; slot += kBlockSize) {
    if (tallies[slot] > 0) atomicAdd(&counts[owners[slot]], Count{tallies[slot]});
  }
}

}  // namespace

void check_ids(const SegmentCall& call) {
  Queue(call.op, call.device_index).launch(check_ids_kernel, call.ids.rows, call.ids, call.gather);
}

const Count* count_rows(Queue& queue, const SegmentIds& ids) {
  Count* counts = queue.scratch<Count>(ids.num_segments);
  queue.fill_with_zeros(counts, ids.num_segments * sizeof(Count));
  const int64_t blocks = ceil_div(ids.rows, kBlockSize * kRowsPerThread);
  queue.launch(count_rows_kernel, blocks * kBlockSize, ids, counts);
  return counts;
}

}  // namespace tfops::cuda
