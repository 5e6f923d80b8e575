// Sorts the rows by segment. The sort is stable, which fixes the order of every sum.
#pragma once

#include "common/segment/call.h"
#include "cuda/pack.h"
#include "cuda/queue.h"

namespace tfops::cuda {

// 32-bit indices halve the time of the sort. Choosing at run time spares a copy of every kernel.
struct Indices {
  const void* data;
  bool is_64_bit;

  __device__ __forceinline__ int64_t operator[](int64_t index) const {
    if (is_64_bit) return static_cast<const uint64_t*>(data)[index];
    return static_cast<const uint32_t*>(data)[index];
  }

  // The elements at `first` plus each of `steps`. With no data, each element is its own index.
  template <int kCount>
  __device__ __forceinline__ Pack<int64_t, kCount> look_up(int64_t first,
                                                           const int (&steps)[kCount]) const {
    const auto read = [&](const auto* elements) {
      return make_pack<int64_t, kCount>(
          [&](int index) { return (elements + first)[steps[index]]; });
    };
    if (!data) return make_pack<int64_t, kCount>([&](int index) { return first + steps[index]; });
    return is_64_bit ? read(static_cast<const uint64_t*>(data))
                     : read(static_cast<const uint32_t*>(data));
  }
};

// A position is a row's place in sorted order. Dropped rows come last, in segment num_segments.
// The ends and the segments may be a caller's own, and so hold anything.
struct Groups {
  Indices segments;  // by position
  Indices rows;      // by position; null if that is the position itself
  Indices ends;      // by segment: the position after its last
  // Two other forms spare an array. They serve reduce_rows.h alone.
  enum Form {
    kWhole,
    kWithoutEnds,  // empty segments are then skipped
    kOffsets,      // there are no `segments`, and ends[-1] is where the first segment starts
  } form;

  bool exist() const { return ends.data || form == kWithoutEnds; }
};

// At least the scratch memory that group_values takes for a small input.
inline int64_t small_groups_bytes(const SegmentCall& call) {
  return ((2 + call.gather.is_used) * call.ids.rows + call.ids.num_segments) * sizeof(uint32_t);
}

Groups group_rows(Queue& queue, const SegmentIds& ids);

// Takes no time or memory for each segment, and so gives the form kWithoutEnds.
Groups sort_rows(Queue& queue, const SegmentIds& ids);

// Takes call.grouping if there is one, and otherwise sorts. A gather from an empty table can only
// drop its rows, so `call` is left with none.
Groups groups_of(Queue& queue, SegmentCall& call);

// What each position stands for in a gather.
struct Positions {
  uint32_t* rows;   // of the table
  uint32_t* edges;  // rows of the weights; null unless asked for
};

Positions gather_positions(Queue& queue, const SegmentCall& call, const Groups& groups,
                           bool with_edges);

// For a call that reads `values` alone, and perhaps gathers them. A row that is no larger than an
// index is sorted in place of its index, which spares a random access to it; `call.values` then
// points to the sorted rows.
Groups group_values(Queue& queue, SegmentCall& call, int64_t element_bytes);

}  // namespace tfops::cuda
