#pragma once

#include "common/segment/call.h"

namespace tfops::cuda {

// Each trips a device-side assertion for an id that is too large, or an index outside the table.
void check_ids(const SegmentCall& call);
void segment_dot(SegmentCall call, Matrix segment_values);

// These take `members` sets of ids that lie one after another, and write as many results.
void find_sorted_ends(const SegmentCall& call, int64_t members, int64_t* ends);
void group_ids(const SegmentCall& call, int64_t members, int64_t* order, int64_t* ends);

// These are given a width of at least 1, and all but segment_spread at least one segment.
void segment_reduce(SegmentCall call);
void segment_spread(SegmentCall call);
void segment_reduce_jvp(SegmentCall call);
void segment_reduce_vjp(SegmentCall call);
void segment_winners(SegmentCall call);
void segment_logsumexp(SegmentCall call);
void segment_softmax(SegmentCall call);
void segment_softmax_vjp(SegmentCall call);
void segment_weighted_reduce(SegmentCall call);

}  // namespace tfops::cuda
