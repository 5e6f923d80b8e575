#pragma once

#include "common/segment/formula.h"
#include "cpu/isa.h"

namespace tfops::cpu {

// Each raises for a bad id or index, and is given at least one segment and one column.
// clang-format off
TFOPS_DECLARE_KERNELS(
  void segment_formula(SegmentCall, const Formula&);
  // Takes each segment's extremum as the call's `result`.
  void segment_gather_winners(SegmentCall);
)
// clang-format on

}  // namespace tfops::cpu
