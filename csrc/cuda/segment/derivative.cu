// The derivatives of prod, min and max. One sort serves all the passes of a call.
#include "cuda/segment/kernels.h"
#include "cuda/segment/map_rows.h"
#include "cuda/segment/reduce_rows.h"

namespace tfops::cuda {
namespace {

// A total, beside a count of its special elements (ties or zeros), so one pass finds both.
template <class Total, class Tally>
struct Counted {
  Total total;
  Tally count;
};

template <class Reducer, class Tally>
struct Counting {
  using Value = Counted<typename Reducer::Value, Tally>;
  static __device__ __forceinline__ Value identity() { return {Reducer::identity(), 0}; }
  static __device__ __forceinline__ Value combine(Value a, Value b) {
    return {Reducer::combine(a.total, b.total), a.count + b.count};
  }
};

// A segment that is empty or NaN has no winners.
struct ShareAmongTies {
  template <class V>
  __device__ __forceinline__ V operator()(Counted<V, V> winners) const {
    return winners.total / OneIfZeroElseSelf{}(winners.count);
  }
};

struct CountedIfEqual {
  template <class V>
  __device__ __forceinline__ Counted<V, V> operator()(V value, V x, V target) const {
    return {ValueIfEqual{}(value, x, target), OneIfEqual{}(x, target)};
  }
};

struct CountedIfZero {
  template <class V>
  __device__ __forceinline__ Counted<V, float> operator()(V x) const {
    return {OneIfZeroElseSelf{}(x), x == V{} ? 1.0f : 0.0f};
  }
};

// Takes counts of ties, and writes the gradient that each of them gets.
template <class T, class Value = Accumulator<T>>
struct IntoShares {
  BySegment<T> grad;
  Value* shares;

  template <int kSize>
  __device__ __forceinline__ void operator()(const Pack<Value, kSize>& ties, Place place,
                                             int64_t offset, int64_t) const {
    const Pack<T, kSize> grads = grad.template fetch<kSize>(place);
    store(shares + offset, make_pack<Value, kSize>([&](int index) {
            return ShareAmongTies{}(Counted<Value, Value>{grads[index], ties[index]});
          }));
  }
};

// Writes the last two arguments of TimesOthers.
template <class Value>
struct IntoProductTables {
  Value *product, *at_zero;

  template <int kSize>
  __device__ __forceinline__ void operator()(const Pack<Counted<Value, float>, kSize>& nonzero,
                                             Place, int64_t offset, int64_t) const {
    const auto with_zeros = [&](float zeros) {
      return make_pack<Value, kSize>([&](int index) {
        return nonzero[index].count == zeros ? nonzero[index].total : Value(0);
      });
    };
    store(product + offset, with_zeros(0));
    store(at_zero + offset, with_zeros(1));
  }
};

template <class T>
class Derivative {
  using Value = Accumulator<T>;

 public:
  explicit Derivative(const SegmentCall& call)
      : call_(call), queue_(call.op, call.device_index), groups_(group_rows(queue_, call.ids)) {}

  void extremum_jvp() {
    const auto terms = make_terms(CountedIfEqual{}, ByRow<T>{call_.values}, data(), result());
    reduce<Counting<Sum<Value>, Value>>(terms, Into<T, ShareAmongTies>{call_.out});
  }

  void extremum_vjp() {
    Value* shares = new_table();
    reduce<Sum<Value>>(make_terms(OneIfEqual{}, data(), result()),
                       IntoShares<T>{{call_.values}, shares});
    map(make_terms(ValueIfEqual{}, by_segment(shares), data(), result()));
  }

  void product_jvp() {
    reduce<Sum<Value>>(times_others<false>(ByRow<T>{call_.values}), Into<T>{call_.out});
  }

  void product_vjp() { map(times_others<true>(BySegment<T>{call_.values})); }

 private:
  ByRow<T> data() const { return {call_.data}; }
  BySegment<T> result() const { return {call_.result}; }
  BySegment<Value> by_segment(const Value* table) const { return {{table, call_.width}}; }
  Value* new_table() { return queue_.scratch<Value>(call_.ids.num_segments * call_.width); }

  // The host cannot learn whether `result` hides a zero without waiting, so it always counts them.
  template <bool kConjugate, class Values>
  auto times_others(Values values) {
    const IntoProductTables<Value> tables{new_table(), new_table()};
    reduce<Counting<Prod<Value>, float>>(make_terms(CountedIfZero{}, data()), tables);
    return make_terms(TimesOthers<kConjugate>{}, values, data(), by_segment(tables.product),
                      by_segment(tables.at_zero));
  }

  template <class Reducer, class RowTerms, class Sink>
  void reduce(const RowTerms& terms, const Sink& sink) {
    reduce_rows<Reducer>(queue_, call_, groups_, terms, sink);
  }

  template <class RowTerms>
  void map(const RowTerms& terms) {
    map_rows<T>(queue_, call_, if_worth_following<T>(call_, groups_), terms);
  }

  const SegmentCall call_;
  Queue queue_;
  const Groups groups_;
};

}  // namespace

void segment_reduce_jvp(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsInteger<T>) {
      if (call.reduction == Reduction::kProd) return Derivative<T>(call).product_jvp();
      if constexpr (!kIsComplex<T>) Derivative<T>(call).extremum_jvp();
    }
  });
}

void segment_reduce_vjp(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsInteger<T>) {
      if (call.reduction == Reduction::kProd) return Derivative<T>(call).product_vjp();
      if constexpr (!kIsComplex<T>) Derivative<T>(call).extremum_vjp();
    }
  });
}

}  // namespace tfops::cuda
