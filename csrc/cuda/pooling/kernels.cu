// One file, because nvcc spends longer on torch's headers than on these kernels.
#include "cuda/pooling/average.h"
#include "cuda/pooling/kernels.h"
#include "cuda/pooling/max.h"

namespace tfops::cuda {
namespace {

using namespace pooling;

template <bool kSpreads>
void average(const PoolCall& call) {
  constexpr int64_t kLongSum = 1 << 14;
  int64_t terms = 1;
  for (const Axis& axis : {call.windows.depth, call.windows.height, call.windows.width}) {
    terms *= kSpreads ? std::min(ceil_div(axis.window, axis.stride), axis.output)
                      : std::min(axis.window, axis.input);
  }
  visit_float(call, [&]<class T>() {
    const Average<T, kSpreads> compute{static_cast<const T*>(call.source),
                                       static_cast<T*>(call.target)};
    for_each_pack(call, compute, terms > kLongSum);
  });
}

}  // namespace

void pool_average(const PoolCall& call) { average<false>(call); }
void pool_spread(const PoolCall& call) { average<true>(call); }

void pool_max(const PoolCall& call) {
  visit_real(call, [&]<class T>() {
    const T* source = static_cast<const T*>(call.source);
    T* target = static_cast<T*>(call.target);
    if constexpr (!kIsInteger<T>) {
      if (call.target_taps) {
        return for_each_pack(
            call, Largest<T, true>{source, target, call.target_taps, call.propagates_nans});
      }
    }
    for_each_pack(call, Largest<T, false>{source, target, nullptr, call.propagates_nans});
  });
}

void pool_find(const PoolCall& call) {
  visit_real(call, [&]<class Stored>() {
    using T = Comparable<Stored>;
    for_each_pack(call,
                  Find<T>{static_cast<const T*>(call.source), static_cast<const T*>(call.wanted),
                          static_cast<int64_t*>(call.target), call.propagates_nans, call.or_first});
  });
}

void pool_locate(const PoolCall& call) {
  for_each_pack(call, Locate{call.taps, static_cast<int64_t*>(call.target)});
}

void pool_gather(const PoolCall& call) {
  visit_float(call, [&]<class Stored>() {
    using T = std::conditional_t<kIsHalf<Stored>, uint16_t, Stored>;  // a copy needs no conversion
    for_each_pack(call, Gather<T>{static_cast<const T*>(call.source), call.taps, call.indices,
                                  static_cast<T*>(call.target)});
  });
}

void pool_scatter(const PoolCall& call) {
  visit_float(call, [&]<class T>() {
    const T* source = static_cast<const T*>(call.source);
    T* target = static_cast<T*>(call.target);
    if (call.taps) return for_each_pack(call, Scatter<T, uint8_t>{source, call.taps, target});
    for_each_pack(call, Scatter<T, int64_t>{source, call.indices, target});
  });
}

}  // namespace tfops::cuda
