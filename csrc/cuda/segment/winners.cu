// Argmax and argmin: finds each segment's extremum, and then the lowest row that holds it. Rows are
// unsigned, so a segment with none keeps the identity of their minimum, which reads as -1.
#include "cuda/segment/kernels.h"
#include "cuda/segment/reduce.h"

namespace tfops::cuda {
namespace {

struct RowNumber {
  using Element = uint64_t;

  template <int kSize>
  __device__ __forceinline__ Pack<uint64_t, kSize> fetch(Place place) const {
    return make_pack<uint64_t, kSize>([&](int) { return place.row; });
  }
};

// The row that an edge carries, times its weight. Without a gather, that is the edge's own row.
template <class T>
struct Carried {
  using Element = T;
  ByRow<T> table;
  Gather gather;
  int64_t head_width;

  template <int kSize>
  __device__ __forceinline__ Pack<T, kSize> fetch(Place place) const {
    const int64_t edge = place.row;
    if (gather.is_used) place.row = checked_row(gather.indices[edge], gather.indices.num_segments);
    const Pack<T, kSize> row = table.template fetch<kSize>(place);
    if constexpr (std::is_floating_point_v<T>) {
      if (const T* weights = static_cast<const T*>(gather.weights)) {
        const T weight = weights[edge * gather.heads + place.column / head_width];
        return make_pack<T, kSize>([&](int index) { return row[index] * weight; });
      }
    }
    return row;
  }
};

// Where any element is NaN, so is the extremum.
struct RowIfWinner {
  template <class V>
  __device__ __forceinline__ uint64_t operator()(V x, V best, uint64_t row) const {
    return x == best || x != x ? row : Min<uint64_t>::identity();
  }
};

// The extrema are the call's `result`.
template <class T>
void find_winners(Queue& queue, Groups& groups, const SegmentCall& call) {
  using Bits = Wrapping<T>;  // equality ignores the sign
  const Carried<Bits> rows{{call.values}, call.gather, call.head_width()};
  reduce_unsorted<Min<uint64_t>>(
      queue, call, groups,
      make_terms(RowIfWinner{}, rows, BySegment<Bits>{call.result}, RowNumber{}),
      Into<uint64_t>{call.out});
}

}  // namespace

void segment_winners(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsComplex<T>) {
      Queue queue(call.op, call.device_index);
      Groups groups{};
      call.result = {reduce_to_table<T>(queue, groups, call), call.width};
      find_winners<T>(queue, groups, call);
    }
  });
}

void segment_gather_winners(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsComplex<T>) {
      Queue queue(call.op, call.device_index);
      Groups groups = groups_of(queue, call);  // atomics would read a dropped edge's index
      find_winners<T>(queue, groups, call);
    }
  });
}

}  // namespace tfops::cuda
