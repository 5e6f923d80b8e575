// The running statistics of batch norm. Torch's own ops would take ten calls for them.
#pragma once

#include "common/dtypes.h"
#include "common/macros.h"

namespace tfops {

// Sets each `moved` to (1 - factor) * old + factor * batch, or to `batch` if `old` is null. A
// `moved` may be its own `old`.
struct RunningCall {
  struct Statistic {
    const void *batch, *old;
    void* moved;
  };

  const char* op;
  int32_t device_index;
  bool is_double;  // or float
  int64_t channels;
  double factor;
  int64_t count;  // of the elements behind a variance, which is made unbiased first
  Statistic mean, variance;
};

template <class Value>
TFOPS_SHARED void move_statistics(const RunningCall& call, int64_t channel) {
  const Value kept = 1 - call.factor, taken = call.factor;
  const auto move = [&](const RunningCall::Statistic& statistic, Value correction) {
    const Value value = static_cast<const Value*>(statistic.batch)[channel] * correction;
    const Value* old = static_cast<const Value*>(statistic.old);
    static_cast<Value*>(statistic.moved)[channel] =
        old ? kept * old[channel] + taken * value : value;
  };
  move(call.mean, 1);
  move(call.variance, call.count > 1 ? double(call.count) / (call.count - 1) : call.count);
}

}  // namespace tfops
