// Max and average pooling, and the average's transpose.
#include "cpu/pooling/kernels.h"
#include "cpu/pooling/lines.h"

namespace tfops::cpu::TFOPS_ISA {

void pool_max(const PoolCall& call) {
  visit_real(call, [&]<class T>() {
    if constexpr (!kIsInteger<T>) {
      if (call.target_taps) {
        return call.propagates_nans ? LinePasses<T, Fold::kMaxWithTaps, true>::run(call)
                                    : LinePasses<T, Fold::kMaxWithTaps>::run(call);
      }
      if (call.propagates_nans) return LinePasses<T, Fold::kMax, true>::run(call);
    }
    LinePasses<T, Fold::kMax>::run(call);
  });
}

void pool_average(const PoolCall& call) {
  visit_float(call, [&]<class T>() { LinePasses<T, Fold::kAverage>::run(call); });
}

void pool_spread(const PoolCall& call) {
  visit_float(call, [&]<class T>() { LinePasses<T, Fold::kSpread>::run(call); });
}

}  // namespace tfops::cpu::TFOPS_ISA
