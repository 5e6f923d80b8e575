#pragma once

#include "common/segment/call.h"
#include "cpu/isa.h"
#include "cpu/segment/plan.h"

namespace tfops::cpu {

// Each raises for a bad id or index. All but segment_dot are given a width of at least 1, and all
// but that and segment_spread at least one segment.
// clang-format off
TFOPS_DECLARE_KERNELS(
  void segment_reduce(SegmentCall);
  void segment_spread(SegmentCall);
  void segment_extremum_jvp(SegmentCall);
  void segment_extremum_vjp(SegmentCall);
  void segment_product_jvp(SegmentCall);
  void segment_product_vjp(SegmentCall);
  void segment_winners(SegmentCall);
  void segment_logsumexp(SegmentCall);
  void segment_softmax(SegmentCall);
  void segment_softmax_vjp(SegmentCall);
  void segment_weighted_reduce(SegmentCall);
  void segment_dot(SegmentCall, Matrix segment_values);
  // For kernels that reduce more than once by one plan.
  void segment_reduce_by(const Plan&, SegmentCall);
)
// clang-format on

}  // namespace tfops::cpu
