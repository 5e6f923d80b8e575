#include <algorithm>

#include "cuda/segment/combiner.h"
#include "cuda/segment/ids.h"
#include "cuda/segment/kernels.h"

namespace tfops::cuda {
namespace {

__global__ void check_ids_kernel(SegmentIds ids, Gather gather) {
  const int64_t row = thread_index();
  if (row >= ids.rows) return;
  const bool is_kept = checked_segment(ids[row], ids) < ids.num_segments;
  if (gather.is_used && is_kept) checked_row(gather.indices[row], gather.indices.num_segments);
}

// A thread checks one id, and finds the end of one segment.
__global__ void sorted_ends_kernel(SegmentIds ids, int64_t members, int64_t* ends) {
  const int64_t index = thread_index();
  if (index < members * ids.rows) {
    const int64_t id = ids[index], previous = ids[index > 0 ? index - 1 : 0];
    CUDA_KERNEL_ASSERT(id >= 0 && "segment_ids must not be negative");
    CUDA_KERNEL_ASSERT((id >= previous || index % ids.rows == 0) &&
                       "segment_ids must not decrease");
    checked_segment(id, ids);
  }
  if (index < members * ids.num_segments) {
    const int64_t member = index / ids.num_segments;
    ends[index] = end_of_segment(ids, member * ids.rows, ids.rows, index % ids.num_segments);
  }
}

// A thread checks one offset, and finds the run of one position.
template <class Id>
__global__ void runs_kernel(const RunsCall call, Id* ids, int64_t* ends) {
  const int64_t index = thread_index(), count = call.offsets.rows;
  if (index < call.members * count) {
    const int64_t member = index / count, run = index % count, start = call.offsets[index];
    const int64_t end = run + 1 < count ? call.offsets[index + 1] : call.length;
    CUDA_KERNEL_ASSERT(0 <= start && start <= end && "offsets must rise within the input");
    CUDA_KERNEL_ASSERT(
        !(call.covers_all && ((run == 0 && start != 0) || (run == call.runs && start != end))) &&
        "offsets must start at 0, and an included last one must be the input's length");
    if (ends && run < call.runs) ends[member * call.runs + run] = end;
  }
  if (index < call.members * call.length) {
    const int64_t member = index / call.length;
    const int64_t run =
        end_of_segment(call.offsets, member * count, count, index % call.length) - 1;
    const auto& [values, padding] = call.padding;
    ids[index] = run >= call.runs || (values.data && values[index] == padding) ? -1 : run;
  }
}

constexpr int kRowsPerThread = 16;

__global__ void count_rows_kernel(SegmentIds ids, Count* counts) {
  __shared__ Combiner<Count, true> combiner;
  combiner.clear();
  int64_t row = int64_t{blockIdx.x} * kBlockSize * kRowsPerThread + threadIdx.x;
  for (int step = 0; step < kRowsPerThread && row < ids.rows; ++step, row += kBlockSize) {
    const int64_t segment = checked_segment(ids[row], ids);
    if (segment < ids.num_segments) combiner.put(counts, segment, 1);
  }
  combiner.flush(counts);
}

}  // namespace

void check_ids(const SegmentCall& call) {
  Queue(call.op, call.device_index).launch(check_ids_kernel, call.ids.rows, call.ids, call.gather);
}

void find_sorted_ends(const SegmentCall& call, int64_t members, int64_t* ends) {
  const int64_t threads = members * std::max(call.ids.rows, call.ids.num_segments);
  Queue(call.op, call.device_index).launch(sorted_ends_kernel, threads, call.ids, members, ends);
}

template <class Id>
void find_runs(const RunsCall& call, Id* ids, int64_t* ends) {
  const int64_t threads = call.members * std::max(call.offsets.rows, call.length);
  Queue(call.op, call.device_index).launch(runs_kernel<Id>, threads, call, ids, ends);
}

template void find_runs(const RunsCall&, int32_t*, int64_t*);
template void find_runs(const RunsCall&, int64_t*, int64_t*);

const Count* count_rows(Queue& queue, const SegmentIds& ids) {
  Count* counts = queue.scratch<Count>(ids.num_segments);
  queue.fill_with_zeros(counts, ids.num_segments * sizeof(Count));
  const int64_t blocks = ceil_div(ids.rows, kBlockSize * kRowsPerThread);
  queue.launch(count_rows_kernel, blocks * kBlockSize, ids, counts);
  return counts;
}

}  // namespace tfops::cuda
