// Writes any Terms out, a row for each id. A thread takes one pack of columns from a few rows.
#pragma once

#include "cuda/segment/groups.h"
#include "cuda/segment/ids.h"
#include "cuda/segment/terms.h"

namespace tfops::cuda {

template <int kSize, int kBatch, class RowTerms, class Out>
__global__ void __launch_bounds__(kBlockSize, 2)
    map_rows_kernel(const SegmentIds ids, const Groups groups, int64_t width, const RowTerms terms,
                    Out* out) {
  const uint64_t packs = width / kSize, team = thread_index() / packs;
  const int64_t column = thread_index() % packs * kSize;
  // A thread's rows are a warp apart, so that neighbours take adjacent rows however narrow.
  const int64_t first = team / kWarpSize * kWarpSize * kBatch + team % kWarpSize;
  if (first >= ids.rows) return;

  // Loads that are not wanted go to a valid place: a branch would keep the loads apart.
  int steps[kBatch];
#pragma unroll
  for (int step = 0; step < kBatch; ++step) {
    steps[step] = first + step * kWarpSize < ids.rows ? step * kWarpSize : 0;
  }
  const Pack<int64_t, kBatch> rows = groups.rows.look_up(first, steps);
  Pack<int64_t, kBatch> segments;
  if (groups.rows.data) {
    segments = groups.segments.look_up(first, steps);
  } else {
    const auto unchecked = make_pack<int64_t, kBatch>([&](int step) { return ids[rows[step]]; });
    segments =
        make_pack<int64_t, kBatch>([&](int step) { return checked_segment(unchecked[step], ids); });
  }
  typename RowTerms::template Fetched<kSize> fetched[kBatch];
#pragma unroll
  for (int step = 0; step < kBatch; ++step) {
    const int64_t segment = segments[step] < ids.num_segments ? segments[step] : 0;
    fetched[step] = terms.template fetch<kSize>({rows[step], segment, column});
  }
#pragma unroll
  for (int step = 0; step < kBatch; ++step) {
    const auto pack = make_pack<Out, kSize>([&](int index) {
      const auto term = RowTerms::template evaluate<kSize>(fetched[step], index);
      return segments[step] < ids.num_segments ? term : Accumulator<Out>(0);
    });
    if (first + step * kWarpSize < ids.rows) store(out + rows[step] * width + column, pack);
  }
}

// Dropped rows become zeros. There must be at least one segment. Given `groups`, rows are visited
// in sorted order, so that a table's row comes from memory once and not once for each of its rows.
template <class Out, class RowTerms>
void map_rows(const Queue& queue, const SegmentCall& call, const Groups& groups,
              const RowTerms& terms) {
  visit_column_pack<Out, Accumulator<Out>>(call, [&]<int kSize>() {
    constexpr int kBatch = RowTerms::kOperands == 1 ? 4 : 2;
    const int64_t teams = ceil_div(call.ids.rows, kWarpSize * kBatch) * kWarpSize;
    queue.launch(map_rows_kernel<kSize, kBatch, RowTerms, Out>, teams * (call.width / kSize),
                 call.ids, groups, call.width, terms, static_cast<Out*>(call.out));
  });
}

// Sorted order scatters the accesses to the rows, which only pays if they fill memory's bursts.
template <class T>
Groups if_worth_following(const SegmentCall& call, const Groups& groups) {
  return call.width * sizeof(T) >= 64 ? groups : Groups{};
}

}  // namespace tfops::cuda
