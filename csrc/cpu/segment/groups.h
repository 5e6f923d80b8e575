// The rows of each segment, listed together in their original order.
#pragma once

#include <optional>

#include "common/segment/call.h"
#include "cpu/memory.h"

namespace tfops::cpu {

// Arrays with an element for each of this many ids can be visited in any order at little cost.
constexpr int64_t kCachedIds = 1 << 15;

struct Groups {
  Scratch<int64_t> offsets;  // segment s has the positions from offsets[s] to offsets[s + 1]
  Scratch<uint32_t> order;   // the row at each position; null if that is the position itself
};

// The sort works in 32 bits, which halves its cache misses.
inline bool can_sort(const SegmentIds& ids) {
  return ids.rows <= UINT32_MAX && ids.num_segments <= UINT32_MAX;
}

inline void check_sortable(const char* op, const SegmentIds& ids) {
  if (can_sort(ids)) return;
  fail(op, ": at most ", UINT32_MAX, " ids and segments are supported, got ", ids.rows, " and ",
       ids.num_segments);
}

// A few spaced ids tell most unsorted inputs apart before any thread is woken.
bool looks_sorted(const SegmentIds& ids);

// Gives up at the first id that is out of order or too large.
std::optional<Groups> group_if_sorted(const SegmentIds& ids);

// A stable counting sort. Raises for an id that is too large. Given the indices of a gather, it
// checks and lists those in place of the rows, which spares reading them at random afterwards.
Groups group_by_sorting(const SegmentCall& call, const SegmentIds* indices = nullptr);

}  // namespace tfops::cpu
