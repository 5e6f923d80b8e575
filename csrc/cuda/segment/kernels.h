#pragma once

#include "common/segment.h"

namespace tfops::cuda {

// Each trips a device-side assertion for an id that is too large.
void check_ids(const SegmentCall& call);

// These are given a width of at least 1.
void segment_reduce(SegmentCall call);
void segment_spread(SegmentCall call);
void segment_reduce_jvp(SegmentCall call);
void segment_reduce_vjp(SegmentCall call);

}  // namespace tfops::cuda
