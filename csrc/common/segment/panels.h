// Runs a segment kernel on tensors of any strides. A Device supplies `allocate` and `check_ids`.
#pragma once

#include <algorithm>
#include <optional>

#include "common/segment/call.h"
#include "common/tensors.h"

namespace tfops::segment {

using Kernel = void (*)(SegmentCall);

// Where each matrix of a SegmentCall comes from. All have the same trailing shape.
struct Operand {
  Matrix SegmentCall::* matrix;
  Tensor tensor;
};
using Operands = std::vector<Operand>;

// A contiguous tensor that panel after panel reuses; fresh ones would fragment the heap.
template <class Device>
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

template <class Device>
struct Buffers {
  Buffer<Device> operands[3], out;
};

inline int64_t outermost_column_dim(const Tensor& tensor) {
  int64_t outermost = 0;
  for (int64_t dim = 1; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) == 1) continue;
    if (outermost == 0 || tensor.stride(dim) > tensor.stride(outermost)) outermost = dim;
  }
  return outermost;
}

// Kernels need dense rows. Columns are independent, so a large input with other strides is
// halved until a panel of its columns is dense already or cheap to copy.
template <class Device>
void run_in_panels(Kernel kernel, SegmentCall call, Operands operands, Tensor out,
                   Buffers<Device>& buffers) {
  constexpr int64_t kPanelWidth = 16, kPanelElements = 1 << 22;
  call.width = out.numel() / out.size(0);
  const auto strided = std::ranges::find_if_not(operands, has_dense_rows, &Operand::tensor);
  if (strided != operands.end() && call.width > kPanelWidth &&
      strided->tensor.numel() > kPanelElements) {
    const int64_t dim = outermost_column_dim(strided->tensor), size = out.size(dim);
    for (const auto& [start, end] : {std::pair<int64_t, int64_t>{0, size / 2}, {size / 2, size}}) {
      Operands panel = operands;
      for (Operand& operand : panel) {
        operand.tensor = torch::stable::narrow(operand.tensor, dim, start, end - start);
      }
      run_in_panels(kernel, call, std::move(panel),
                    torch::stable::narrow(out, dim, start, end - start), buffers);
    }
    return;
  }
  Buffer<Device>* buffer = buffers.operands;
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

// Allocates the output, and runs a kernel whose columns are independent.
template <class Device>
Tensor run(Kernel kernel, SegmentCall call, Operands operands, int64_t out_rows,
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
        if (operand.tensor.size(0) < call.ids.rows)
          Buffer<Device>().make_rows_dense(operand.tensor);
      }
      Buffers<Device> buffers;
      run_in_panels(kernel, call, std::move(operands), out, buffers);
    }
    return out;
  } catch (const std::bad_alloc&) {
    fail<std::runtime_error>(call.op, ": out of memory with num_segments = ", call.ids.num_segments,
                             " and an output of shape ", shape_text(shape));
  }
}

}  // namespace tfops::segment
