// For CPU bindings.
#pragma once

#include "common/tensors.h"
#include "cpu/memory.h"

namespace tfops::cpu {

// Prepares a new tensor's memory, and may replace it. Take its address afterwards.
void will_fill(const Tensor& tensor);

// As tfops::allocate, for a tensor that a kernel is about to fill.
inline Tensor allocate(const Tensor& like, Shape shape, ScalarType dtype) {
  Tensor tensor = tfops::allocate(like, shape, dtype);
  will_fill(tensor);
  return tensor;
}

// As tfops::contiguous, with torch's own error if memory runs out.
inline Tensor contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

}  // namespace tfops::cpu
