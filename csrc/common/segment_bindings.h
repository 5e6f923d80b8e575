// The segment primitives as torch sees them: checks, outputs and strides, for any device.
// Anyone can call these ops, so nothing here relies on the checks in Python.
//
// A Device supplies `allocate`, `check_ids` and the four kernels.
#pragma once

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <optional>
#include <string_view>

#include "common/segment.h"
#include "common/tensors.h"

namespace tfops {

template <class Device>
class SegmentBindings {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl("_segment_reduce", TORCH_BOX(&reduce));
    library.impl("_segment_spread", TORCH_BOX(&spread));
    library.impl("_segment_reduce_jvp", TORCH_BOX(&reduce_jvp));
    library.impl("_segment_reduce_vjp", TORCH_BOX(&reduce_vjp));
  }

 private:
  using Kernel = void (*)(SegmentCall);

  // Where each matrix of a SegmentCall comes from. All have the same trailing shape.
  struct Operand {
    Matrix SegmentCall::* matrix;
    Tensor tensor;
  };
  using Operands = std::vector<Operand>;

  // A contiguous tensor that panel after panel reuses; fresh ones would fragment the heap.
  class Buffer {
   public:
    Tensor like(const Tensor& other) {
      if (!tensor_ || !tensor_->sizes().equals(other.sizes())) {
        tensor_.reset();
        tensor_ = Device::allocate(other, other.sizes(), other.scalar_type());
      }
      return *tensor_;
    }

    void make_rows_dense(Tensor& tensor) {
      if (has_dense_rows(tensor)) return;
      Tensor copy = like(tensor);
      tensor = torch::stable::copy_(copy, tensor);
    }

   private:
    std::optional<Tensor> tensor_;
  };
  struct Buffers {
    Buffer operands[3], out;
  };

  static Tensor reduce(Tensor data, Tensor ids, int64_t num_segments, std::string reduction,
                       std::optional<Tensor> empty_value) {
    SegmentCall call = describe(reduction, "data", data, ids);
    check_row_count(call, "data", data);
    if (num_segments < 0) fail(call.op, ": num_segments must not be negative, got ", num_segments);
    call.ids.num_segments = num_segments;
    if (empty_value) {
      if (!is_extremum(call.reduction)) fail(call.op, ": only min and max take an empty_value");
      check_like(call.op, "empty_value", *empty_value, {}, "data", data);
      call.empty_value = empty_value->const_data_ptr();
    }
    ScalarType out_dtype = call.dtype;
    visit_dtype(call.dtype, call.op, [&]<class T>() {
      if (is_average(call.reduction)) {
        out_dtype = torch::headeronly::CppTypeToScalarType<Quotient<T>>::value;
      }
    });
    return run(Device::reduce, call, {{&SegmentCall::values, data}}, num_segments, out_dtype);
  }

  static Tensor spread(Tensor values, Tensor ids, std::string reduction) {
    SegmentCall call = describe(reduction, "values", values, ids);
    if (!is_linear(call.reduction)) fail(call.op, ": only sum, mean and sqrt_n can be spread");
    check_differentiable(call);
    call.ids.num_segments = values.size(0);
    return run(Device::spread, call, {{&SegmentCall::values, values}}, call.ids.rows, call.dtype);
  }

  static Tensor reduce_jvp(Tensor tangent, Tensor data, Tensor result, Tensor ids,
                           std::string reduction) {
    const SegmentCall call = describe_derivative(reduction, data, result, ids);
    check_like(call.op, "tangent", tangent, data.sizes(), "data", data);
    return run(Device::reduce_jvp, call, derivative_operands(tangent, data, result),
               call.ids.num_segments, call.dtype);
  }

  static Tensor reduce_vjp(Tensor grad, Tensor data, Tensor result, Tensor ids,
                           std::string reduction) {
    const SegmentCall call = describe_derivative(reduction, data, result, ids);
    check_like(call.op, "grad", grad, result.sizes(), "data", data);
    return run(Device::reduce_vjp, call, derivative_operands(grad, data, result), call.ids.rows,
               call.dtype);
  }

  static SegmentCall describe(std::string_view reduction, const char* name, const Tensor& tensor,
                              const Tensor& ids) {
    static constexpr std::string_view kPrefix = "unsorted_segment_";
    static constexpr std::array<std::string_view, 6> kOps = {
        // in the order of Reduction
        "unsorted_segment_sum",  "unsorted_segment_mean", "unsorted_segment_sqrt_n",
        "unsorted_segment_prod", "unsorted_segment_min",  "unsorted_segment_max"};
    const auto found =
        std::ranges::find(kOps, reduction, [](auto op) { return op.substr(kPrefix.size()); });
    if (found == kOps.end()) {
      fail("segment reduction must be sum, mean, sqrt_n, prod, min or max, got '", reduction, "'");
    }
    SegmentCall call{};
    call.op = found->data();
    call.reduction = static_cast<Reduction>(found - kOps.begin());
    call.dtype = tensor.scalar_type();
    call.device_index = tensor.get_device_index();
    visit_dtype(call.dtype, call.op, [&]<class T>() {
      if (kIsComplex<T> && is_extremum(call.reduction)) {
        fail(call.op, ": ", name, " must be real, got ", dtype_name(call.dtype));
      }
    });
    if (tensor.dim() == 0) fail(call.op, ": ", name, " must have rows, got a scalar");

    const ScalarType id_dtype = ids.scalar_type();
    if (id_dtype != ScalarType::Int && id_dtype != ScalarType::Long) {
      fail(call.op, ": segment_ids must be int32 or int64, got ", dtype_name(id_dtype));
    }
    if (ids.dim() != 1) {
      fail(call.op, ": segment_ids must be 1-D, got shape ", shape_text(ids.sizes()));
    }
    check_same_device(call.op, "segment_ids", ids, name, tensor);
    call.ids = {ids.const_data_ptr(), ids.stride(0), id_dtype == ScalarType::Long, ids.size(0), 0};
    return call;
  }

  static SegmentCall describe_derivative(std::string_view reduction, const Tensor& data,
                                         const Tensor& result, const Tensor& ids) {
    SegmentCall call = describe(reduction, "data", data, ids);
    if (is_linear(call.reduction)) fail(call.op, ": only prod, min and max have this derivative");
    check_differentiable(call);
    check_row_count(call, "data", data);
    call.ids.num_segments = result.dim() > 0 ? result.size(0) : 0;
    check_like(call.op, "result", result, with_rows(data, call.ids.num_segments), "data", data);
    return call;
  }

  static Operands derivative_operands(const Tensor& values, const Tensor& data,
                                      const Tensor& result) {
    return {
        {&SegmentCall::values, values}, {&SegmentCall::data, data}, {&SegmentCall::result, result}};
  }

  static void check_row_count(const SegmentCall& call, const char* name, const Tensor& tensor) {
    if (tensor.size(0) != call.ids.rows) {
      fail(call.op, ": segment_ids has ", call.ids.rows, " ids, but ", name, " has shape ",
           shape_text(tensor.sizes()));
    }
  }

  static void check_differentiable(const SegmentCall& call) {
    visit_dtype(call.dtype, call.op, [&]<class T>() {
      if (kIsInteger<T>) fail(call.op, ": ", dtype_name(call.dtype), " has no derivative");
    });
  }

  static Tensor run(Kernel kernel, SegmentCall call, Operands operands, int64_t out_rows,
                    ScalarType out_dtype) {
    const std::vector<int64_t> shape = with_rows(operands[0].tensor, out_rows);
    try {
      Tensor out = Device::allocate(operands[0].tensor, shape, out_dtype);
      if (out.numel() == 0) {
        Device::check_ids(call);
      } else {
        call.whole_width = out.numel() / out_rows;
        // Copying a matrix with a row per segment is cheap, and gradients often arrive expanded.
        for (Operand& operand : operands) {
          if (operand.tensor.size(0) < call.ids.rows) Buffer().make_rows_dense(operand.tensor);
        }
        Buffers buffers;
        run_in_panels(kernel, call, std::move(operands), out, buffers);
      }
      return out;
    } catch (const std::bad_alloc&) {
      fail<std::runtime_error>(call.op,
                               ": out of memory with num_segments = ", call.ids.num_segments,
                               " and an output of shape ", shape_text(shape));
    }
  }

  // Kernels need dense rows. Columns are independent, so a large input with other strides is
  // halved until a panel of its columns is dense already or cheap to copy.
  static void run_in_panels(Kernel kernel, SegmentCall call, Operands operands, Tensor out,
                            Buffers& buffers) {
    constexpr int64_t kPanelWidth = 16, kPanelElements = 1 << 22;
    call.width = out.numel() / out.size(0);
    const auto strided = std::ranges::find_if_not(operands, has_dense_rows, &Operand::tensor);
    if (strided != operands.end() && call.width > kPanelWidth &&
        strided->tensor.numel() > kPanelElements) {
      const int64_t dim = outermost_column_dim(strided->tensor), size = out.size(dim);
      for (const auto& [start, end] :
           {std::pair<int64_t, int64_t>{0, size / 2}, {size / 2, size}}) {
        Operands panel = operands;
        for (Operand& operand : panel) {
          operand.tensor = torch::stable::narrow(operand.tensor, dim, start, end - start);
        }
        run_in_panels(kernel, call, std::move(panel),
                      torch::stable::narrow(out, dim, start, end - start), buffers);
      }
      return;
    }
    Buffer* buffer = buffers.operands;
    for (Operand& operand : operands) {
      (buffer++)->make_rows_dense(operand.tensor);
      call.*operand.matrix = {operand.tensor.const_data_ptr(), operand.tensor.stride(0)};
    }
    const bool in_place = out.is_contiguous();
    const Tensor target = in_place ? out : buffers.out.like(out);
    call.out = target.mutable_data_ptr();
    kernel(call);
    if (!in_place) torch::stable::copy_(out, target);
  }

  static int64_t outermost_column_dim(const Tensor& tensor) {
    int64_t outermost = 0;
    for (int64_t dim = 1; dim < tensor.dim(); ++dim) {
      if (tensor.size(dim) == 1) continue;
      if (outermost == 0 || tensor.stride(dim) > tensor.stride(outermost)) outermost = dim;
    }
    return outermost;
  }
};

}  // namespace tfops
