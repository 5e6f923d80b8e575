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
  bool has_bytes;  // the images are uint8, and otherwise float32
  int64_t batch, channels;
  const void* images;
  float* out;
  Taps down, across;

  // Whichever order reads less. A narrow pixel costs as much as a short vector.
  bool mixes_rows_first() const {
    const double line = double(across.count) * std::max<int64_t>(channels, 8);
    const double taps = double(down.count) * channels;
    return taps * across.inputs + line * down.outputs <=
           taps * across.outputs + line * std::min(down.inputs, down.count);
  }
};

}  // namespace tfops
