// Runs a segment kernel on tensors of any strides. A Device supplies `allocate` and `check_ids`.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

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

inline void launch(Kernel kernel, SegmentCall& call, std::span<const Operand> dense,
                   const Tensor& out) {
  for (const Operand& operand : dense) {
    call.*operand.matrix = {operand.tensor.const_data_ptr(), operand.tensor.stride(0)};
  }
  call.out = out.mutable_data_ptr();
  kernel(call);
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
  for (Operand& operand : operands) (buffer++)->make_rows_dense(operand.tensor);
  const bool in_place = out.is_contiguous();
  const Tensor target = in_place ? out : buffers.out.like(out);
  launch(kernel, call, operands, target);
  if (!in_place) torch::stable::copy_(out, target);
}

// The elements in a row of `tensor`. Raises bad_alloc unless the call's rows and segments could be
// that wide, so that kernels can multiply those numbers, and by small constants, with no overflow.
inline int64_t checked_width(const SegmentCall& call, const Tensor& tensor) {
  const Shape row = tensor.sizes().slice(1);
  if (std::ranges::find(row, 0) != row.end()) return 0;
  double width = 1;
  for (const int64_t size : row) width *= size;
  if (width * std::max({call.ids.rows, call.ids.num_segments, int64_t{1}}) > 0x1p48) {
    throw std::bad_alloc();
  }
  return width;
}

// Returns compute(), or says which sizes there was no memory for.
template <class Compute>
auto within_memory(const SegmentCall& call, const Tensor& data, const Compute& compute) {
  try {
    return compute();
  } catch (const std::bad_alloc&) {
    fail<std::runtime_error>(call.op, ": out of memory with num_segments = ", call.ids.num_segments,
                             ", ", call.ids.rows, " ids and data of shape ",
                             shape_text(data.sizes()));
  }
}

// Allocates the output, and runs a kernel whose columns are independent.
template <class Device>
Tensor run(Kernel kernel, SegmentCall call, std::initializer_list<Operand> operands,
           int64_t out_rows, ScalarType out_dtype) {
  const Tensor& like = operands.begin()->tensor;
  return within_memory(call, like, [&] {
    Tensor out = Device::allocate(like, with_rows(like, out_rows), out_dtype);
    if (out.numel() == 0) {
      Device::check_ids(call);
      return out;
    }
    call.width = call.whole_width = checked_width(call, like);
    if (std::ranges::all_of(operands, has_dense_rows, &Operand::tensor)) {
      launch(kernel, call, operands, out);
      return out;
    }
    // Copying a matrix with a row per segment is cheap, and gradients often arrive expanded.
    Operands strided = operands;
    for (Operand& operand : strided) {
      if (operand.tensor.size(0) < call.ids.rows) Buffer<Device>().make_rows_dense(operand.tensor);
    }
    Buffers<Device> buffers;
    run_in_panels(kernel, call, std::move(strided), out, buffers);
    return out;
  });
}

}  // namespace tfops::segment
