// The derivatives of prod, min and max. Each first builds tables with a row per segment, from which
// one pass over the rows gives the derivative in either direction.
#include "cpu/segment/kernels.h"
#include "cpu/segment/map_rows.h"
#include "cpu/segment/reduce_rows.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

template <class T>
Scratch<Accumulator<T>> new_table(const SegmentCall& call) {
  return Scratch<Accumulator<T>>(call.ids.num_segments * call.width);
}

// Counts the elements of each segment and column that equal `targets`.
template <class T>
void count_equal(const Plan& plan, const SegmentCall& call, BySegment<T> targets,
                 const Sink<Accumulator<T>>& sink) {
  reduce_rows<Sum<Accumulator<T>>>(plan, call, Terms(OneIfEqual{}, ByRow<T>(call.data), targets),
                                   sink);
}

// A segment that is empty or NaN has no winners.
constexpr auto kShareAmongTies = [](auto value, auto ties) {
  return value / OneIfZeroElseSelf{}(ties);
};

template <class T, class Value = Accumulator<T>>
void extremum_jvp(const SegmentCall& call) {
  const int64_t width = call.width;
  const Plan plan = plan_reduction(call, sizeof(Value));
  const BySegment<T> result(call.result);
  const auto ties = new_table<T>(call);
  count_equal<T>(plan, call, result, {ties.get(), {}});
  const Terms terms(ValueIfEqual{}, ByRow<T>(call.values), ByRow<T>(call.data), result);
  reduce_rows<Sum<Value>>(plan, call, terms,
                          into_output<T>(call, [&](Range segments, Value* totals) {
                            transform(totals, segments.size() * width, kShareAmongTies, totals,
                                      &ties[segments.begin * width]);
                          }));
}

template <class T, class Value = Accumulator<T>>
void extremum_vjp(const SegmentCall& call) {
  const int64_t width = call.width;
  const BySegment<T> grad(call.values), result(call.result);
  const auto shares = new_table<T>(call);
  const auto share_out = [&](Range segments, Value* ties) {
    for (int64_t segment = segments.begin; segment < segments.end; ++segment, ties += width) {
      transform(ties, width, kShareAmongTies, grad.at(0, segment), ties);
    }
  };
  count_equal<T>(plan_reduction(call, sizeof(Value)), call, result, {shares.get(), share_out});
  map_rows<T>(call, Terms(ValueIfEqual{}, BySegment<Value>(shares.get(), width),
                          ByRow<T>(call.data), result));
}

// The last two arguments of TimesOthers.
template <class T>
class ProductTables {
  using Value = Accumulator<T>;
  Scratch<Value> nonzero_, zeros_;

 public:
  BySegment<Value> product, at_zero;

  explicit ProductTables(const SegmentCall& call) : product(call.result), at_zero(call.result) {
    // A half result has lost too much range and precision to be divided.
    if constexpr (!kIsHalf<T>) {
      if (!may_hide_zeros(call)) return;
    }
    const int64_t width = call.width;
    const Plan plan = plan_reduction(call, sizeof(Value));
    nonzero_ = new_table<T>(call);
    zeros_ = new_table<T>(call);
    const std::vector<T> zero_row(width, T(0));
    count_equal<T>(plan, call, {zero_row.data(), 0}, {zeros_.get(), {}});
    const auto split = [&](Range segments, Value* nonzero) {
      Value* zeros = &zeros_[segments.begin * width];
      for (int64_t index = 0; index < segments.size() * width; ++index) {
        const Value count = zeros[index], value = nonzero[index];
        nonzero[index] = count == Value(0) ? value : Value(0);
        zeros[index] = count == Value(1) ? value : Value(0);
      }
    };
    reduce_rows<Prod<Value>>(plan, call, Terms(OneIfZeroElseSelf{}, ByRow<T>(call.data)),
                             {nonzero_.get(), split});
    product = {nonzero_.get(), width};
    at_zero = {zeros_.get(), width};
  }

 private:
  // A zero among the factors makes the product 0, or NaN beside an infinity.
  static bool may_hide_zeros(const SegmentCall& call) {
    const BySegment<T> result(call.result);
    std::atomic<bool> found = false;
    run_ranges(call.ids.num_segments, call.width * sizeof(T), [&](Range segments) {
      int suspects = 0;
      for (int64_t segment = segments.begin; segment < segments.end && !suspects; ++segment) {
        const T* row = result.at(0, segment);
        for (int64_t column = 0; column < call.width; ++column) {
          suspects |= (row[column] == T(0)) | (row[column] != row[column]);
        }
      }
      if (suspects) found = true;
    });
    return found;
  }
};

template <class T, class Value = Accumulator<T>>
void product_jvp(const SegmentCall& call) {
  const ProductTables<T> tables(call);
  const Terms terms(TimesOthers<false>{}, ByRow<T>(call.values), ByRow<T>(call.data),
                    tables.product, tables.at_zero);
  reduce_rows<Sum<Value>>(plan_reduction(call, sizeof(Value)), call, terms, into_output<T>(call));
}

template <class T>
void product_vjp(const SegmentCall& call) {
  const ProductTables<T> tables(call);
  map_rows<T>(call, Terms(TimesOthers<true>{}, BySegment<T>(call.values), ByRow<T>(call.data),
                          tables.product, tables.at_zero));
}

}  // namespace

void segment_reduce_jvp(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsInteger<T>) {
      if (call.reduction == Reduction::kProd) return product_jvp<T>(call);
      if constexpr (!kIsComplex<T>) extremum_jvp<T>(call);
    }
  });
}

void segment_reduce_vjp(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsInteger<T>) {
      if (call.reduction == Reduction::kProd) return product_vjp<T>(call);
      if constexpr (!kIsComplex<T>) extremum_vjp<T>(call);
    }
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
