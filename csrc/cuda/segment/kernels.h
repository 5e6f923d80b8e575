#pragma once

#include <functional>

#include "common/segment/along.h"
#include "common/segment/formula.h"

namespace tfops::cuda {

// Each trips a device-side assertion for an id that is too large, or an index outside the table.
void check_ids(const SegmentCall& call);
void segment_dot(SegmentCall call, Matrix segment_values);

// These take `members` sets of ids that lie one after another, and write as many results.
void find_sorted_ends(const SegmentCall& call, int64_t members, int64_t* ends);
void group_ids(const SegmentCall& call, int64_t members, int64_t* order, int64_t* ends);

// Lines of offsets that lie one after another. Each cuts `length` positions into runs.
struct RunsCall {
  const char* op;
  int32_t device_index;
  SegmentIds offsets;  // its rows are those of one line
  int64_t members, length;
  int64_t runs;     // in a line; one that has no offset after it ends at `length`
  bool covers_all;  // whether the runs must start at 0 and end at `length`
  struct {
    SegmentIds values;  // by position, or null
    int64_t value;
  } padding;
};

// Checks the offsets, and writes the run of each position, or -1 if it is padding or in none.
// `ends` may be null. Id is int32_t or int64_t.
template <class Id>
void find_runs(const RunsCall& call, Id* ids, int64_t* ends);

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
void segment_formula(SegmentCall call, const Formula& formula);
// Takes each segment's extremum as the call's `result`.
void segment_gather_winners(SegmentCall call);
// Has no ids. Its grouping's ends follow the first offset.
void segment_add_runs(SegmentCall call);
// As torch's softmax: a segment of only -inf is NaN, and so is one with +inf.
void segment_index_softmax(SegmentCall call);

// The ids of a call as they lie in memory, with its rules for a bad one.
inline SegmentIds listed_ids(const AlongCall& call) {
  return {call.ids, 1, true, call.id_count(), call.size, !call.may_drop, call.may_drop};
}

// These are given at least one element to write. `place_along` adds, if no two ids are equal.
void add_along(const AlongCall& call);
void take_along(const AlongCall& call);
void place_along(const AlongCall& call);
void extremum_along(const AlongCall& call, bool largest, int64_t* winners);

struct DistinctResults {
  int64_t *used, *ends, *places, *sources, *order;
};

// `counts` has an element for each edge, and one more. Its last two become the numbers of distinct
// indices and of kept edges, which `allocate` is to read. There must be at least one edge.
void find_distinct(const SegmentCall& call, int64_t* counts,
                   const std::function<DistinctResults()>& allocate);

}  // namespace tfops::cuda
