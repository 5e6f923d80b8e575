// The resampling primitive as torch sees it: checks and the output, for any device.
//
// A Device supplies `kReadsStrides`, `will_fill`, and the kernel `resample`, which checks the
// values of the taps.
#pragma once

#include <torch/csrc/stable/library.h>

#include "common/image/call.h"
#include "common/tensors.h"

namespace tfops {

template <class Device>
class ImageBindings {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl(ResampleCall::op, TORCH_BOX(&resample));
  }

 private:
  static constexpr const char* op = ResampleCall::op;

  static Tensor resample(Tensor images, Tensor down_sources, Tensor down_targets,
                         Tensor down_weights, int64_t height, Tensor across_sources,
                         Tensor across_targets, Tensor across_weights, int64_t width) {
    ResampleCall call;
    call.dtype = images.scalar_type();
    visit_real_dtype(call.dtype, []<class T>() {});
    if (images.dim() != 4) {
      fail(op, ": images must have 4 dimensions, got shape ", shape_text(images.sizes()));
    }
    call.down = describe(images, 1, down_sources, down_targets, down_weights, height);
    call.across = describe(images, 2, across_sources, across_targets, across_weights, width);
    call.device_index = images.get_device_index();
    call.batch = images.size(0);
    call.channels = images.size(3);
    const Tensor out =
        allocate(images, {call.batch, height, width, call.channels}, ScalarType::Float);
    if (out.numel() == 0) return out;

    // A crop, or the colours of an RGBA image, is read in place.
    const bool has_close_pixels = images.stride(2) <= std::max<int64_t>(4, 2 * call.channels);
    const bool has_dense_pixels = call.channels == 1 || images.stride(3) == 1;
    if (!(Device::kReadsStrides && has_close_pixels && has_dense_pixels)) {
      images = tfops::contiguous(images);
    }
    call.image_stride = images.stride(0);
    call.line_stride = images.stride(1);
    call.pixel_stride = images.size(2) == 1 ? 0 : images.stride(2);
    Device::will_fill(out);
    call.images = images.const_data_ptr();
    call.out = static_cast<float*>(out.mutable_data_ptr());
    Device::resample(call);
    return out;
  }

  static Taps describe(const Tensor& images, int dim, Tensor& sources, Tensor& targets,
                       Tensor& weights, int64_t outputs) {
    if (outputs < 0 || images.size(dim) == 0) {
      fail(op, ": cannot resample ", images.size(dim), " pixels to ", outputs);
    }
    const int64_t count = sources.numel();
    const auto data = [&](const char* name, Tensor& tensor, ScalarType dtype) {
      check_same_device(op, name, tensor, "images", images);
      if (tensor.scalar_type() != dtype || !tensor.sizes().equals({count})) {
        fail(op, ": ", name, " must be ", dtype_name(dtype), " of shape [", count, "], got ",
             dtype_name(tensor.scalar_type()), " of shape ", shape_text(tensor.sizes()));
      }
      tensor = tfops::contiguous(tensor);
      return tensor.const_data_ptr();
    };
    return {images.size(dim),
            outputs,
            count,
            static_cast<const int64_t*>(data("sources", sources, ScalarType::Long)),
            static_cast<const int64_t*>(data("targets", targets, ScalarType::Long)),
            static_cast<const float*>(data("weights", weights, ScalarType::Float))};
  }
};

}  // namespace tfops
