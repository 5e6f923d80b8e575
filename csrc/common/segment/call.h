// What a segment kernel is given, on any device.
#pragma once

#include <array>
#include <cstdint>

#include "common/dtypes.h"
#include "common/macros.h"

namespace tfops {

enum class Reduction { kSum, kMean, kSqrtN, kProd, kMin, kMax };

constexpr bool is_linear(Reduction reduction) { return reduction <= Reduction::kSqrtN; }
constexpr bool is_average(Reduction reduction) {
  return reduction == Reduction::kMean || reduction == Reduction::kSqrtN;
}
constexpr bool is_extremum(Reduction reduction) { return reduction >= Reduction::kMin; }

// One id per row, not yet checked against num_segments. A negative id drops its row.
struct SegmentIds {
  const void* data;
  int64_t stride;
  bool is_int64;
  int64_t rows;
  int64_t num_segments;
#ifdef USE_CUDA
  // Other rules for an id outside the segments. The CPU applies them before it calls a kernel.
  bool refuses_negative, drops_too_large;
#endif

  TFOPS_SHARED int64_t operator[](int64_t row) const {
    return is_int64 ? static_cast<const int64_t*>(data)[row * stride]
                    : static_cast<const int32_t*>(data)[row * stride];
  }
};

// Rows of adjacent elements, `stride` elements apart.
struct Matrix {
  const void* data;
  int64_t stride;
};

// A row of `heads` factors for each id, contiguous and in the accumulator's type. Each head scales
// an equal share of the columns. Null stands for all ones.
using Weights = const void*;

// In a gather, the id at each position reduces not the row there, but the one that `indices` names.
struct Gather {
  bool is_used;
  SegmentIds indices;  // unchecked; its num_segments is the number of rows in the table
  int64_t heads;
  Weights weights;
  // A gate keeps only the elements where index_weights * data[index] == id_weights * result[id].
  bool has_gate;
  Weights index_weights, id_weights;
};

// A grouping that the caller made earlier, not yet checked. It spares a sort.
struct Grouping {
  const int64_t* order;  // the rows, segment by segment and then the dropped; null if sorted
  const int64_t* ends;   // where each segment ends in that order; null if there is no grouping
};

struct SegmentCall {
  const char* op;  // the public name, for errors
  Reduction reduction;
  ScalarType dtype;
  int32_t device_index;
  SegmentIds ids;
  int64_t width;
  // A strided input arrives as several panels of columns. Kernels pick their order of summation
  // from the width of the whole, so strides never change a bit of the result.
  int64_t whole_width;
  Matrix values;        // what is reduced or spread
  Matrix data, result;  // derivatives only: the input and output of the reduction
  Grouping grouping;
  Gather gather;
  bool clamps;              // whether min and max stop at the finite limits
  const void* empty_value;  // one element on the device, or null
  void* out;                // contiguous

  // How many adjacent columns share a weight.
  int64_t head_width() const { return gather.heads > 1 ? width / gather.heads : width; }
};

}  // namespace tfops
