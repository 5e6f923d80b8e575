// What the resampling kernels are told. They mix rows and columns in two passes.
#pragma once

#include <algorithm>

#include "common/dtypes.h"

namespace tfops {

// Along one axis, tap `i` adds weights[i] times input sources[i] to output targets[i].
struct Taps {
  int64_t inputs, outputs, count;
  const int64_t *sources, *targets;  // the targets rise
  const float* weights;
};

struct ResampleCall {
  static constexpr const char* op = "_resample";
  int32_t device_index;
  ScalarType dtype;  // of the images
  int64_t batch, channels;
  const void* images;
  int64_t image_stride, line_stride, pixel_stride;  // the channels are adjacent
  float* out;
  Taps down, across;

  // Whichever order reads less. A narrow pixel costs as much as a short vector.
  bool mixes_rows_first() const {
    const double line = double(across.count) * std::max<int64_t>(channels, 8);
    const double widening = dtype == ScalarType::Float ? 0 : double(across.inputs) * channels;
    const double taps = double(down.count) * channels;
    return taps * across.inputs + line * down.outputs <=
           taps * across.outputs + (line + widening) * std::min(down.inputs, down.count);
  }
};

template <class Visit>
void visit_real_dtype(ScalarType dtype, const Visit& visit) {
  visit_dtype(dtype, ResampleCall::op, [&]<class T>() {
    if constexpr (kIsComplex<T>) {
      fail(ResampleCall::op, ": images must be real, got ", dtype_name(dtype));
    } else {
      visit.template operator()<T>();
    }
  });
}

}  // namespace tfops
