// Groupings that outlive a call: writing one, reading it back, and composing it with a gather.
#pragma once

#include <algorithm>

#include "cpu/segment/groups.h"

namespace tfops::cpu {

// The last id plus one.
int64_t count_sorted_segments(const char* op, const SegmentIds& ids);

// Raises for an id that is negative, out of order or too large.
void write_sorted_ends(const SegmentCall& call, int64_t* ends);

// Raises for an id that is too large.
void write_grouping(const SegmentCall& call, int64_t* order, int64_t* ends);

// Takes call.grouping if there is one, and raises if it is malformed. Otherwise sorts.
Groups groups_of(const SegmentCall& call);

// The element of `data` at a position of `order`, for a loop over all `count` positions.
template <class T>
[[gnu::always_inline]] inline T read_in_order(const T* data, int64_t stride, const uint32_t* order,
                                              int64_t position, int64_t count) {
  constexpr int64_t kAhead = 32;
  if (count > kCachedIds)
    __builtin_prefetch(data + order[std::min(position + kAhead, count - 1)] * stride);
  return data[order[position] * stride];
}

// The row of the table at each position of `groups`. Raises for an index outside the table.
Scratch<uint32_t> gathered_rows(const SegmentCall& call, const Groups& groups);

// The row of the table for each id. That of a dropped id may be anything.
Scratch<uint32_t> gathered_rows(const SegmentCall& call);

// The groups of a gather, whose `order` lists rows of the table.
Groups gathered_groups(const SegmentCall& call);

}  // namespace tfops::cpu
