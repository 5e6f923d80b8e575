// What other kernels share with the plain reductions.
#pragma once

#include "cuda/segment/reduce_rows.h"
#include "cuda/segment/scatter_rows.h"

namespace tfops::cuda {

// Writes the result, with all that depends on the number of rows.
template <class Reducer, class In, class Out>
struct IntoResult {
  using Value = typename Reducer::Value;

  Out* out;
  const Out* empty_value;
  Reduction reduction;
  bool clamps;

  explicit IntoResult(const SegmentCall& call)
      : out(static_cast<Out*>(call.out)),
        empty_value(static_cast<const Out*>(call.empty_value)),
        reduction(call.reduction),
        clamps(call.clamps) {}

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
    } else if constexpr (kStartsAtInfinity<Reducer>) {
      const Value limit = clamps ? Reducer::finite_limit() : Reducer::identity();
      write([&](Value total) { return Reducer::combine(limit, total); });
    } else {
      write(Unchanged{});
    }
  }
};

// Reduces by atomics if they suit the call and the rows are not grouped yet. Otherwise it leaves
// them grouped, so that one sort serves all the passes of a call.
template <class Reducer, class RowTerms, class Sink>
void reduce_unsorted(Queue& queue, const SegmentCall& call, Groups& groups, const RowTerms& terms,
                     const Sink& sink) {
  if (!groups.exist()) {
    if constexpr (HasEncoding<Reducer>) {
      if (suits_atomics<Reducer>(call)) return scatter_rows<Reducer>(queue, call, terms, sink);
    }
    groups = group_rows(queue, call.ids);
  }
  reduce_rows<Reducer>(queue, call, groups, terms, sink);
}

// The plain reduction, by reduce_unsorted.
void segment_reduce_by(Queue& queue, Groups& groups, SegmentCall call);

// Reduces call.values to a new table of T, the call's dtype.
template <class T>
const T* reduce_to_table(Queue& queue, Groups& groups, SegmentCall call) {
  T* table = queue.scratch<T>(call.ids.num_segments * call.width);
  call.out = table;
  segment_reduce_by(queue, groups, call);
  return table;
}

}  // namespace tfops::cuda
