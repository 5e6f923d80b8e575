// The pooling primitives as torch sees them: checks, outputs and strides, for any device.
// Anyone can call these ops, so nothing here relies on the checks in Python.
//
// `axes` holds the six fields of an Axis for each of 1 to 3 adjacent dimensions, which
// `inner_dims` more dimensions follow. A Device supplies `allocate` and the kernels.
#pragma once

#include <torch/csrc/stable/library.h>

#include <tuple>

#include "common/pooling/call.h"
#include "common/tensors.h"

namespace tfops {

template <class Device>
class PoolingBindings {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl("_pool_max", TORCH_BOX(&max));
    library.impl("_pool_max_with_taps", TORCH_BOX(&max_with_taps));
    library.impl("_pool_find", TORCH_BOX(&find));
    library.impl("_pool_locate", TORCH_BOX(&locate));
    library.impl("_pool_gather", TORCH_BOX(&gather));
    library.impl("_pool_scatter", TORCH_BOX(&scatter));
    library.impl("_pool_average", TORCH_BOX(&average));
    library.impl("_pool_spread", TORCH_BOX(&spread));
  }

 private:
  using Sizes = std::vector<int64_t>;
  static constexpr int64_t kLimit = int64_t{1} << 60;    // so that a few sizes can be added
  static constexpr int64_t kMaxElements = kLimit / 256;  // a tap may lie 254 planes away
  enum class Side { kInput, kOutput };
  enum class Takes { kFloats, kReals, kTaps };

  // A checked call that reads `source`, which has the shape of one side.
  class Job {
   public:
    PoolCall call{};
    Sizes input_shape, output_shape;

    Job(const char* op, Takes takes, const Tensor& source, Side side, const Sizes& axes,
        int64_t inner_dims)
        : source_(source), side_(side) {
      call.op = op;
      call.dtype = source.scalar_type();
      call.device_index = source.get_device_index();
      bool is_taken = call.dtype == ScalarType::Byte;
      if (takes != Takes::kTaps) {
        visit_dtype(call.dtype, op, [&]<class T>() {
          is_taken = !kIsComplex<T> && (!kIsInteger<T> || takes == Takes::kReals);
        });
      }
      if (!is_taken) fail(op, ": dtype ", dtype_name(call.dtype), " is not supported");
      describe(axes, inner_dims);
      check_like(op, "input", source, side == Side::kInput ? input_shape : output_shape, "input",
                 source);
      double elements = 1;
      for (const int64_t size : input_shape) elements *= size;
      if (elements > kMaxElements) {
        fail<std::runtime_error>(op, ": out of memory for shape ", shape_text(input_shape));
      }
      call.source = read(source);
    }

    // The elements of `tensor` in contiguous order, for as long as the job lives.
    const void* read(const Tensor& tensor) {
      if (tensor.is_contiguous()) return tensor.const_data_ptr();
      Tensor copy = allocate(tensor.sizes(), tensor.scalar_type());
      return copies_.emplace_back(torch::stable::copy_(copy, tensor)).const_data_ptr();
    }

    void read_choices(const Tensor& choices) {
      const ScalarType dtype = choices.scalar_type();
      if (dtype != ScalarType::Byte && dtype != ScalarType::Long) {
        fail(call.op, ": choices must be uint8 or int64, got ", dtype_name(dtype));
      }
      check_same_device(call.op, "choices", choices, "input", source_);
      check_like(call.op, "choices", choices, output_shape, "choices", choices);
      if (dtype == ScalarType::Byte) {
        check_has_taps();
        call.taps = static_cast<const uint8_t*>(read(choices));
      } else {
        call.indices = static_cast<const int64_t*>(read(choices));
      }
    }

    void check_has_taps() const {
      const auto& [depth, height, width, inner] = call.windows;
      if (1.0 * depth.window * height.window * width.window > kNoTap) {
        fail(call.op, ": a window with taps must have at most ", kNoTap, " elements");
      }
    }

    Tensor allocate(Shape shape, ScalarType dtype) const {
      try {
        return Device::allocate(source_, shape, dtype);
      } catch (const std::bad_alloc&) {
        fail<std::runtime_error>(call.op, ": out of memory for shape ", shape_text(shape));
      }
    }

    // Into the other side.
    Tensor run(void (*kernel)(const PoolCall&)) {
      return run(kernel, side_ == Side::kInput ? output_shape : input_shape, call.dtype);
    }

    Tensor run(void (*kernel)(const PoolCall&), Shape shape, ScalarType dtype) {
      Tensor target = allocate(shape, dtype);
      call.target = target.mutable_data_ptr();
      try {
        if (target.numel() > 0) kernel(call);
      } catch (const std::bad_alloc&) {
        fail<std::runtime_error>(call.op, ": out of memory for shape ", shape_text(input_shape));
      }
      return target;
    }

   private:
    void describe(const Sizes& axes, int64_t inner_dims) {
      constexpr int64_t kFields = 6;
      const int64_t count = axes.size() / kFields, rank = source_.dim();
      if (axes.size() % kFields != 0 || count < 1 || count > 3) {
        fail(call.op, ": axes must have 6, 12 or 18 numbers, got ", shape_text(axes));
      }
      if (inner_dims < 0 || inner_dims > rank - count) {
        fail(call.op, ": shape ", shape_text(source_.sizes()), " has no room for ", count,
             " axes and inner_dims = ", inner_dims);
      }
      input_shape = output_shape = source_.sizes().vec();
      const int64_t first = rank - inner_dims - count;
      Windows& windows = call.windows;
      Axis* const slots[] = {&windows.depth, &windows.height, &windows.width};
      for (int64_t index = 0; index < count; ++index) {
        const int64_t* fields = &axes[index * kFields];
        Axis axis{fields[0], fields[1], fields[2], fields[3], fields[4], fields[5]};
        if (!is_valid(axis)) fail(call.op, ": axes are invalid, got ", shape_text(axes));
        if (axis.window == 1) axis.dilation = 1;
        // With one output, any stride from the window's size up means the same.
        if (axis.output == 1) axis.stride = std::min(axis.stride, axis.window);
        *slots[3 - count + index] = axis;
        input_shape[first + index] = axis.input;
        output_shape[first + index] = axis.output;
      }
      const auto product = [&](int64_t begin, int64_t end) {
        uint64_t size = 1;  // may wrap, but only for an empty tensor
        for (int64_t dim = begin; dim < end; ++dim) size *= input_shape[dim];
        return size;
      };
      call.planes = product(0, first);
      windows.inner = product(first + count, rank);
    }

    static bool is_valid(const Axis& axis) {
      const auto [input, output, window, stride, dilation, before] = axis;
      if (std::min({input, output, before}) < 0 || std::min({window, stride, dilation}) < 1 ||
          std::max({input, output, window, stride, dilation, before}) > kLimit) {
        return false;
      }
      if (input == 0 || output == 0) return input == output;
      if (dilation == 1) return before < window && output - 1 <= (input - 1 + before) / stride;
      return stride == 1 && before == 0 && output <= input &&
             window - 1 <= (input - output) / dilation;
    }

    const Tensor source_;
    const Side side_;
    std::vector<Tensor> copies_;
  };

  static Tensor max(Tensor input, Sizes axes, int64_t inner_dims, bool propagate_nans) {
    Job job("max_pool", Takes::kReals, input, Side::kInput, axes, inner_dims);
    job.call.propagates_nans = propagate_nans;
    return job.run(Device::max);
  }

  static std::tuple<Tensor, Tensor> max_with_taps(Tensor input, Sizes axes, int64_t inner_dims,
                                                  bool propagate_nans) {
    Job job("max_pool", Takes::kFloats, input, Side::kInput, axes, inner_dims);
    job.check_has_taps();
    job.call.propagates_nans = propagate_nans;
    Tensor taps = job.allocate(job.output_shape, ScalarType::Byte);
    job.call.target_taps = static_cast<uint8_t*>(taps.mutable_data_ptr());
    return {job.run(Device::max), taps};
  }

  static Tensor find(Tensor input, Tensor wanted, Sizes axes, int64_t inner_dims, bool nans_match,
                     bool or_first) {
    Job job("max_pool", Takes::kReals, input, Side::kInput, axes, inner_dims);
    check_like(job.call.op, "wanted", wanted, job.output_shape, "input", input);
    job.call.wanted = job.read(wanted);
    job.call.propagates_nans = nans_match;
    job.call.or_first = or_first;
    return job.run(Device::find, job.output_shape, ScalarType::Long);
  }

  static Tensor locate(Tensor taps, Sizes axes, int64_t inner_dims) {
    Job job("max_pool_with_argmax", Takes::kTaps, taps, Side::kOutput, axes, inner_dims);
    job.check_has_taps();
    job.call.taps = static_cast<const uint8_t*>(job.call.source);
    return job.run(Device::locate, job.output_shape, ScalarType::Long);
  }

  static Tensor gather(Tensor input, Tensor choices, Sizes axes, int64_t inner_dims) {
    Job job("max_pool_grad_grad", Takes::kFloats, input, Side::kInput, axes, inner_dims);
    job.read_choices(choices);
    return job.run(Device::gather);
  }

  static Tensor scatter(Tensor input, Tensor choices, Sizes axes, int64_t inner_dims) {
    Job job("max_pool_grad", Takes::kFloats, input, Side::kOutput, axes, inner_dims);
    job.read_choices(choices);
    return job.run(Device::scatter);
  }

  static Tensor average(Tensor input, Sizes axes, int64_t inner_dims) {
    Job job("avg_pool", Takes::kFloats, input, Side::kInput, axes, inner_dims);
    return job.run(Device::average);
  }

  static Tensor spread(Tensor input, Sizes axes, int64_t inner_dims) {
    Job job("avg_pool_grad", Takes::kFloats, input, Side::kOutput, axes, inner_dims);
    return job.run(Device::spread);
  }
};

}  // namespace tfops
