// The primitives of the unsorted segment ops as torch sees them, for any device.
//
// A Device supplies `allocate`, `check_ids` and the kernels.
#pragma once

#include <torch/csrc/stable/library.h>

#include "common/segment/checks.h"
#include "common/segment/panels.h"
#include "common/text.h"

namespace tfops::segment {

template <class Device>
class UnsortedBindings {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl("_segment_add", TORCH_BOX(&add));
    library.impl("_segment_reduce", TORCH_BOX(&reduce));
    library.impl("_segment_spread", TORCH_BOX(&spread));
    library.impl("_segment_reduce_jvp", TORCH_BOX(&reduce_jvp));
    library.impl("_segment_reduce_vjp", TORCH_BOX(&reduce_vjp));
    library.impl("_segment_winners", TORCH_BOX(&winners));
    library.impl("_segment_logsumexp", TORCH_BOX(&logsumexp));
  }

 private:
  static Tensor reduce(Tensor data, Tensor ids, int64_t num_segments, Text reduction,
                       std::optional<Tensor> empty_value) {
    SegmentCall call = describe_unsorted(reduction, "data", data, ids);
    check_row_count(call, "data", data);
    set_num_segments(call, num_segments);
    set_empty_value(call, empty_value, data);
    call.clamps = true;
    return run<Device>(Device::reduce, call, {{&SegmentCall::values, data}}, num_segments,
                       result_dtype(call));
  }

  static Tensor add(Tensor data, Tensor ids, int64_t num_segments, Text reduction) {
    if (!is_linear(parse_reduction(reduction))) fail("only sum, mean and sqrt_n add their rows");
    return reduce(std::move(data), std::move(ids), num_segments, std::move(reduction), {});
  }

  static Tensor spread(Tensor values, Tensor ids, Text reduction) {
    SegmentCall call = describe_unsorted(reduction, "values", values, ids);
    if (!is_linear(call.reduction)) fail(call.op, ": only sum, mean and sqrt_n can be spread");
    check_differentiable(call);
    call.ids.num_segments = values.size(0);
    return run<Device>(Device::spread, call, {{&SegmentCall::values, values}}, call.ids.rows,
                       call.dtype);
  }

  static Tensor reduce_jvp(Tensor tangent, Tensor data, Tensor result, Tensor ids, Text reduction) {
    const SegmentCall call = describe_derivative(reduction, data, result, ids);
    check_like(call.op, "tangent", tangent, data.sizes(), "data", data);
    return run_derivative(Device::reduce_jvp, call, tangent, data, result, call.ids.num_segments);
  }

  static Tensor reduce_vjp(Tensor grad, Tensor data, Tensor result, Tensor ids, Text reduction) {
    const SegmentCall call = describe_derivative(reduction, data, result, ids);
    check_like(call.op, "grad", grad, result.sizes(), "data", data);
    return run_derivative(or_zeros<Device::reduce_vjp>, call, grad, data, result, call.ids.rows);
  }

  static Tensor winners(Tensor data, Tensor ids, int64_t num_segments, bool largest) {
    const SegmentCall call =
        largest
            ? describe_rows("unsorted_segment_argmax", Reduction::kMax, data, ids, num_segments)
            : describe_rows("unsorted_segment_argmin", Reduction::kMin, data, ids, num_segments);
    return run<Device>(Device::winners, call, {{&SegmentCall::values, data}}, num_segments,
                       ScalarType::Long);
  }

  static Tensor logsumexp(Tensor data, Tensor ids, int64_t num_segments) {
    const SegmentCall call =
        describe_rows("unsorted_segment_logsumexp", Reduction::kMax, data, ids, num_segments);
    return run<Device>(Device::logsumexp, call, {{&SegmentCall::values, data}}, num_segments,
                       call.dtype);
  }

  // For kernels that write a row for each id. With no segments, every row is dropped.
  template <Kernel kKernel>
  static void or_zeros(SegmentCall call) {
    if (call.ids.num_segments > 0) return kKernel(call);
    check_differentiable(call);
    call.reduction = Reduction::kSum;
    Device::spread(call);
  }

  static SegmentCall describe_unsorted(std::string_view name, const char* tensor_name,
                                       const Tensor& tensor, const Tensor& ids) {
    const Reduction reduction = parse_reduction(name);
    return describe(kUnsortedOps[static_cast<int>(reduction)].data(), reduction, tensor_name,
                    tensor, ids);
  }

  static SegmentCall describe_rows(const char* op, Reduction reduction, const Tensor& data,
                                   const Tensor& ids, int64_t num_segments) {
    SegmentCall call = describe(op, reduction, "data", data, ids);
    check_row_count(call, "data", data);
    set_num_segments(call, num_segments);
    return call;
  }

  static SegmentCall describe_derivative(std::string_view reduction, const Tensor& data,
                                         const Tensor& result, const Tensor& ids) {
    SegmentCall call = describe_unsorted(reduction, "data", data, ids);
    if (is_linear(call.reduction)) fail(call.op, ": only prod, min and max have this derivative");
    check_differentiable(call);
    check_row_count(call, "data", data);
    call.ids.num_segments = result.dim() > 0 ? result.size(0) : 0;
    check_like(call.op, "result", result, with_rows(data, call.ids.num_segments), "data", data);
    return call;
  }

  static Tensor run_derivative(Kernel kernel, const SegmentCall& call, const Tensor& values,
                               const Tensor& data, const Tensor& result, int64_t out_rows) {
    return run<Device>(kernel, call,
                       {{&SegmentCall::values, values},
                        {&SegmentCall::data, data},
                        {&SegmentCall::result, result}},
                       out_rows, call.dtype);
  }

  static void check_differentiable(const SegmentCall& call) {
    visit_dtype(call.dtype, call.op, [&]<class T>() {
      if (kIsInteger<T>) fail(call.op, ": ", dtype_name(call.dtype), " has no derivative");
    });
  }
};

}  // namespace tfops::segment
