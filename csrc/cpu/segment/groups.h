// The rows of each segment, listed together in their original order.
#pragma once

#include <optional>

#include "common/segment.h"
#include "cpu/memory.h"

namespace tfops::cpu {

struct Groups {
  Scratch<int64_t> offsets;  // segment s has the positions from offsets[s] to offsets[s + 1]
  Scratch<uint32_t> order;   // the row at each position; null if that is the position itself
};

// `order` is 32-bit because that halves the cache misses of the sort.
constexpr int64_t kMaxRowsToSort = UINT32_MAX;

// Gives up at the first id that is out of order or too large.
std::optional<Groups> group_if_sorted(const SegmentIds& ids);

// A stable counting sort. Raises for an id that is too large.
Groups group_by_sorting(const SegmentCall& call);

}  // namespace tfops::cpu
