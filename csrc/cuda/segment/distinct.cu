// Groups edges by the rows that they use, in a time that does not grow with the table. After a
// sort, a running count of the changes of index gives each edge its place.
#include <cub/device/device_scan.cuh>

#include "cuda/segment/groups.h"
#include "cuda/segment/ids.h"
#include "cuda/segment/kernels.h"

namespace tfops::cuda {
namespace {

__global__ void kept_indices_kernel(SegmentIds ids, SegmentIds indices, int64_t* kept) {
  const int64_t edge = thread_index();
  if (edge >= ids.rows) return;
  kept[edge] = ids[edge] < 0 ? -1 : checked_row(indices[edge], indices.num_segments);
}

__global__ void mark_changes_kernel(Indices sorted, SegmentIds indices, int64_t* counts) {
  const int64_t position = thread_index(), rows = indices.num_segments;
  if (position >= indices.rows) return;
  const int64_t index = sorted[position];
  counts[position] = index < rows && (position == 0 || sorted[position - 1] != index);
  if (position == 0) counts[indices.rows] = end_of_segment(sorted, 0, indices.rows, rows - 1);
}

__global__ void list_distinct_kernel(Groups groups, SegmentIds ids, const int64_t* counts,
                                     DistinctResults out) {
  const int64_t position = thread_index(), kept = counts[ids.rows];
  if (position >= kept) return;
  const int64_t place = counts[position] - 1, edge = groups.rows[position];
  out.places[position] = place;
  out.sources[position] = ids[edge];
  out.order[position] = edge;
  if (position + 1 == kept || counts[position + 1] > place + 1) {
    out.used[place] = groups.segments[position];
    out.ends[place] = position + 1;
  }
}

}  // namespace

void find_distinct(const SegmentCall& call, int64_t* counts,
                   const std::function<DistinctResults()>& allocate) {
  Queue queue(call.op, call.device_index);
  const SegmentIds& indices = call.gather.indices;
  const uint32_t edges = indices.rows;
  queue.launch(kept_indices_kernel, edges, call.ids, indices, counts);
  const Groups groups = sort_rows(queue, {counts, 1, true, edges, indices.num_segments});
  queue.launch(mark_changes_kernel, edges, groups.segments, indices, counts);
  queue.with_workspace([&](void* workspace, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(workspace, bytes, counts, counts, edges, queue.stream());
  });
  queue.launch(list_distinct_kernel, edges, groups, call.ids, counts, allocate());
}

}  // namespace tfops::cuda
