// Softmax and logsumexp. The exponentials are taken over flat stretches of the output, so that they
// fill whole vectors however narrow the rows are.
#include "cpu/exp.h"
#include "cpu/segment/kernels.h"
#include "cpu/segment/map_rows.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

template <class T>
Scratch<T> reduce_to_table(const Plan& plan, SegmentCall call, Reduction reduction, Matrix values) {
  Scratch<T> table(call.ids.num_segments * call.width);
  call.reduction = reduction;
  call.clamps = true;  // a fully masked segment then has terms of 0
  call.values = values;
  call.out = table.get();
  segment_reduce_by(plan, call);
  return table;
}

template <class T>
void exponentiate(T* values, int64_t count) {
  transform(
      values, count, [](auto x) TFOPS_INLINE_LAMBDA { return exp_of_nonpositive<T>(x); }, values);
}

// Leaves exp(x - largest) in `terms`, and finds each segment's total of them.
template <class T>
struct Exponentials {
  Scratch<T> largest, totals;

  Exponentials(SegmentCall call, void* terms) {
    const Plan plan = plan_reduction(call, sizeof(T));
    largest = reduce_to_table<T>(plan, call, Reduction::kMax, call.values);
    call.out = terms;
    map_rows<T>(
        call, Terms(BelowLargest{}, ByRow<T>(call.values), BySegment<T>(largest.get(), call.width)),
        exponentiate<T>);
    totals = reduce_to_table<T>(plan, call, Reduction::kSum, {terms, call.width});
  }
};

}  // namespace

void segment_softmax(SegmentCall call) {
  visit_wide_float(call, [&]<class T>() {
    const Exponentials<T> found(call, call.out);
    map_rows<T>(call, Terms(ShareOfTotal{}, ByRow<T>(Matrix{call.out, call.width}),
                            BySegment<T>(found.totals.get(), call.width)));
  });
}

void segment_logsumexp(SegmentCall call) {
  visit_wide_float(call, [&]<class T>() {
    const Scratch<T> terms(call.ids.rows * call.width);
    const Exponentials<T> found(call, terms.get());
    run_ranges(call.ids.num_segments * call.width, 64, [&](Range range) {
      for (int64_t index = range.begin; index < range.end; ++index) {
        static_cast<T*>(call.out)[index] = found.largest[index] + std::log(found.totals[index]);
      }
    });
  });
}

void segment_softmax_vjp(SegmentCall call) {
  visit_wide_float(call, [&]<class T>() {
    const ByRow<T> grad(call.values), softmax(call.data);
    map_rows<T>(call, Terms(Product{}, grad, softmax));
    const Scratch<T> expected = reduce_to_table<T>(plan_reduction(call, sizeof(T)), call,
                                                   Reduction::kSum, {call.out, call.width});
    map_rows<T>(call, Terms(TimesSoftmaxJacobian{}, grad, softmax,
                            BySegment<T>(expected.get(), call.width)));
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
