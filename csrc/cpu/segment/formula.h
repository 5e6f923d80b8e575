// What the kernels are given that compute a value for each edge and keep only its reduction.
// torch_tfops/segment/_formulas/_primitives.py defines the formula.
#pragma once

#include <vector>

#include "common/segment/call.h"
#include "cpu/isa.h"

namespace tfops::cpu {

// What picks an operand's row.
enum class Side { kIndex, kId, kEdge };
enum class Function { kOne, kExp, kHalfSquare, kRectifier, kStep };

// Rows of heads. A head that is broadcast has a stride of 0.
struct FormulaOperand {
  const void* data;
  Side side;
  int64_t rows, row_stride, head_stride;
  bool repeats;  // whether one element stands for its whole head; otherwise they are adjacent
};

struct HeadShape {
  int64_t heads, width;
  int64_t size() const { return heads * width; }
};

struct Formula {
  std::vector<FormulaOperand> terms, factors;
  std::vector<FormulaOperand> scales;  // of the first term
  Function function;
  double slope;
  HeadShape whole, result;  // what an edge's operands broadcast to, and what that is summed to
  bool by_edge;             // whether the result has a row for each edge, or for each segment
};

// Each raises for a bad id or index, and is given at least one segment and one column.
// clang-format off
TFOPS_DECLARE_KERNELS(
  void segment_formula(SegmentCall, const Formula&);
  // Takes each segment's extremum as the call's `result`.
  void segment_gather_winners(SegmentCall);
)
// clang-format on

}  // namespace tfops::cpu
