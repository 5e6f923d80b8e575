// The derivatives of prod, min and max.
#include "common/segment/products.h"
#include "cuda/segment/kernels.h"
#include "cuda/segment/map_rows.h"
#include "cuda/segment/reduce.h"

namespace tfops::cuda {
namespace {

// The total of a segment's winners, beside their number, so that one pass finds both.
template <class V>
struct Counted {
  V total, count;
};

template <class V>
struct CountingSum {
  using Value = Counted<V>;
  static __device__ __forceinline__ Value identity() { return {0, 0}; }
  static __device__ __forceinline__ Value combine(Value a, Value b) {
    return {a.total + b.total, a.count + b.count};
  }
};

// A segment that is empty or NaN has no winners.
struct ShareAmongTies {
  template <class V>
  __device__ __forceinline__ V operator()(Counted<V> winners) const {
    return winners.total / OneIfZeroElseSelf{}(winners.count);
  }
};

struct CountedIfEqual {
  template <class V>
  __device__ __forceinline__ Counted<V> operator()(V value, V x, V target) const {
    return {ValueIfEqual{}(value, x, target), OneIfEqual{}(x, target)};
  }
};

struct AsFactor {
  template <class V>
  __device__ __forceinline__ auto operator()(V x) const {
    return ScaledProd<V>::factor(x);
  }
};

// `value` times the product of a segment's elements other than x, given the whole product.
template <bool kConjugate>
struct TimesOthers {
  template <class V, class Real>
  __device__ __forceinline__ V operator()(V value, V x, V mantissa, Real exponent) const {
    const V others = Scaled<V>{mantissa, exponent}.over(Scaled<V>::of(x));
    return value * (kConjugate ? conjugate(others) : others);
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
            return ShareAmongTies{}(Counted<Value>{grads[index], ties[index]});
          }));
  }
};

// Writes the last two arguments of TimesOthers.
template <class Value, class Real = typename PartsOf<Value>::Real>
struct IntoProductTables {
  using Reducer = ScaledProd<Value>;
  Value* mantissas;
  Real* exponents;

  template <int kSize>
  __device__ __forceinline__ void operator()(const Pack<typename Reducer::Value, kSize>& products,
                                             Place, int64_t offset, int64_t) const {
    const auto total = [&](int index) { return Reducer::total(products[index]); };
    store(mantissas + offset, make_pack<Value, kSize>([&](int at) { return total(at).mantissa; }));
    store(exponents + offset, make_pack<Real, kSize>([&](int at) { return total(at).exponent; }));
  }
};

template <class T>
class Derivative {
  using Value = Accumulator<T>;

 public:
  explicit Derivative(const SegmentCall& call) : call_(call), queue_(call.op, call.device_index) {}

  void extremum_jvp() {
    const auto terms = make_terms(CountedIfEqual{}, ByRow<T>{call_.values}, data(), result());
    reduce<CountingSum<Value>>(terms, Into<T, ShareAmongTies>{call_.out});
  }

  void extremum_vjp() {
    Value* shares = new_table();
    reduce<Sum<Value>>(make_terms(OneIfEqual{}, data(), result()),
                       IntoShares<T>{{call_.values}, shares});
    map(make_terms(ValueIfEqual{}, by_segment(shares), data(), result()));
  }

  void product_jvp() {
    const auto terms = times_others<false>(ByRow<T>{call_.values});  // which groups the rows
    reduce_rows<Sum<Value>>(queue_, call_, groups_, terms, Into<T>{call_.out});
  }

  void product_vjp() { map(times_others<true>(BySegment<T>{call_.values})); }

 private:
  ByRow<T> data() const { return {call_.data}; }
  BySegment<T> result() const { return {call_.result}; }
  template <class Element>
  BySegment<Element> by_segment(const Element* table) const {
    return {{table, call_.width}};
  }
  template <class Element = Value>
  Element* new_table() {
    return queue_.scratch<Element>(call_.ids.num_segments * call_.width);
  }

  // The host cannot learn without waiting whether `result` can be divided, so it is never used.
  template <bool kConjugate, class Values>
  auto times_others(Values values) {
    const IntoProductTables<Value> tables{new_table(), new_table<typename PartsOf<Value>::Real>()};
    reduce<ScaledProd<Value>>(make_terms(AsFactor{}, data()), tables);
    return make_terms(TimesOthers<kConjugate>{}, values, data(), by_segment(tables.mantissas),
                      by_segment(tables.exponents));
  }

  template <class Reducer, class RowTerms, class Sink>
  void reduce(const RowTerms& terms, const Sink& sink) {
    reduce_unsorted<Reducer>(queue_, call_, groups_, terms, sink);
  }

  template <class RowTerms>
  void map(const RowTerms& terms) {
    map_rows<T>(queue_, call_, if_worth_following<T>(call_, groups_), terms);
  }

  const SegmentCall call_;
  Queue queue_;
  Groups groups_{};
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
