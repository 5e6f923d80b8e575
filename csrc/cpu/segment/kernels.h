#pragma once

#include "common/segment.h"
#include "cpu/isa.h"

namespace tfops::cpu {

// Each is given a width of at least 1, and raises for an id that is too large.
TFOPS_DECLARE_KERNELS(void segment_reduce(SegmentCall); void segment_spread(SegmentCall);
                      void segment_reduce_jvp(SegmentCall); void segment_reduce_vjp(SegmentCall);)

}  // namespace tfops::cpu
