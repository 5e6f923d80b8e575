// Max and average pooling, and the average's transpose.
#include "cpu/pooling/across.h"
#include "cpu/pooling/kernels.h"
#include "cpu/pooling/runs.h"
#include "cpu/pooling/stencils.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

template <class R>
void run(const PoolCall& call) {
  walk(call, {R::kFold, !kIsInteger<typename R::T>, R::kLanes, sizeof(typename R::T),
              sizeof(typename R::Value), into_pixels<R>, along_runs<R>, into_lines<R>, pad_line<R>,
              AcrossPass<R>::run});
}

}  // namespace

void pool_max(const PoolCall& call) {
  visit_real(call, [&]<class T>() {
    if constexpr (!kIsInteger<T>) {
      if (call.target_taps) {
        return call.propagates_nans ? run<Reducer<T, Fold::kMaxWithTaps, true>>(call)
                                    : run<Reducer<T, Fold::kMaxWithTaps>>(call);
      }
      if (call.propagates_nans) return run<Reducer<T, Fold::kMax, true>>(call);
    }
    run<Reducer<T, Fold::kMax>>(call);
  });
}

void pool_average(const PoolCall& call) {
  visit_float(call, [&]<class T>() { run<Reducer<T, Fold::kAverage>>(call); });
}

void pool_spread(const PoolCall& call) {
  visit_float(call, [&]<class T>() { run<Reducer<T, Fold::kSpread>>(call); });
}

}  // namespace tfops::cpu::TFOPS_ISA
