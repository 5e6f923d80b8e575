// Tensor helpers that the stable ABI lacks. Only bindings include this; kernels see pointers.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <string>
#include <vector>

#include "common/dtypes.h"
#ifdef USE_CUDA
#include "cuda/allocation.h"
#endif

namespace tfops {

using torch::stable::Tensor;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

inline std::string shape_text(Shape shape) {
  std::string text = "[";
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    text += (dim ? ", " : "") + std::to_string(shape[dim]);
  }
  return text + "]";
}

// The shape of `tensor` with another number of rows.
inline std::vector<int64_t> with_rows(const Tensor& tensor, int64_t rows) {
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape[0] = rows;
  return shape;
}

// The dimensions whose size is not 1, in rising order of stride.
inline std::vector<int64_t> innermost_first(Shape sizes, Shape strides) {
  std::vector<int64_t> dims;
  dims.reserve(sizes.size());
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (sizes[dim] != 1) dims.push_back(dim);
  }
  std::ranges::sort(dims, {}, [&](int64_t dim) { return strides[dim]; });
  return dims;
}

// Whether the elements of each row are adjacent. The rows themselves may be any distance apart.
inline bool has_dense_rows(const Tensor& tensor) {
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  int64_t expected = 1;
  for (size_t dim = sizes.size() - 1; dim > 0; --dim) {
    if (sizes[dim] != 1 && strides[dim] != expected) return false;
    expected *= sizes[dim];
  }
  return true;
}

inline void check_same_device(const char* op, const char* name, const Tensor& tensor,
                              const char* other_name, const Tensor& other) {
  if (tensor.is_cpu() != other.is_cpu() || tensor.get_device_index() != other.get_device_index()) {
    fail(op, ": ", name, " must be on the same device as ", other_name);
  }
}

// Checks that `tensor` has the given shape, and the dtype and device of `other`.
inline void check_like(const char* op, const char* name, const Tensor& tensor, Shape shape,
                       const char* other_name, const Tensor& other) {
  check_same_device(op, name, tensor, other_name, other);
  if (tensor.scalar_type() != other.scalar_type()) {
    fail(op, ": ", name, " must have the dtype of ", other_name, ", ",
         dtype_name(other.scalar_type()), ", got ", dtype_name(tensor.scalar_type()));
  }
  if (!tensor.sizes().equals(shape)) {
    fail(op, ": ", name, " must have shape ", shape_text(shape), ", got ",
         shape_text(tensor.sizes()));
  }
}

inline int32_t dtype_code(ScalarType dtype) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
}

// For an allocation that failed. On a GPU this raises the allocator's own error, or else returns
// for a second try. On the CPU, lack of memory is the only cause.
inline void raise_allocation_error(const Tensor& like, Shape shape, ScalarType dtype) {
#ifdef USE_CUDA
  double bytes = aoti_torch_dtype_element_size(dtype_code(dtype));
  for (const int64_t size : shape) bytes *= size;
  cuda::raise_why_allocation_fails(like.get_device_index(), bytes);
#else
  throw std::bad_alloc();
#endif
}

// An uninitialised tensor on the device of `like`. This skips the dispatcher, which would cost a
// small op a tenth of its time.
inline Tensor allocate_strided(const Tensor& like, Shape shape, Shape strides, ScalarType dtype) {
  int32_t device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  AtenTensorHandle handle;
  const auto try_allocating = [&] {
    return aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype_code(dtype),
                                    device_type, like.get_device_index(), &handle);
  };
  if (try_allocating() != TORCH_SUCCESS) {
    raise_allocation_error(like, shape, dtype);
    TORCH_ERROR_CODE_CHECK(try_allocating());
  }
  return Tensor(handle);
}

// As allocate_strided, for a contiguous tensor.
inline Tensor allocate(const Tensor& like, Shape shape, ScalarType dtype) {
  int64_t few[8];  // spares most calls the heap
  std::vector<int64_t> many(shape.size() > std::size(few) ? shape.size() : 0);
  int64_t* strides = many.empty() ? few : many.data();
  uint64_t stride = 1;  // may wrap for an absurd shape, which torch then refuses
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return allocate_strided(like, shape, {strides, shape.size()}, dtype);
}

inline Tensor contiguous(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  Tensor copy = allocate(tensor, tensor.sizes(), tensor.scalar_type());
  return torch::stable::copy_(copy, tensor);
}

// torch.empty_like. Only torch knows exactly how it orders dimensions that have gaps or repeats.
inline Tensor allocate_like(const char* op, const char* name, const Tensor& like) {
  try {
    return torch::stable::empty_like(like);
  } catch (const std::runtime_error&) {
#ifdef USE_CUDA
    raise_allocation_error(like, like.sizes(), like.scalar_type());
    return torch::stable::empty_like(like);
#else
    fail<std::runtime_error>(op, ": out of memory for ", name, " of shape ",
                             shape_text(like.sizes()));
#endif
  }
}

}  // namespace tfops
