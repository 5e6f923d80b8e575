// The derivatives of prod. Where a segment's products are normal numbers, dividing them by a row
// gives the product of the others. The remaining segments are multiplied again, as products.h does.
#include "common/segment/products.h"
#include "cpu/segment/grouping.h"
#include "cpu/segment/kernels.h"
#include "cpu/segment/map_rows.h"
#include "cpu/segment/reduce_rows.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

// A complex quotient can overflow on the way, so it is always scaled.
template <class V>
TFOPS_INLINE auto can_divide(V product) {
  if constexpr (kIsComplex<V>) {
    return false;
  } else {
    using Limits = std::numeric_limits<typename PartsOf<V>::Lane>;
    const V size = product < 0 ? -product : product;
    return (size >= Limits::min()) & (size <= Limits::max());
  }
}

template <class T>
class Products {
  using Value = Accumulator<T>;
  using Real = typename PartsOf<Value>::Real;
  Scratch<Value> wide_;

 public:
  BySegment<Value> plain;
  Scratch<bool> is_scaled;  // for each segment; the tables below are filled only where it holds
  Scratch<Value> mantissas;
  Scratch<Real> exponents;

  explicit Products(const SegmentCall& call)
      : plain(call.result), is_scaled(call.ids.num_segments) {
    const int64_t size = call.ids.num_segments * call.width;
    if constexpr (kIsHalf<T>) {  // whose result has lost too much range and precision
      wide_ = Scratch<Value>(size);
      reduce_rows<Prod<Value>>(plan_reduction(call, sizeof(Value)), call,
                               Terms(Unchanged{}, ByRow<T>(call.data)), {wide_.get(), {}});
      plain = {wide_.get(), call.width};
    }
    if (!mark_scaled(call)) return;
    mantissas = Scratch<Value>(size);
    exponents = Scratch<Real>(size);
    const GroupedPlan plan = plan_grouped(groups_of(call), call, call.width * sizeof(Value));
    run_tasks(plan.spans.size(), plan.workers, [&](int64_t index) {
      const Span span = plan.spans[index];
      // The first piece of a long segment does it all.
      if (span.positions.begin != plan.groups.offsets[span.segments.begin]) return;
      for (int64_t segment = span.segments.begin; segment < span.segments.end; ++segment) {
        if (!is_scaled[segment]) continue;
        visit_row_shape<Value>(call.width, [&]<class Shape>(Shape) {
          multiply<Shape::kLanes>(call, plan.groups, segment);
        });
      }
    });
  }

 private:
  bool mark_scaled(const SegmentCall& call) {
    std::atomic<bool> found = false;
    run_ranges(call.ids.num_segments, call.width * sizeof(Value), [&](Range segments) {
      bool any = false;
      for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
        const Value* row = plain.at(0, segment);
        int all_divide = 1;
        for (int64_t column = 0; column < call.width; ++column)
          all_divide &= can_divide(row[column]);
        any |= is_scaled[segment] = !all_divide;
      }
      if (any) found = true;
    });
    return found;
  }

  template <int kLanes>
  [[gnu::noinline]] void multiply(const SegmentCall& call, const Groups& groups, int64_t segment) {
    using V = Vector<Value, kLanes>;
    using Reducer = ScaledProd<V>;
    constexpr int64_t kVectors = 16, kAhead = 8;
    const ByRow<T> data(call.data);
    const uint32_t* order = groups.order.get();
    const int64_t width = call.width, last = groups.offsets[call.ids.num_segments] - 1;
    for (int64_t first = 0; first < width; first += kVectors * kLanes) {
      const int64_t count = std::min(kVectors, ceil_div(width - first, kLanes));
      const auto column = [&](int64_t v) { return std::min(first + v * kLanes, width - kLanes); };
      typename Reducer::Value totals[kVectors];
      for (int64_t v = 0; v < count; ++v) totals[v] = Reducer::identity();
      for (int64_t at = groups.offsets[segment]; at < groups.offsets[segment + 1]; ++at) {
        if (order) {
          data.template prefetch_if<Index::kRow>(order[std::min(at + kAhead, last)], first,
                                                 count * kLanes);
        }
        const T* row = data.at(order ? order[at] : at, segment);
        for (int64_t v = 0; v < count; ++v) {
          const V x = load<Value, kLanes>(row + column(v));
          totals[v] = Reducer::combine(totals[v], Reducer::factor(x));
        }
      }
      for (int64_t v = 0; v < count; ++v) {
        // A column's bits must not depend on its neighbours, which a panel may lack.
        const V product = load<Value, kLanes>(plain.at(0, segment) + column(v));
        const Scaled<V> given = Scaled<V>::of_normal(product), found = Reducer::total(totals[v]);
        const auto keeps = can_divide(product);
        const int64_t offset = segment * width + column(v);
        store<kLanes>(&mantissas[offset], keeps ? given.mantissa : found.mantissa);
        store<kLanes>(&exponents[offset], keeps ? given.exponent : found.exponent);
      }
    }
  }
};

// Out of line, or every loop over terms would grow several times over.
template <bool kConjugate, int kLanes, class V, class Value, class Real>
[[gnu::noinline]] V times_scaled_others(V value, V x, const Value* mantissa, const Real* exponent) {
  return TimesOthers<kConjugate>{}(value, x, load<Value, kLanes>(mantissa),
                                   load<Real, kLanes>(exponent));
}

// Terms for `values` times the product of the others. Values by segment are a gradient.
template <class T, Index kValuesBy>
struct OthersTimes {
  static constexpr bool kGathers = false;
  static constexpr int kTables = 3;
  using Value = Accumulator<T>;

  Operand<T, kValuesBy> values;
  ByRow<T> data;
  BySegment<Value> plain;
  const bool* is_scaled;
  const Products<T>* products;
  int64_t width;

  OthersTimes(const SegmentCall& call, const Products<T>& products)
      : values(call.values),
        data(call.data),
        plain(products.plain),
        is_scaled(products.is_scaled.get()),
        products(&products),
        width(call.width) {}

  template <class, int kLanes>
  TFOPS_INLINE auto of_row(int64_t row, int64_t segment) const {
    return [value = values.at(row, segment), x = data.at(row, segment),
            product = plain.at(row, segment), scales = kIsComplex<T> || is_scaled[segment],
            products = products, start = segment * width](int64_t column) TFOPS_INLINE_LAMBDA {
      const auto factor = load<Value, kLanes>(value + column),
                 own = load<Value, kLanes>(x + column);
      if (!scales) [[likely]]
        return factor * (load<Value, kLanes>(product + column) / own);
      return times_scaled_others<kValuesBy == Index::kSegment, kLanes>(
          factor, own, &products->mantissas[start + column], &products->exponents[start + column]);
    };
  }

  template <Index kIndex>
  TFOPS_INLINE void prefetch(uint64_t index, int64_t column, auto count) const {
    values.template prefetch_if<kIndex>(index, column, count);
    data.template prefetch_if<kIndex>(index, column, count);
    plain.template prefetch_if<kIndex>(index, column, count);
  }
};

}  // namespace

void segment_product_jvp(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsInteger<T>) {
      const Products<T> products(call);
      reduce_rows<Sum<Accumulator<T>>>(plan_reduction(call, sizeof(Accumulator<T>)), call,
                                       OthersTimes<T, Index::kRow>(call, products),
                                       into_output<T>(call));
    }
  });
}

void segment_product_vjp(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsInteger<T>) {
      const Products<T> products(call);
      map_rows<T>(call, OthersTimes<T, Index::kSegment>(call, products));
    }
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
