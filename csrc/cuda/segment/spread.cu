// The transpose of sum, mean and sqrt_n.
#include "cuda/segment/kernels.h"
#include "cuda/segment/map_rows.h"

namespace tfops::cuda {
namespace {

template <class T>
__global__ void divide_rows_kernel(BySegment<T> values, const Count* counts, Reduction reduction,
                                   int64_t num_segments, int64_t width, T* out) {
  const int64_t index = thread_index(), segment = index / width;
  if (segment >= num_segments) return;
  const Accumulator<T> value = values.template fetch<1>({0, segment, index % width})[0];
  out[index] = value / divisor<Accumulator<T>>(reduction, counts[segment]);
}

// A sort moves about 100 bytes for each row. It can spare the read of that row's value from memory.
bool is_worth_sorting(const Queue& queue, const SegmentIds& ids, int64_t row_bytes) {
  return row_bytes >= 256 && ids.rows >= 4 * ids.num_segments &&
         ids.num_segments * row_bytes > 2 * queue.cache_bytes();
}

template <class T>
void spread(SegmentCall call) {
  Queue queue(call.op, call.device_index);
  const int64_t num_segments = call.ids.num_segments, row_bytes = call.width * sizeof(T);
  if (num_segments == 0) {
    check_ids(call);
    return queue.fill_with_zeros(call.out, call.ids.rows * row_bytes);
  }
  if (is_average(call.reduction)) {
    T* divided = queue.scratch<T>(num_segments * call.width);
    queue.launch(divide_rows_kernel<T>, num_segments * call.width, BySegment<T>{call.values},
                 count_rows(queue, call.ids), call.reduction, num_segments, call.width, divided);
    call.values = {divided, call.width};
  }
  const Groups groups =
      is_worth_sorting(queue, call.ids, row_bytes) ? group_rows(queue, call.ids) : Groups{};
  using Bits = std::conditional_t<kIsHalf<T>, uint16_t, T>;  // a copy needs no conversion
  map_rows<Bits>(queue, call, groups, make_terms(Unchanged{}, BySegment<Bits>{call.values}));
}

}  // namespace

void segment_spread(SegmentCall call) {
  visit_linear_dtype(call, [&]<class T>() {
    if constexpr (!kIsInteger<T>) spread<T>(call);
  });
}

}  // namespace tfops::cuda
