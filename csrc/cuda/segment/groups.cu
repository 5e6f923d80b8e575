#include <algorithm>
#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <utility>

#include "cuda/segment/groups.h"
#include "cuda/segment/ids.h"
#include "cuda/segment/kernels.h"
#include "cuda/segment/limits.h"
#include "cuda/segment/small_groups.h"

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
  keys[row] = checked_segment(id, ids);
  values[row] = value;
}

template <class Index>
__global__ void find_ends_kernel(const Index* keys, int64_t rows, int64_t num_segments,
                                 Index* ends) {
  const int64_t segment = thread_index();
  if (segment < num_segments) ends[segment] = end_of_segment(keys, 0, rows, segment);
}

template <class Index>
Groups sort_by_segment(Queue& queue, const SegmentIds& ids, Payload payload,
                       Groups::Form form = Groups::kWhole) {
  const Index rows = ids.rows;
  cub::DoubleBuffer<Index> keys(queue.scratch<Index>(rows), queue.scratch<Index>(rows));
  cub::DoubleBuffer<Index> values(queue.scratch<Index>(rows), queue.scratch<Index>(rows));
  queue.launch(make_pairs_kernel<Index>, rows, ids, payload, keys.Current(), values.Current());
  if (rows > 1) {
    const int bits = std::bit_width(static_cast<uint64_t>(ids.num_segments));
    queue.with_workspace([&](void* workspace, size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, values, rows, 0, bits,
                                             queue.stream());
    });
  }
  const int64_t end_count = form == Groups::kWhole ? ids.num_segments : 0;
  Index* ends = queue.scratch<Index>(end_count);
  queue.launch(find_ends_kernel<Index>, end_count, keys.Current(), ids.rows, end_count, ends);
  constexpr bool kIs64Bit = sizeof(Index) == 8;
  return {{keys.Current(), kIs64Bit}, {values.Current(), kIs64Bit}, {ends, kIs64Bit}, form};
}

__global__ void widen_groups_kernel(Groups groups, SegmentIds ids, int64_t* order, int64_t* ends) {
  const int64_t index = thread_index();
  if (index < ids.rows) order[index] = groups.rows[index];
  if (index < ids.num_segments) ends[index] = groups.ends[index];
}

template <class Index>
__global__ void read_grouping_kernel(SegmentIds ids, const int64_t* order, Index* segments,
                                     Index* rows) {
  const int64_t position = thread_index();
  if (position >= ids.rows) return;
  const int64_t row = row_in_order(order, position, ids.rows);
  segments[position] = checked_segment(ids[row], ids);
  if (rows) rows[position] = row;
}

template <class Index>
Groups read_grouping(Queue& queue, const SegmentIds& ids, Grouping grouping) {
  Index* segments = queue.scratch<Index>(ids.rows);
  Index* rows = queue.scratch<Index>(grouping.order ? ids.rows : 0);
  queue.launch(read_grouping_kernel<Index>, ids.rows, ids, grouping.order, segments, rows);
  constexpr bool kIs64Bit = sizeof(Index) == 8;
  return {{segments, kIs64Bit}, {rows, kIs64Bit}, {grouping.ends, true}};
}

__global__ void gather_positions_kernel(SegmentIds indices, Groups groups, int64_t num_segments,
                                        Positions positions) {
  const int64_t position = thread_index();
  if (position >= indices.rows) return;
  const int64_t edge = groups.rows.data ? groups.rows[position] : position;
  const bool is_kept = is_segment(groups.segments[position], num_segments);
  positions.rows[position] = is_kept ? checked_row(indices[edge], indices.num_segments) : 0;
  if (positions.edges) positions.edges[position] = edge;
}

bool needs_64_bits(const SegmentIds& ids) {
  return std::max(ids.rows, ids.num_segments) > TFOPS_LARGEST_32_BIT_INDEX;
}

}  // namespace

Groups group_rows(Queue& queue, const SegmentIds& ids) {
  if (needs_64_bits(ids)) return sort_by_segment<uint64_t>(queue, ids, {});
  if (!sorts_in_one_launch(ids)) return sort_by_segment<uint32_t>(queue, ids, {});
  uint32_t* segments = queue.scratch<uint32_t>(ids.rows);
  uint32_t* rows = queue.scratch<uint32_t>(ids.rows);
  uint32_t* ends = queue.scratch<uint32_t>(ids.num_segments);
  sort_in_one_launch(queue, ids, 1, segments, rows, ends);
  return {{segments, false}, {rows, false}, {ends, false}};
}

Groups sort_rows(Queue& queue, const SegmentIds& ids) {
  if (needs_64_bits(ids)) return sort_by_segment<uint64_t>(queue, ids, {}, Groups::kWithoutEnds);
  return sort_by_segment<uint32_t>(queue, ids, {}, Groups::kWithoutEnds);
}

void group_ids(const SegmentCall& call, int64_t members, int64_t* order, int64_t* ends) {
  SegmentIds ids = call.ids;
  if (sorts_in_one_launch(ids)) {
    const Queue queue(call.op, call.device_index);
    return sort_in_one_launch<int64_t>(queue, ids, members, nullptr, order, ends);
  }
  for (int64_t member = 0; member < members; ++member) {
    Queue queue(call.op, call.device_index);
    queue.launch(widen_groups_kernel, std::max(ids.rows, ids.num_segments), group_rows(queue, ids),
                 ids, order + member * ids.rows, ends + member * ids.num_segments);
    ids.data = static_cast<const char*>(ids.data) + ids.rows * (ids.is_int64 ? 8 : 4);
  }
}

Groups groups_of(Queue& queue, SegmentCall& call) {
  const SegmentIds& ids = call.ids;
  if (call.gather.is_used && call.gather.indices.num_segments == 0) {
    check_ids(call);
    call.ids.rows = call.gather.indices.rows = 0;
    return group_rows(queue, ids);
  }
  if (!call.grouping.ends) return group_rows(queue, ids);
  if (needs_64_bits(ids)) return read_grouping<uint64_t>(queue, ids, call.grouping);
  if (call.grouping.order || ids.stride != 1)
    return read_grouping<uint32_t>(queue, ids, call.grouping);
  return {
      {ids.data, ids.is_int64}, {}, {call.grouping.ends, true}};  // sorted ids serve as they are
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
  if (row_bytes > kIndexBytes || needs_64_bits(call.ids) || sorts_in_one_launch(call.ids))
    return group_rows(queue, call.ids);
  const Payload payload{static_cast<const uint8_t*>(call.values.data),
                        call.values.stride * element_bytes, static_cast<int>(row_bytes)};
  Groups groups = sort_by_segment<uint32_t>(queue, call.ids, payload);
  call.values = {std::exchange(groups.rows.data, nullptr), kIndexBytes / element_bytes};
  return groups;
}

}  // namespace tfops::cuda
