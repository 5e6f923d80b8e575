#include <algorithm>
#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <utility>

#include "cuda/segment/groups.h"
#include "cuda/segment/ids.h"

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

bool needs_64_bits(const SegmentIds& ids) {
  return std::max(ids.rows, ids.num_segments) > TFOPS_LARGEST_32_BIT_INDEX;
}

}  // namespace

Groups group_rows(Queue& queue, const SegmentIds& ids) {
  return needs_64_bits(ids) ? sort_by_segment<uint64_t>(queue, ids, {})
                            : sort_by_segment<uint32_t>(queue, ids, {});
}

Groups group_values(Queue& queue, SegmentCall& call, int64_t element_bytes) {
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
