// A stable counting sort in one launch, for inputs so small that launches are most of the cost.
#pragma once

#include "common/segment/call.h"
#include "cuda/queue.h"

namespace tfops::cuda {

bool sorts_in_one_launch(const SegmentIds& ids);

// Writes the arrays of a Groups, for each of `members` sets of ids that lie one after another.
// `segments` may be null. Index is uint32_t or int64_t.
template <class Index>
void sort_in_one_launch(const Queue& queue, const SegmentIds& ids, int64_t members, Index* segments,
                        Index* rows, Index* ends);

}  // namespace tfops::cuda
