// The batch norm primitives as torch sees them: checks, outputs and strides, for any device.
// Anyone can call these ops, so nothing here relies on the checks in Python.
//
// A Device supplies the kernels `sums`, `map` and `move`, `can_read` to refuse an address,
// `will_fill` to prepare fresh memory, and `kNeedsCenter` if its sums cannot take null for zeros.
// Its `map` also does the work of a RunningCall, which saves a GPU a launch.
#pragma once

#include <torch/csrc/stable/library.h>

#include <limits>
#include <tuple>

#include "common/batch_norm/layout.h"
#include "common/batch_norm/running_operands.h"

namespace tfops {

// Checks the tensors of one call against x, and gives the kernel pointers to them in one layout.
template <class Device>
class ChannelOperands {
 public:
  ChannelOperands(const char* op, const Tensor& x, Shape axes)
      : x_(x), axes_(op, x.sizes(), axes), strides_(x.strides().vec()) {
    call_ = {op, x.scalar_type(), x.get_device_index()};
    visit_float_dtype(call_, [&]<class T>() {
      vector_dtype_ = torch::headeronly::CppTypeToScalarType<Accumulator<T>>::value;
    });
    std::optional<ChannelLayout> layout = is_empty() ? ChannelLayout{} : axes_.layout(strides_);
    if (is_empty() || !layout) strides_ = allocate_like(op, "x", x).strides().vec();
    out_strides_ = strides_;
    if (!layout) layout = axes_.layout(strides_);
    if (!layout) layout = axes_.layout(strides_ = axes_.strides_by_channel());
    call_.layout = *layout;
    call_.x = array("x", x);
  }

  const ChannelCall& call() const { return call_; }

  ChannelCall call(const char* center_name, const Tensor& center,
                   const std::optional<Tensor>& scale, const std::optional<Tensor>& variance = {},
                   double epsilon = 0) {
    ChannelCall call = call_;
    call.center = vector(center_name, center);
    call.scale = vector("scale", scale);
    call.variance = vector("variance", variance);
    call.epsilon = epsilon;
    return call;
  }

  bool is_empty() const { return x_.numel() == 0; }

  const void* array(const char* name, const std::optional<Tensor>& tensor) {
    if (!tensor) return nullptr;
    check_like(call_.op, name, *tensor, x_.sizes(), "x", x_);
    if (is_empty()) return nullptr;
    const void* data = tensor->const_data_ptr();
    if (has_strides(*tensor, strides_) && Device::can_read(call_, data)) return data;
    return copy(new_target(), *tensor);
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

  Tensor new_vector() const {
    return reporting_memory([&] { return allocate(x_, axes_.vector_shape(), vector_dtype_); });
  }

  // An array for a kernel to fill.
  Tensor new_target() const { return new_array(strides_); }

  // Returns `target` with the strides of torch.empty_like(x), which it has unless they have no
  // layout.
  Tensor as_output(const Tensor& target) const {
    if (has_strides(target, out_strides_)) return target;
    Tensor out = new_array(out_strides_);
    return torch::stable::copy_(out, target);
  }

  template <class Body>
  auto reporting_memory(const Body& body) const {
    try {
      return body();
    } catch (const std::bad_alloc&) {
      fail<std::runtime_error>(call_.op, ": out of memory for x of shape ", shape_text(x_.sizes()));
    }
  }

 private:
  Tensor new_array(Shape strides) const {
    Tensor tensor =
        reporting_memory([&] { return allocate_strided(x_, x_.sizes(), strides, call_.dtype); });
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
    library.impl("_channel_total", TORCH_BOX(&total));
    library.impl("_channel_sums", TORCH_BOX(&sums));
    library.impl("_channel_scale_and_sums", TORCH_BOX(&scale_and_sums));
    library.impl("_channel_affine", TORCH_BOX(&affine));
    library.impl("_channel_normalize", TORCH_BOX(&normalize));
    library.impl("_channel_normalize_batch", TORCH_BOX(&normalize_batch));
    library.impl("_channel_normalize_batch_grad", TORCH_BOX(&normalize_batch_grad));
    library.impl("_channel_normalize_and_move", TORCH_BOX(&normalize_and_move));
    library.impl("_channel_running", TORCH_BOX(&running));
  }

 private:
  using Operands = ChannelOperands<Device>;
  using Axes = std::vector<int64_t>;
  using Optional = std::optional<Tensor>;
  using Pair = std::tuple<Tensor, Tensor>;
  using Triple = std::tuple<Tensor, Tensor, Tensor>;

  static Pair moments(Tensor x, Axes axes) {
    Operands operands("_channel_moments", x, axes);
    return run_sums(operands, {operands.call()});
  }

  // The first of the sums, with x as its own gradient, so that memory is read once.
  static Tensor total(Tensor x, Axes axes) {
    Operands operands("_channel_total", x, axes);
    ChannelSumsCall call{operands.call(), operands.call().x};
    call.is_total = true;
    Optional zeros;
    if (Device::kNeedsCenter || operands.is_empty()) {
      zeros = torch::stable::fill_(operands.new_vector(), 0);
    }
    call.center = operands.vector("center", zeros);
    return std::get<0>(run_sums(operands, call));
  }

  static Pair sums(Tensor x, Tensor grad, Tensor center, Axes axes) {
    Operands operands("_channel_sums", x, axes);
    return run_sums(operands, {operands.call("center", center, {}), operands.array("grad", grad)});
  }

  static Triple scale_and_sums(Tensor x, Tensor grad, Tensor center, Tensor scale, Axes axes) {
    Operands operands("_channel_scale_and_sums", x, axes);
    ChannelSumsCall call{operands.call("center", center, scale), operands.array("grad", grad)};
    const Tensor target = operands.new_target();
    call.scaled = target.mutable_data_ptr();
    const auto [total, dot] = run_sums(operands, call);
    return {total, dot, operands.as_output(target)};
  }

  static Tensor affine(Tensor x, Tensor center, Tensor scale, Tensor offset, Optional other,
                       Optional weight, Axes axes) {
    Operands operands("_channel_affine", x, axes);
    if (other.has_value() != weight.has_value()) {
      fail("_channel_affine: other and weight must be given together");
    }
    return run_map(operands,
                   {operands.call("center", center, scale), operands.vector("offset", offset),
                    operands.array("other", other), operands.vector("weight", weight)});
  }

  static Tensor normalize(Tensor x, Tensor mean, Tensor variance, Optional scale, Optional offset,
                          double epsilon, Axes axes) {
    Operands operands("_channel_normalize", x, axes);
    return run_map(operands, {operands.call("mean", mean, scale, variance, epsilon),
                              operands.vector("offset", offset)});
  }

  static Triple normalize_batch(Tensor x, Optional scale, Optional offset, double epsilon,
                                Axes axes) {
    Operands operands("_channel_normalize_batch", x, axes);
    const auto [mean, variance] = run_sums(operands, {operands.call()});
    const ChannelMapCall call{operands.call("mean", mean, scale, variance, epsilon),
                              operands.vector("offset", offset)};
    return {run_map(operands, call), mean, variance};
  }

  // Every check comes before the last kernel, which alone changes the caller's tensors.
  static Triple normalize_and_move(Tensor x, Optional scale, Optional offset, Optional old_mean,
                                   Optional old_variance, Tensor moved_mean, Tensor moved_variance,
                                   double factor, int64_t count, double epsilon, Axes axes) {
    Operands operands("_channel_normalize_and_move", x, axes);
    const auto [mean, variance] = run_sums(operands, {operands.call()});
    const ChannelMapCall call{operands.call("mean", mean, scale, variance, epsilon),
                              operands.vector("offset", offset)};
    const RunningOperands running(call.op, {mean, old_mean, moved_mean},
                                  {variance, old_variance, moved_variance}, factor, count);
    if (operands.is_empty()) Device::move(running.call());
    return {run_map(operands, call, running.call()), mean, variance};
  }

  static Pair running(Tensor mean, Tensor variance, Optional old_mean, Optional old_variance,
                      double factor, int64_t count) {
    const auto new_vector = [&] { return allocate(mean, mean.sizes(), mean.scalar_type()); };
    const Tensor moved_mean = new_vector(), moved_variance = new_vector();
    const RunningOperands operands("_channel_running", {mean, old_mean, moved_mean},
                                   {variance, old_variance, moved_variance}, factor, count);
    Device::move(operands.call());
    return {moved_mean, moved_variance};
  }

  static Triple normalize_batch_grad(Tensor x, Tensor grad, Tensor mean, Tensor variance,
                                     Optional scale, double epsilon, Axes axes) {
    Operands operands("_channel_normalize_batch_grad", x, axes);
    ChannelMapCall call{operands.call("mean", mean, scale, variance, epsilon)};
    call.other = operands.array("grad", grad);
    const auto [total, dot] = run_sums(operands, {call, call.other});
    call.grad_total = total.const_data_ptr();
    call.grad_dot = dot.const_data_ptr();
    return {run_map(operands, call), dot, total};
  }

  static Pair run_sums(const Operands& operands, ChannelSumsCall call) {
    Tensor first = operands.new_vector(), second = operands.new_vector();
    if (operands.is_empty()) {
      const double value = call.center ? 0 : std::numeric_limits<double>::quiet_NaN();
      return {torch::stable::fill_(first, value), torch::stable::fill_(second, value)};
    }
    call.first = first.mutable_data_ptr();
    call.second = second.mutable_data_ptr();
    operands.reporting_memory([&] { Device::sums(call); });
    return {first, second};
  }

  static Tensor run_map(const Operands& operands, ChannelMapCall call,
                        const RunningCall& running = {}) {
    const Tensor target = operands.new_target();
    call.out = target.mutable_data_ptr();
    if (!operands.is_empty()) operands.reporting_memory([&] { Device::map(call, running); });
    return operands.as_output(target);
  }
};

}  // namespace tfops
