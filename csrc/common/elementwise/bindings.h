// The gradient primitive as torch sees it: checks, the output and strides, for any device.
// Anyone can call this op, so nothing here relies on the checks in Python.
//
// A Device supplies the kernel `gradient`, and `will_fill`, which prepares a new tensor.
#pragma once

#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "common/elementwise/call.h"
#include "common/tensors.h"
#include "common/text.h"

namespace tfops {

template <class Device>
class ElementwiseBindings {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl(GradCall::op, TORCH_BOX(&gradient));
  }

 private:
  static Tensor gradient(Tensor point, Tensor grad, Text function, double alpha) {
    check_like(GradCall::op, "grad", grad, point.sizes(), "point", point);
    GradCall call;
    call.dtype = point.scalar_type();
    call.device_index = point.get_device_index();
    call.function = function_named(function, call.dtype);
    call.alpha = alpha;
    call.count = point.numel();
    const Tensor out = allocate_like(GradCall::op, "point", point);
    if (call.count == 0) return out;

    Device::will_fill(out);
    call.out = out.mutable_data_ptr();
    const std::vector<int64_t> order = innermost_first(out.sizes(), out.strides());
    describe(point, order, call.point);
    describe(grad, order, call.grad);
    Device::gradient(call);
    return out;
  }

  static Function function_named(const std::string& name, ScalarType dtype) {
    const auto index = std::ranges::find(kFunctionNames, name) - kFunctionNames;
    if (index == kFunctionCount) fail(GradCall::op, ": unknown function '", name, "'");
    visit_dtype(dtype, GradCall::op, [&]<class T>() {
      if (!is_defined<T>(Function(index))) {
        fail(GradCall::op, ": ", name, " is not defined for ", dtype_name(dtype));
      }
    });
    return Function(index);
  }

  static void describe(const Tensor& tensor, Shape order, Operand& operand) {
    const Shape sizes = tensor.sizes(), strides = tensor.strides();
    operand.data = tensor.const_data_ptr();
    operand.rank = 1;
    operand.dims[0] = {1, order.empty() ? 1 : strides[order[0]]};
    for (const int64_t dim : order) {
      Operand::Dim& last = operand.dims[operand.rank - 1];
      if (strides[dim] == last.size * last.stride) {
        last.size *= sizes[dim];
      } else {
        operand.dims[operand.rank++] = {sizes[dim], strides[dim]};
      }
    }
  }
};

}  // namespace tfops
