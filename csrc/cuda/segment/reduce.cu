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
    const auto write = [&](const auto& finish) {
      store(out + offset, make_pack<Out, kSize>([&](int index) { return finish(totals[index]); }));
    };
    if constexpr (!std::is_same_v<In, Out>) {
      const double by = divisor<double>(reduction, row_count);
      write([&](Value total) { return integer_average<In>(total, by); });
    } else if constexpr (std::is_same_v<Reducer, Sum<Value>> && !kIsInteger<Value>) {
      if (reduction == Reduction::kSum) return write(Unchanged{});
      const Value by = divisor<Value>(reduction, row_count);
      write([&](Value total) { return total / by; });
    } else if (empty_value && row_count == 0) {
      write([&](Value) { return *empty_value; });
    } else {
      write(Unchanged{});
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
  visit_reducer(call,
                [&]<class Reducer, class In, class Out>() { reduce<Reducer, In, Out>(call); });
}

}  // namespace tfops::cuda
