// What the kernels are given that compute a value for each edge and keep only its reduction, and
// their arithmetic. torch_tfops/segment/_formulas/_terms.py defines the formula.
#pragma once

#include <vector>

#include "common/segment/call.h"

namespace tfops {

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

// Calls visit(f), where f applies `function` to a scalar or a vector. It is not called for a
// function that changes nothing. `exp` is given no number above 0.
template <class T, class Exp, class Visit>
TFOPS_SHARED void visit_function(Function function, T slope, Exp exp, const Visit& visit) {
  if (function == Function::kExp) {
    visit([=]<class V>(V x) __attribute__((always_inline)) { return exp(x > 0 ? V{} : x); });
  } else if (function == Function::kHalfSquare) {
    visit([](auto x) { return x * x * T(0.5); });
  } else if (function == Function::kStep) {
    visit([=]<class V>(V x) { return x > 0 ? V{} + 1 : V{} + slope; });
  } else if (slope == 0) {  // which must not multiply -inf
    visit([]<class V>(V x) { return x <= 0 ? V{} : x; });
  } else if (slope != 1) {
    visit([=](auto x) { return x > 0 ? x : x * slope; });
  }
}

// Whether the factors are applied by MultiplyUnlessZero.
constexpr bool closes_edges(Function function) {
  return function == Function::kExp || function == Function::kStep;
}

// So that nothing gets through an edge that a mask or a rectifier has closed, not even NaN.
struct MultiplyUnlessZero {
  template <class V>
  TFOPS_SHARED V operator()(V value, V x) const {
    return value == V{} ? value : value * x;
  }
};

}  // namespace tfops
