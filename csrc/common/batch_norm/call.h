// What a batch norm kernel is given, on any device.
#pragma once

#include <cstdint>

#include "common/dtypes.h"
#include "common/macros.h"

namespace tfops {

// A contiguous array of shape [groups, outer, channels, inner], none of them 0. Each group has
// channels of its own, so a vector has shape [groups, channels]. NHWC is [1, NHW, C, 1], NCHW is
// [1, N, C, HW], and a vmap batch becomes the groups.
struct ChannelLayout {
  int64_t groups, outer, channels, inner;

  TFOPS_SHARED int64_t all_channels() const { return groups * channels; }
  TFOPS_SHARED int64_t per_channel() const { return outer * inner; }
  TFOPS_SHARED int64_t width() const { return channels * inner; }
  // The position of a channel's first element.
  TFOPS_SHARED int64_t start(int64_t group, int64_t channel) const {
    return group * outer * width() + channel * inner;
  }
};

// Arrays have `dtype`, and vectors its Accumulator. No output overlaps an input.
struct ChannelCall {
  const char* op;
  ScalarType dtype;
  int32_t device_index;
  ChannelLayout layout;
  const void* x;
  // Below, r is 1 / sqrt(variance + epsilon), or 1 if `variance` is null.
  const void *center, *scale, *variance;
  double epsilon;
};

// Without `grad`, `first` and `second` are the mean and variance of x. With it, they are the sums
// of grad and of grad * (x - center) * r. Given `scaled`, the same pass sets it to grad * scale.
struct ChannelSumsCall : ChannelCall {
  const void* grad;
  void *first, *second, *scaled;
  bool is_total = false;  // `grad` is x, and nothing reads `second`
};

// out = (x - center) * r * scale + offset + other * weight, where scale, offset and the last term
// may be null. Given the two sums of the gradient `other`, out is instead the gradient of training.
struct ChannelMapCall : ChannelCall {
  const void *offset, *other, *weight, *grad_total, *grad_dot;
  void* out;
};

template <class Visit>
void visit_float_dtype(const ChannelCall& call, const Visit& visit) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (std::is_floating_point_v<Accumulator<T>>) {
      visit.template operator()<T>();
    } else {
      fail(call.op, ": x must be floating point, got ", dtype_name(call.dtype));
    }
  });
}

}  // namespace tfops
