#include <algorithm>
#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <utility>

#include "cuda/segment/groups.h"
#include "cuda/segment/ids.h"
#include "cuda/segment/kernels.h"

// Tests lower this, to reach 64-bit indices with small inputs.
#ifndef TFOPS_LARGEST_32_BIT_INDEX
#define TFOPS_LARGEST_32_BIT_INDEX INT32_MAX
#endif

namespace tfops::cuda {
namespace {

// Rows to sort along with the ids. With a size of 0, the rows' indices are sorted.
struct Payload {
  const uint8_t* data;
  int64_t stride;
  int size;
};

template <class Index>
__global__ void make_pairs_kernel(SegmentIds ids, Payload payload, Index* keys, Index* values) {
  const int64_t row = thread_index();
  if (row >= ids.rows) return;
  const int64_t id = ids[row];
  Index value = payload.size == 0 ? row : 0;
#pragma unroll
  for (int byte = 0; byte < int{sizeof(Index)}; ++byte) {
    if (byte < payload.size) value |= Index{payload.data[row * payload.stride + byte]} << 8 * byte;
  }
  keys[row] = checked_segment(id, ids.num_segments);
  values[row] = value;
}

// A search for each segment takes the same time however the ids are spread.
template <class Index>
__global__ void find_offsets_kernel(const Index* keys, Index rows, int64_t num_segments,
                                    Index* offsets) {
  const int64_t segment = thread_index();
  if (segment > num_segments) return;
  Index low = 0, high = rows;
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    if (keys[middle] < Index(segment)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  offsets[segment] = low;
}

template <class Index>
Groups sort_by_segment(Queue& queue, const SegmentIds& ids, Payload payload) {
  const Index rows = ids.rows;
  cub::DoubleBuffer<Index> keys(queue.scratch<Index>(rows), queue.scratch<Index>(rows));
  cub::DoubleBuffer<Index> values(queue.scratch<Index>(rows), queue.scratch<Index>(rows));
  queue.launch(make_pairs_kernel<Index>, rows, ids, payload, keys.Current(), values.Current());
  if (rows > 1) {
    const int bits = std::bit_width(static_cast<uint64_t>(ids.num_segments));
    size_t bytes = 0;
    const auto sort = [&](void* workspace) {
      queue.check(cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, values, rows, 0, bits,
                                                  queue.stream()));
    };
    sort(nullptr);  // only sets `bytes`
    sort(queue.scratch<uint8_t>(bytes));
  }
  Index* offsets = queue.scratch<Index>(ids.num_segments + 1);
  queue.launch(find_offsets_kernel<Index>, ids.num_segments + 1, keys.Current(), rows,
               ids.num_segments, offsets);
  constexpr bool kIs64Bit = sizeof(Index) == 8;
  return {{keys.Current(), kIs64Bit}, {values.Current(), kIs64Bit}, {offsets, kIs64Bit}};
}

template <class Index>
__global__ void read_grouping_kernel(SegmentIds ids, Grouping grouping, Index* segments,
                                     Index* rows, Index* offsets) {
  const int64_t index = thread_index();
  if (index < ids.rows) {
    const int64_t row = row_in_order(grouping.order, index, ids.rows);
    segments[index] = checked_segment(ids[row], ids.num_segments);
    if (rows) rows[index] = row;
  }
  if (index == 0) offsets[0] = 0;
  if (index < ids.num_segments) {
    const int64_t end = grouping.ends[index], begin = index > 0 ? grouping.ends[index - 1] : 0;
    CUDA_KERNEL_ASSERT(begin <= end && end <= ids.rows && "ends must rise within segment_ids");
    offsets[index + 1] = end < 0 ? 0 : std::min(end, ids.rows);
  }
}

template <class Index>
Groups read_grouping(Queue& queue, const SegmentIds& ids, Grouping grouping) {
  Index* segments = queue.scratch<Index>(ids.rows);
  Index* rows = queue.scratch<Index>(grouping.order ? ids.rows : 0);
  Index* offsets = queue.scratch<Index>(ids.num_segments + 1);
  queue.launch(read_grouping_kernel<Index>, std::max(ids.rows, ids.num_segments), ids, grouping,
               segments, rows, offsets);
  constexpr bool kIs64Bit = sizeof(Index) == 8;
  return {{segments, kIs64Bit}, {rows, kIs64Bit}, {offsets, kIs64Bit}};
}

__global__ void gather_positions_kernel(SegmentIds indices, Groups groups, int64_t num_segments,
                                        Positions positions) {
  const int64_t position = thread_index();
  if (position >= indices.rows) return;
  const int64_t edge = groups.rows.data ? groups.rows[position] : position;
  const bool is_kept = groups.segments[position] < num_segments;
  positions.rows[position] = is_kept ? checked_row(indices[edge], indices.num_segments) : 0;
  if (positions.edges) positions.edges[position] = edge;
}

bool needs_64_bits(const SegmentIds& ids) {
  return std::max(ids.rows, ids.num_segments) > TFOPS_LARGEST_32_BIT_INDEX;
}

}  // namespace

Groups group_rows(Queue& queue, const SegmentIds& ids) {
  return needs_64_bits(ids) ? sort_by_segment<uint64_t>(queue, ids, {})
                            : sort_by_segment<uint32_t>(queue, ids, {});
}

Groups groups_of(Queue& queue, SegmentCall& call) {
  if (call.gather.is_used && call.gather.indices.num_segments == 0) {
    check_ids(call);
    call.ids.rows = call.gather.indices.rows = 0;
  } else if (call.grouping.ends) {
    return needs_64_bits(call.ids) ? read_grouping<uint64_t>(queue, call.ids, call.grouping)
                                   : read_grouping<uint32_t>(queue, call.ids, call.grouping);
  }
  return group_rows(queue, call.ids);
}

Positions gather_positions(Queue& queue, const SegmentCall& call, const Groups& groups,
                           bool with_edges) {
  const int64_t count = call.ids.rows;
  const Positions positions{queue.scratch<uint32_t>(count),
                            queue.scratch<uint32_t>(with_edges ? count : 0)};
  queue.launch(gather_positions_kernel, count, call.gather.indices, groups, call.ids.num_segments,
               positions);
  return positions;
}

Groups group_values(Queue& queue, SegmentCall& call, int64_t element_bytes) {
  if (call.gather.is_used) {
    Groups groups = groups_of(queue, call);
    groups.rows = {gather_positions(queue, call, groups, false).rows, false};
    return groups;
  }
  if (call.grouping.ends) return groups_of(queue, call);
  constexpr int64_t kIndexBytes = sizeof(uint32_t);
  const int64_t row_bytes = call.width * element_bytes;
  if (row_bytes > kIndexBytes || needs_64_bits(call.ids)) return group_rows(queue, call.ids);
  const Payload payload{static_cast<const uint8_t*>(call.values.data),
                        call.values.stride * element_bytes, static_cast<int>(row_bytes)};
  Groups groups = sort_by_segment<uint32_t>(queue, call.ids, payload);
  call.values = {std::exchange(groups.rows.data, nullptr), kIndexBytes / element_bytes};
  return groups;
}

}  // namespace tfops::cuda
