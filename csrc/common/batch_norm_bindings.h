// The batch norm primitives as torch sees them: checks, outputs and strides, for any device.
// Anyone can call these ops, so nothing here relies on the checks in Python.
//
// A Device supplies the kernels `sums` and `map`, `can_read` to refuse an address, and `will_fill`
// to prepare fresh memory.
#pragma once

#include <torch/csrc/stable/library.h>

#include <limits>
#include <tuple>

#include "common/batch_norm_layout.h"

namespace tfops {

// Checks the tensors of one call against x, and gives the kernel pointers to them in one layout.
template <class Device>
class ChannelOperands {
 public:
  ChannelOperands(const char* op, const Tensor& x, Shape axes)
      : x_(x), axes_(op, x.sizes(), axes), strides_(x.strides().vec()) {
    call_ = {op, x.scalar_type(), x.get_device_index(), {}, nullptr};
    visit_float_dtype(call_, [&]<class T>() {
      vector_dtype_ = torch::headeronly::CppTypeToScalarType<Accumulator<T>>::value;
    });
    std::optional<ChannelLayout> layout = is_empty() ? ChannelLayout{} : axes_.layout(strides_);
    if (is_empty() || !layout) strides_ = torch::stable::empty_like(x).strides().vec();
    out_strides_ = strides_;
    if (!layout) layout = axes_.layout(strides_);
    if (!layout) layout = axes_.layout(strides_ = axes_.strides_by_channel());
    call_.layout = *layout;
    call_.x = array("x", x);
  }

  const ChannelCall& call() const { return call_; }
  bool is_empty() const { return x_.numel() == 0; }

  const void* array(const char* name, const std::optional<Tensor>& tensor) {
    if (!tensor) return nullptr;
    check_like(call_.op, name, *tensor, x_.sizes(), "x", x_);
    if (is_empty()) return nullptr;
    const void* data = tensor->const_data_ptr();
    if (has_strides(*tensor, strides_) && Device::can_read(call_, data)) return data;
    return copy(new_array(strides_), *tensor);
  }

  const void* vector(const char* name, const std::optional<Tensor>& tensor) {
    if (!tensor) return nullptr;
    check_same_device(call_.op, name, *tensor, "x", x_);
    if (tensor->scalar_type() != vector_dtype_ || !tensor->sizes().equals(axes_.vector_shape())) {
      fail(call_.op, ": ", name, " must be ", dtype_name(vector_dtype_), " of shape ",
           shape_text(axes_.vector_shape()), ", got ", dtype_name(tensor->scalar_type()),
           " of shape ", shape_text(tensor->sizes()));
    }
    return tensor->is_contiguous() ? tensor->const_data_ptr() : copy(new_vector(), *tensor);
  }

  Tensor new_vector() const { return allocate(x_, axes_.vector_shape(), vector_dtype_); }

  // Returns what fill(pointer) writes, with the strides of torch.empty_like(x).
  template <class Fill>
  Tensor filled_array(const Fill& fill) const {
    Tensor out = new_array(out_strides_);
    if (is_empty()) return out;
    const bool in_place = has_strides(out, strides_);
    const Tensor target = in_place ? out : new_array(strides_);
    fill(target.mutable_data_ptr());
    if (!in_place) torch::stable::copy_(out, target);
    return out;
  }

 private:
  Tensor new_array(Shape strides) const {
    Tensor tensor = allocate_strided(x_, x_.sizes(), strides, call_.dtype);
    Device::will_fill(tensor);
    return tensor;
  }

  const void* copy(Tensor target, const Tensor& source) {
    return copies_.emplace_back(torch::stable::copy_(target, source)).const_data_ptr();
  }

  const Tensor& x_;
  ChannelAxes axes_;
  std::vector<int64_t> strides_, out_strides_;  // those that kernels see, and those of outputs
  ChannelCall call_;
  ScalarType vector_dtype_;
  std::vector<Tensor> copies_;
};

template <class Device>
class BatchNormBindings {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl("_channel_moments", TORCH_BOX(&moments));
    library.impl("_channel_sums", TORCH_BOX(&sums));
    library.impl("_channel_scale_and_sums", TORCH_BOX(&scale_and_sums));
    library.impl("_channel_affine", TORCH_BOX(&affine));
    library.impl("_channel_normalize", TORCH_BOX(&normalize));
    library.impl("_channel_normalize_batch", TORCH_BOX(&normalize_batch));
  }

 private:
  using Operands = ChannelOperands<Device>;
  using Axes = std::vector<int64_t>;
  using Optional = std::optional<Tensor>;
  using Pair = std::tuple<Tensor, Tensor>;
  using Triple = std::tuple<Tensor, Tensor, Tensor>;

  static Pair moments(Tensor x, Axes axes) {
    return run("_channel_moments", x, axes,
               [&](Operands& operands) { return moments_of(operands); });
  }

  static Pair sums(Tensor x, Tensor grad, Tensor center, Axes axes) {
    return run("_channel_sums", x, axes, [&](Operands& operands) {
      ChannelSumsCall call{operands.call(), operands.array("grad", grad),
                           operands.vector("center", center)};
      const Pair totals = new_totals(operands, call, 0);
      if (!operands.is_empty()) Device::sums(call);
      return totals;
    });
  }

  static Triple scale_and_sums(Tensor x, Tensor grad, Tensor center, Tensor scale, Axes axes) {
    return run("_channel_scale_and_sums", x, axes, [&](Operands& operands) {
      ChannelSumsCall call{operands.call(), operands.array("grad", grad),
                           operands.vector("center", center), operands.vector("scale", scale)};
      const Pair totals = new_totals(operands, call, 0);
      const Tensor scaled = operands.filled_array([&](void* out) {
        call.scaled = out;
        Device::sums(call);
      });
      return Triple(std::get<0>(totals), std::get<1>(totals), scaled);
    });
  }

  static Tensor affine(Tensor x, Tensor center, Tensor scale, Tensor offset, Optional other,
                       Optional weight, Axes axes) {
    return run("_channel_affine", x, axes, [&](Operands& operands) {
      ChannelMapCall call = describe_map(operands, "center", center, scale, offset);
      if (other.has_value() != weight.has_value()) {
        fail(call.op, ": other and weight must be given together");
      }
      call.other = operands.array("other", other);
      call.weight = operands.vector("weight", weight);
      return map(operands, call);
    });
  }

  static Tensor normalize(Tensor x, Tensor mean, Tensor variance, Optional scale, Optional offset,
                          double epsilon, Axes axes) {
    return run("_channel_normalize", x, axes, [&](Operands& operands) {
      ChannelMapCall call = describe_map(operands, "mean", mean, scale, offset);
      call.variance = operands.vector("variance", variance);
      call.epsilon = epsilon;
      return map(operands, call);
    });
  }

  static Triple normalize_batch(Tensor x, Optional scale, Optional offset, double epsilon,
                                Axes axes) {
    return run("_channel_normalize_batch", x, axes, [&](Operands& operands) {
      const auto [mean, variance] = moments_of(operands);
      ChannelMapCall call = describe_map(operands, "mean", mean, scale, offset);
      call.variance = variance.const_data_ptr();
      call.epsilon = epsilon;
      return Triple(map(operands, call), mean, variance);
    });
  }

  template <class Body>
  static auto run(const char* op, const Tensor& x, Shape axes, const Body& body) {
    try {
      Operands operands(op, x, axes);
      return body(operands);
    } catch (const std::bad_alloc&) {
      fail<std::runtime_error>(op, ": out of memory for x of shape ", shape_text(x.sizes()));
    }
  }

  static Pair new_totals(const Operands& operands, ChannelSumsCall& call, double if_empty) {
    const auto make = [&](void*& data) {
      Tensor vector = operands.new_vector();
      if (operands.is_empty()) torch::stable::fill_(vector, if_empty);
      data = vector.mutable_data_ptr();
      return vector;
    };
    return {make(call.first), make(call.second)};
  }

  static Pair moments_of(const Operands& operands) {
    ChannelSumsCall call{operands.call()};
    const Pair totals = new_totals(operands, call, std::numeric_limits<double>::quiet_NaN());
    if (!operands.is_empty()) Device::sums(call);
    return totals;
  }

  static ChannelMapCall describe_map(Operands& operands, const char* center_name,
                                     const Tensor& center, const Optional& scale,
                                     const Optional& offset) {
    ChannelMapCall call{operands.call()};
    call.center = operands.vector(center_name, center);
    call.scale = operands.vector("scale", scale);
    call.offset = operands.vector("offset", offset);
    return call;
  }

  static Tensor map(const Operands& operands, ChannelMapCall call) {
    return operands.filled_array([&](void* out) {
      call.out = out;
      Device::map(call);
    });
  }
};

}  // namespace tfops
