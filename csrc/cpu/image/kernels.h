#pragma once

#include "common/image/call.h"
#include "cpu/isa.h"

namespace tfops::cpu {

// Output `i` is the weighted sum over the taps from starts[i] to starts[i + 1].
struct Sums {
  int64_t outputs;
  const int64_t *starts, *sources;
  const float* weights;
  bool streams = false;  // whether the stores go past the caches
};

// Each input and output is `width` adjacent elements: a pixel, or a whole line. Inputs
// start `stride` apart.
using Mix = void (*)(const void* in, int64_t stride, float* out, int64_t width, const Sums& sums);

TFOPS_DECLARE_KERNELS(Mix mix_loop(ScalarType dtype, int64_t width);)

void resample(const ResampleCall& call);

}  // namespace tfops::cpu
