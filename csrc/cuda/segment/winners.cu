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

// Where any element is NaN, so is the extremum.
struct RowIfWinner {
  template <class V>
  __device__ __forceinline__ uint64_t operator()(V x, V best, uint64_t row) const {
    return x == best || x != x ? row : Min<uint64_t>::identity();
  }
};

}  // namespace

void segment_winners(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsComplex<T>) {
      using Bits = Wrapping<T>;  // equality ignores the sign
      Queue queue(call.op, call.device_index);
      Groups groups{};
      const BySegment<Bits> best{{reduce_to_table<T>(queue, groups, call), call.width}};
      reduce_unsorted<Min<uint64_t>>(
          queue, call, groups,
          make_terms(RowIfWinner{}, ByRow<Bits>{call.values}, best, RowNumber{}),
          Into<uint64_t>{call.out});
    }
  });
}

}  // namespace tfops::cuda
