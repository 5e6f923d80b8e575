#pragma once

#include "common/elementwise/call.h"
#include "cpu/isa.h"

namespace tfops::cpu {

// Applies one function to `count` adjacent elements. `out` is aligned to a cache line if it
// `streams`.
using GradLoop = void (*)(void* out, const void* point, const void* grad, int64_t count,
                          double alpha, bool streams);

TFOPS_DECLARE_KERNELS(GradLoop gradient_loop(ScalarType, Function);)

void elementwise_gradient(const GradCall& call);

}  // namespace tfops::cpu
