// Gathers with weights or a gate. Their terms are indexed by the position in the groups, and find
// their own rows.
#include "cuda/segment/kernels.h"
#include "cuda/segment/reduce.h"

namespace tfops::cuda {
namespace {

template <class T>
struct Gathered {
  using Element = T;
  ByRow<T> table;
  const uint32_t* rows;

  template <int kSize>
  __device__ __forceinline__ Pack<T, kSize> fetch(Place place) const {
    return table.template fetch<kSize>({rows[place.row], place.segment, place.column});
  }
};

// A pack lies within one head.
template <class Value>
struct ByHead {
  using Element = Value;
  const Value* weights;
  const uint32_t* edges;
  int64_t heads, head_width;

  template <int kSize>
  __device__ __forceinline__ Pack<Value, kSize> fetch(Place place) const {
    const int64_t head = place.column / head_width;
    const Value weight = weights ? weights[edges[place.row] * heads + head] : 1;
    return make_pack<Value, kSize>([&](int) { return weight; });
  }
};

struct GatedProduct {
  template <class V>
  __device__ __forceinline__ V operator()(V value, V weight, V by_index, V index_weight, V by_id,
                                          V id_weight) const {
    return ValueIfEqual{}(weight * value, index_weight * by_index, id_weight * by_id);
  }
};

template <class T>
class WeightedGather {
 public:
  explicit WeightedGather(const SegmentCall& call)
      : call_(call),
        queue_(call.op, call.device_index),
        groups_(groups_of(queue_, call_)),
        positions_(gather_positions(queue_, call_, groups_, true)) {
    groups_.rows = {};
  }

  template <class Reducer>
  void reduce() {
    run<Reducer>(make_terms(Product{}, gathered(call_.values), by_head(call_.gather.weights)));
  }

  void sum_through_gate() {
    run<Sum<T>>(make_terms(GatedProduct{}, gathered(call_.values), by_head(call_.gather.weights),
                           gathered(call_.data), by_head(call_.gather.index_weights),
                           BySegment<T>{call_.result}, by_head(call_.gather.id_weights)));
  }

 private:
  Gathered<T> gathered(Matrix table) const { return {{table}, positions_.rows}; }

  ByHead<Accumulator<T>> by_head(Weights weights) const {
    return {static_cast<const Accumulator<T>*>(weights), positions_.edges, call_.gather.heads,
            call_.head_width()};
  }

  template <class Reducer, class RowTerms>
  void run(const RowTerms& terms) {
    reduce_rows<Reducer>(queue_, call_, groups_, terms, IntoResult<Reducer, T, T>(call_));
  }

  SegmentCall call_;
  Queue queue_;
  Groups groups_;
  const Positions positions_;
};

}  // namespace

void segment_weighted_reduce(SegmentCall call) {
  if (call.gather.has_gate) {
    return visit_wide_float(call, [&]<class T>() { WeightedGather<T>(call).sum_through_gate(); });
  }
  visit_weighted_reducer(
      call, [&]<class Reducer, class T>() { WeightedGather<T>(call).template reduce<Reducer>(); });
}

}  // namespace tfops::cuda
