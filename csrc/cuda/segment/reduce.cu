// The reductions.
#include "cuda/segment/kernels.h"
#include "cuda/segment/reduce_rows.h"

namespace tfops::cuda {
namespace {

// Writes the result, with all that depends on the number of rows.
template <class Reducer, class In, class Out>
struct IntoResult {
  using Value = typename Reducer::Value;

  Out* out;
  const Out* empty_value;
  Reduction reduction;

  template <int kSize>
  __device__ __forceinline__ void operator()(const Pack<Value, kSize>& totals, Place,
                                             int64_t offset, int64_t row_count) const {
    store(out + offset,
          make_pack<Out, kSize>([&](int index) { return finish(totals[index], row_count); }));
  }

  __device__ __forceinline__ Out finish(Value total, int64_t row_count) const {
    if constexpr (!std::is_same_v<In, Out>) {
      return integer_average<In>(total, divisor<double>(reduction, row_count));
    } else if constexpr (std::is_same_v<Reducer, Sum<Value>> && !kIsInteger<Value>) {
      return reduction == Reduction::kSum ? total : total / divisor<Value>(reduction, row_count);
    } else {
      return empty_value && row_count == 0 ? *empty_value : Out(total);
    }
  }
};

template <class Reducer, class In, class Out>
void reduce(SegmentCall call) {
  Queue queue(call.op, call.device_index);
  const Groups groups = group_values(queue, call, sizeof(In));
  const IntoResult<Reducer, In, Out> sink{
      static_cast<Out*>(call.out), static_cast<const Out*>(call.empty_value), call.reduction};
  reduce_rows<Reducer>(queue, call, groups, make_terms(Unchanged{}, ByRow<In>{call.values}), sink);
}

}  // namespace

void segment_reduce(SegmentCall call) {
  visit_reducer(call, [&]<class Reducer, class In, class Out>() { reduce<Reducer, In, Out>(call); });
}

}  // namespace tfops::cuda
