#pragma once

#include <cstdint>

#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace tfops::cpu {

struct Matrix {
  const float* data;
  int64_t row_stride, column_stride;

  const float* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  Matrix from(int64_t row, int64_t column) const {
    return {at(row, column), row_stride, column_stride};
  }
};

// out[rows, columns] = x[rows, depth] @ y[depth, columns]. The depth is not 0, and `out` is
// contiguous.
struct ProductCall {
  Matrix x, y;
  float* out;
  int64_t rows, depth, columns;
};

TFOPS_DECLARE_KERNELS(void multiply(const ProductCall& call, Range rows, Range columns);)

}  // namespace tfops::cpu
