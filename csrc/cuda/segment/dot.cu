// The gradient of a gather's weights: for each edge and head, the dot product of a row of the table
// with a row of its segment. A few lanes share each, in chunks of four columns, and merge by
// shuffles.
#include <bit>

#include "cuda/segment/ids.h"
#include "cuda/segment/kernels.h"
#include "cuda/segment/terms.h"

namespace tfops::cuda {
namespace {

constexpr int kChunk = 4;

template <class Value>
__device__ __forceinline__ Value weight_at(Weights weights, int64_t index) {
  return weights ? static_cast<const Value*>(weights)[index] : 1;
}

// Loads are of kSize elements, which changes no bit of the result.
template <class T, int kSize, bool kGated>
__global__ void __launch_bounds__(kBlockSize)
    dot_kernel(const SegmentCall call, const Matrix segment_values, int64_t head_width,
               int lane_bits) {
  using Value = Accumulator<T>;
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  const int64_t heads = call.gather.heads, team = thread_index() >> lane_bits;
  const int64_t position = team / heads, head = team % heads;

  // A thread with nothing to do still joins the shuffles.
  Value total = 0;
  int64_t slot = -1;
  if (position < call.ids.rows) {
    const int64_t edge = row_in_order(call.grouping.order, position, call.ids.rows);
    const int64_t segment = checked_segment(call.ids[edge], call.ids);
    const int64_t table_rows = call.gather.indices.num_segments;
    slot = edge * heads + head;
    if (segment < call.ids.num_segments) {
      Place place{checked_row(call.gather.indices[edge], table_rows), segment, 0};
      const Value index_weight = kGated ? weight_at<Value>(call.gather.index_weights, slot) : 1;
      const Value id_weight = kGated ? weight_at<Value>(call.gather.id_weights, slot) : 1;
      const int64_t width = table_rows > 0 ? head_width : 0;
      for (int64_t chunk = lane * kChunk; chunk < width; chunk += lanes * kChunk) {
#pragma unroll
        for (int offset = 0; offset < kChunk; offset += kSize) {
          if (chunk + offset >= width) break;
          place.column = head * head_width + chunk + offset;
          const auto left = ByRow<T>{call.values}.template fetch<kSize>(place);
          const auto right = BySegment<T>{segment_values}.template fetch<kSize>(place);
          auto terms = make_pack<Value, kSize>(
              [&](int index) { return Value(left[index]) * Value(right[index]); });
          if constexpr (kGated) {
            const auto by_index = ByRow<T>{call.data}.template fetch<kSize>(place);
            const auto by_id = BySegment<T>{call.result}.template fetch<kSize>(place);
            terms = make_pack<Value, kSize>([&](int index) {
              return ValueIfEqual{}(terms[index], index_weight * by_index[index],
                                    id_weight * by_id[index]);
            });
          }
#pragma unroll
          for (int index = 0; index < kSize; ++index) total += terms[index];
        }
      }
    }
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) total += shuffle_xor(total, distance);
  if (slot >= 0 && lane == 0) static_cast<Value*>(call.out)[slot] = total;
}

template <class T, bool kGated>
void dot(const SegmentCall& call, Matrix segment_values) {
  const Queue queue(call.op, call.device_index);
  const int64_t head_width = call.head_width();
  // Two chunks for each lane keep its loads in flight together.
  const int64_t most_lanes = std::min<int64_t>(head_width / (2 * kChunk), kWarpSize);
  const int lane_bits = std::bit_width(static_cast<uint64_t>(most_lanes / 2));
  constexpr int kPack = std::min<int>(kChunk, kAccessBytes / sizeof(T));
  const bool packs = columns_fit<T>(call, kPack) && is_aligned<T>(segment_values, kPack);
  queue.launch(packs ? dot_kernel<T, kPack, kGated> : dot_kernel<T, 1, kGated>,
               call.ids.rows * call.gather.heads << lane_bits, call, segment_values, head_width,
               lane_bits);
}

}  // namespace

void segment_dot(SegmentCall call, Matrix segment_values) {
  if (call.gather.has_gate)
    return visit_wide_float(call, [&]<class T>() { dot<T, true>(call, segment_values); });
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (std::is_floating_point_v<Accumulator<T>>) dot<T, false>(call, segment_values);
  });
}

}  // namespace tfops::cuda
