// The derivatives of min and max. Each first counts the ties of each segment, after which one pass
// over the rows gives the derivative in either direction.
#include "cpu/segment/kernels.h"
#include "cpu/segment/map_rows.h"
#include "cpu/segment/reduce_rows.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

template <class T>
Scratch<Accumulator<T>> new_table(const SegmentCall& call) {
  return Scratch<Accumulator<T>>(call.ids.num_segments * call.width);
}

// Counts the elements of each segment and column that equal the result.
template <class T>
void count_ties(const Plan& plan, const SegmentCall& call, const Sink<Accumulator<T>>& sink) {
  const Terms terms(OneIfEqual{}, ByRow<T>(call.data), BySegment<T>(call.result));
  reduce_rows<Sum<Accumulator<T>>>(plan, call, terms, sink);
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
  count_ties<T>(plan, call, {ties.get(), {}});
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
  count_ties<T>(plan_reduction(call, sizeof(Value)), call, {shares.get(), share_out});
  map_rows<T>(call, Terms(ValueIfEqual{}, BySegment<Value>(shares.get(), width),
                          ByRow<T>(call.data), result));
}

}  // namespace

void segment_extremum_jvp(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (std::is_floating_point_v<Accumulator<T>>) extremum_jvp<T>(call);
  });
}

void segment_extremum_vjp(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (std::is_floating_point_v<Accumulator<T>>) extremum_vjp<T>(call);
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
