// The derivatives of prod. Where a segment's products are normal numbers, dividing them by a row
// gives the product of the others. The remaining segments are multiplied again, by products.h.
#include "common/segment/products.h"
#include "cpu/segment/grouping.h"
#include "cpu/segment/kernels.h"
#include "cpu/segment/map_rows.h"
#include "cpu/segment/reduce_rows.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

template <class V>
TFOPS_INLINE auto can_divide(V product) {
  using Limits = std::numeric_limits<typename PartsOf<V>::Lane>;
  if constexpr (kIsComplex<V>) {  // whose quotient needs room for its steps
    const auto squared = product.real() * product.real() + product.imag() * product.imag();
    return can_divide(squared);
  } else {
    const V size = product < 0 ? -product : product;
    return (size >= Limits::min()) && (size <= Limits::max());
  }
}

template <class V>
TFOPS_INLINE V quotient(V product, V x) {
  if constexpr (kIsComplex<V>) {
    if (!can_divide(x)) [[unlikely]]
      return Scaled<V>::of(product).over(Scaled<V>::of(x));
  }
  return product / x;
}

template <int kLanes, class Mask>
TFOPS_INLINE bool all_lanes(Mask mask) {
  if constexpr (kLanes == 1) {
    return mask;
  } else {
    bool all = true;
    for (int lane = 0; lane < kLanes; ++lane) all &= mask[lane] != 0;
    return all;
  }
}

// What a segment has in the two tables of Products.
enum class Form : uint8_t {
  kNothing,  // the plain products serve
  kZeros,    // the product, and the derivative at a factor of 0
  kScaled,   // a mantissa and an exponent
};

template <int kLanes, class Value>
TFOPS_INLINE Scaled<Vector<Value, kLanes>> load_scaled(const Value* mantissa,
                                                       const Value* exponent) {
  if constexpr (kIsComplex<Value>) {
    return {*mantissa, exponent->real()};
  } else {
    return {load<Value, kLanes>(mantissa), load<Value, kLanes>(exponent)};
  }
}

template <class T>
class Products {
  using Value = Accumulator<T>;
  Scratch<Value> wide_;

 public:
  BySegment<Value> plain;
  Scratch<Form> forms;
  Scratch<Value> first, second;
  std::atomic<int64_t> special = 0;  // how many segments have something in those

  explicit Products(const SegmentCall& call) : plain(call.result), forms(call.ids.num_segments) {
    const int64_t size = call.ids.num_segments * call.width;
    if constexpr (kIsHalf<T>) {  // whose result has lost too much range and precision
      wide_ = Scratch<Value>(size);
      reduce_rows<Prod<Value>>(plan_reduction(call, sizeof(Value)), call,
                               Terms(Unchanged{}, ByRow<T>(call.data)), {wide_.get(), {}});
      plain = {wide_.get(), call.width};
    }
    mark_scaled(call);
    if (special == 0) return;
    first = Scratch<Value>(size);
    second = Scratch<Value>(size);
    const GroupedPlan plan = plan_grouped(groups_of(call), call, call.width * sizeof(Value));
    run_tasks(plan.spans.size(), plan.workers, [&](int64_t index) {
      const Span span = plan.spans[index];
      // The first piece of a long segment does it all.
      if (span.positions.begin != plan.groups.offsets[span.segments.begin]) return;
      for (int64_t segment = span.segments.begin; segment < span.segments.end; ++segment) {
        if (forms[segment] == Form::kNothing) continue;
        visit_row_shape<Value>(call.width, [&]<class Shape>(Shape) {
          if (multiply<Shape::kLanes>(call, plan.groups, segment)) {
            unscale<Shape::kLanes>(call.width, segment);
          }
        });
      }
    });
  }

 private:
  void mark_scaled(const SegmentCall& call) {
    run_ranges(call.ids.num_segments, call.width * sizeof(Value), [&](Range segments) {
      int64_t found = 0;
      for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
        const Value* row = plain.at(0, segment);
        int all_divide = 1;
        for (int64_t column = 0; column < call.width; ++column)
          all_divide &= can_divide(row[column]);
        forms[segment] = all_divide ? Form::kNothing : Form::kScaled;
        found += !all_divide;
      }
      special += found;
    });
  }

  // Returns whether every column's product can be divided, or is 0 over any nonzero factor.
  template <int kLanes>
  [[gnu::noinline]] bool multiply(const SegmentCall& call, const Groups& groups, int64_t segment) {
    using V = Vector<Value, kLanes>;
    using Reducer = ScaledProd<V>;
    constexpr int64_t kVectors = 16, kAhead = 8;
    const ByRow<T> data(call.data);
    const uint32_t* order = groups.order.get();
    const int64_t width = call.width, last = groups.offsets[call.ids.num_segments] - 1;
    constexpr int kVanishes = 3 * std::numeric_limits<typename PartsOf<V>::Lane>::min_exponent;
    bool is_simple = true;
    for (int64_t start = 0; start < width; start += kVectors * kLanes) {
      const int64_t count = std::min(kVectors, ceil_div(width - start, kLanes));
      const auto column = [&](int64_t v) { return std::min(start + v * kLanes, width - kLanes); };
      typename Reducer::Value totals[kVectors];
      for (int64_t v = 0; v < count; ++v) totals[v] = Reducer::identity();
      for (int64_t at = groups.offsets[segment]; at < groups.offsets[segment + 1]; ++at) {
        if (order) {
          data.template prefetch_if<Index::kRow>(order[std::min(at + kAhead, last)], start,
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
        store<kLanes>(&first[offset], keeps ? given.mantissa : found.mantissa);
        store<kLanes>(&second[offset], keeps ? given.exponent : found.exponent);
        is_simple &= all_lanes<kLanes>(keeps | (found.exponent < kVanishes));
      }
    }
    return is_simple;
  }

  // Zeros are common, and their form takes a fraction of the time for each row.
  template <int kLanes>
  [[gnu::noinline]] void unscale(int64_t width, int64_t segment) {
    using V = Vector<Value, kLanes>;
    Value *products = &first[segment * width], *at_zero = &second[segment * width];
    const auto read = [&](int64_t column) {
      return load_scaled<kLanes>(products + column, at_zero + column);
    };
    const auto write = [&](int64_t column, Scaled<V> total) {
      const V product = load<Value, kLanes>(plain.at(0, segment) + column);
      store<kLanes>(products + column, can_divide(product) ? product : total.mantissa * V{});
      store<kLanes>(at_zero + column, total.over(Scaled<V>::of(V{})));
    };
    const int64_t last = width - kLanes;
    const Scaled<V> tail = read(last);  // which the vector before it may overlap
    for (int64_t column = 0; column < last; column += kLanes) write(column, read(column));
    write(last, tail);
    forms[segment] = Form::kZeros;
  }
};

// Out of line, or every loop over terms would grow several times over.
template <int kLanes, class V, class Value>
[[gnu::noinline]] V scaled_others(V x, const Value* mantissa, const Value* exponent) {
  return load_scaled<kLanes>(mantissa, exponent).over(Scaled<V>::of(x));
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
  const Form* forms;
  BySegment<Value> first, second;
  bool is_mostly_special;

  OthersTimes(const SegmentCall& call, const Products<T>& products)
      : values(call.values),
        data(call.data),
        plain(products.plain),
        forms(products.special ? products.forms.get() : nullptr),
        first(products.first.get(), call.width),
        second(products.second.get(), call.width),
        is_mostly_special(products.special > call.ids.num_segments / 4) {}

  template <class, int kLanes>
  TFOPS_INLINE auto of_row(int64_t row, int64_t segment) const {
    using V = Vector<Value, kLanes>;
    const Form form = forms ? forms[segment] : Form::kNothing;
    return [form, value = values.at(row, segment), own = data.at(row, segment),
            product = (form == Form::kNothing ? plain : first).at(row, segment),
            extra = (form == Form::kNothing ? plain : second).at(row, segment)](int64_t column)
               TFOPS_INLINE_LAMBDA {
                 const V x = load<Value, kLanes>(own + column);
                 V others;
                 if (form == Form::kScaled) [[unlikely]] {
                   others = scaled_others<kLanes>(x, product + column, extra + column);
                 } else {
                   others = x == V{} ? load<Value, kLanes>(extra + column)
                                     : quotient(load<Value, kLanes>(product + column), x);
                 }
                 return load<Value, kLanes>(value + column) *
                        (kValuesBy == Index::kSegment ? conjugate(others) : others);
               };
  }

  template <Index kIndex>
  TFOPS_INLINE void prefetch(uint64_t index, int64_t column, auto count) const {
    values.template prefetch_if<kIndex>(index, column, count);
    data.template prefetch_if<kIndex>(index, column, count);
    plain.template prefetch_if<kIndex>(index, column, count);
    if (is_mostly_special) {
      first.template prefetch_if<kIndex>(index, column, count);
      second.template prefetch_if<kIndex>(index, column, count);
    }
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
