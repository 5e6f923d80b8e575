// Reduces any Terms over each segment, without atomics and in a fixed order.
//
// Sorted positions are the leaves of a tree whose nodes have 64 children each. One pass per level
// totals the nodes that lie wholly inside one segment. A last pass gives each segment to a team of
// threads, which covers it with the fewest nodes: under 128 from each level. So the work of a team
// is bounded however long its segment is, every row is read once, and long sums do not stall.
// A small input has one level at most, to save launches, and that has under 1,024 nodes. Runs
// between offsets have one level at most at any size.
//
// A team has a thread for each pack of columns. Narrow rows get several such threads, which take
// turns at the rows and merge by shuffles.
#pragma once

#include <bit>

#include "cuda/segment/groups.h"
#include "cuda/segment/ids.h"
#include "cuda/segment/limits.h"
#include "cuda/segment/terms.h"
#include "cuda/threads.h"

namespace tfops::cuda {

constexpr int kFanOutBits = 6;
constexpr int kFanOut = 1 << kFanOutBits;

// What one launch does.
struct Pass {
  Groups groups;
  int64_t rows, num_segments, width;
  void* nodes;  // the totals of level 1, then those of level 2, and so on
  int finished_levels;
  void* new_nodes;    // where the next level goes, or null in the last pass
  int row_lane_bits;  // log2 of the threads that share a pack of columns
};

// Nodes of one level, or sorted positions.
struct Range {
  int64_t begin, end;
};

// A thread's place among those that share a pack of columns.
struct Lane {
  int index, count;
};

// Combines a lane's share of the terms in `range` into `totals`. `rows` maps positions to rows.
template <class Reducer, int kBatch, int kSize, class RowTerms>
__device__ __forceinline__ void accumulate(Pack<typename Reducer::Value, kSize>& totals,
                                           const RowTerms& terms, Indices rows, Range range,
                                           Place place, Lane lane) {
  using Value = typename Reducer::Value;
  const int size = range.end - range.begin;
#pragma unroll 1
  for (int start = lane.index; start < size; start += kBatch * lane.count) {
    // Past the end, a lane loads the last row again: a branch would keep the loads apart.
    int steps[kBatch];
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      steps[step] = std::min(start + step * lane.count, size - 1);
    }
    const Pack<int64_t, kBatch> batch = rows.look_up(range.begin, steps);
    typename RowTerms::template Fetched<kSize> fetched[kBatch];
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      fetched[step] = terms.template fetch<kSize>({batch[step], place.segment, place.column});
    }
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const bool is_inside = start + step * lane.count < size;
#pragma unroll
      for (int index = 0; index < kSize; ++index) {
        const Value term = RowTerms::template evaluate<kSize>(fetched[step], index);
        const Value total = Reducer::combine(totals[index], term);
        totals[index] = is_inside ? total : totals[index];
      }
    }
  }
}

// Visits the ends of `range` that fill no node of the next level, and returns the nodes between.
template <class Visit>
__device__ __forceinline__ Range climb(Range range, bool is_top, const Visit& visit) {
  const Range inner{(range.begin + kFanOut - 1) >> kFanOutBits, range.end >> kFanOutBits};
  const bool has_inner = !is_top && inner.begin < inner.end;
  Range part{range.begin, has_inner ? inner.begin * kFanOut : range.end};
#pragma unroll 1  // so that `visit` is compiled once
  for (int parts = 1 + has_inner; parts > 0; --parts) {
    visit(part);
    part = {inner.end * kFanOut, range.end};
  }
  return has_inner ? inner : Range{};
}

// What a team totals. One with nothing to do has an empty range, as shuffles need the whole warp.
struct Task {
  Range range;
  int64_t segment = 0, out_row = -1;
};

__device__ __forceinline__ Task find_node(const Pass& pass, int64_t team) {
  const Groups& groups = pass.groups;
  const int bits = (pass.finished_levels + 1) * kFanOutBits;
  if (team >= pass.rows >> bits) return {};
  const Range node{team << bits, (team + 1) << bits};
  if (groups.form == Groups::kOffsets) {
    const int64_t segment = end_of_segment(groups.ends, 0, pass.num_segments, node.begin);
    const bool is_whole = segment < pass.num_segments && groups.ends[segment] >= node.end;
    return is_whole ? Task{node, segment, team} : Task{};
  }
  const int64_t segment = groups.segments[node.begin];
  const bool is_whole = segment == groups.segments[node.end - 1];
  return is_whole && is_segment(segment, pass.num_segments) ? Task{node, segment, team} : Task{};
}

__device__ __forceinline__ Task find_task(const Pass& pass, int64_t team) {
  const Groups& groups = pass.groups;
  if (pass.new_nodes) return find_node(pass, team);
  if (groups.form == Groups::kWithoutEnds) {  // a segment goes to the team of its first position
    if (team >= pass.rows) return {};
    const int64_t segment = groups.segments[team];
    if (segment >= pass.num_segments || (team > 0 && groups.segments[team - 1] == segment))
      return {};
    const int64_t count = end_of_segment(groups.segments, team, pass.rows - team, segment);
    return {{team, team + count}, segment, segment};
  }
  if (team >= pass.num_segments) return {};
  const bool has_start = team > 0 || groups.form == Groups::kOffsets;
  const Range given{has_start ? groups.ends[team - 1] : 0, groups.ends[team]};
  const bool is_valid = 0 <= given.begin && given.begin <= given.end && given.end <= pass.rows;
  CUDA_KERNEL_ASSERT(is_valid && "ends and offsets must rise within the rows");
  return {is_valid ? given : Range{}, team, team};
}

// The rows that a thread loads before it uses one. A formula's fetch does its own arithmetic.
template <class Value, int kSize, class RowTerms>
constexpr int kRowsAtOnce = RowTerms::kOperands > 6                                        ? 1
                            : kSize == 1 && RowTerms::kOperands == 1 && sizeof(Value) <= 4 ? 8
                                                                                           : 4;

// Left to itself, the compiler saves registers by waiting for one load before it starts the next.
template <class Reducer, class RowTerms>
constexpr int kBlocksPerProcessor =
    sizeof(typename Reducer::Value) == 4 && RowTerms::kOperands <= 2 ? 4 : 2;

template <class Reducer, int kSize, class RowTerms, class Sink>
__global__ void __launch_bounds__(kBlockSize, kBlocksPerProcessor<Reducer, RowTerms>)
    reduce_rows_kernel(const Pass pass, const RowTerms terms, const Sink sink) {
  using Value = typename Reducer::Value;
  const int lanes = 1 << pass.row_lane_bits;
  const Lane lane{static_cast<int>(threadIdx.x) & (lanes - 1), lanes};
  const uint64_t packs = pass.width / kSize, slot = thread_index() >> pass.row_lane_bits;
  const Task task = find_task(pass, slot / packs);
  const Place place{0, task.segment, static_cast<int64_t>(slot % packs) * kSize};
  Range range = task.range;
  const int64_t row_count = range.end - range.begin;

  auto totals = make_pack<Value, kSize>([](int) { return Reducer::identity(); });
  range = climb(range, pass.finished_levels == 0, [&](Range part) {
    constexpr int kBatch = kRowsAtOnce<Value, kSize, RowTerms>;
    accumulate<Reducer, kBatch>(totals, terms, pass.groups.rows, part, place, lane);
  });
  const Value* nodes = static_cast<const Value*>(pass.nodes);
#pragma unroll 1
  for (int level = 1; range.begin < range.end; ++level) {
    range = climb(range, level == pass.finished_levels, [&](Range part) {
      constexpr int kBatch = sizeof(totals) > kAccessBytes ? 2 : 4;
      const Terms<Unchanged, ByRow<Value>> node_terms(ByRow<Value>{{nodes, pass.width}});
      accumulate<Reducer, kBatch>(totals, node_terms, Indices{}, part, place, lane);
    });
    nodes += (pass.rows >> level * kFanOutBits) * pass.width;
  }

#pragma unroll 1
  for (int distance = 1; distance < lane.count; distance *= 2) {
#pragma unroll
    for (int index = 0; index < kSize; ++index) {
      totals[index] = Reducer::combine(totals[index], shuffle_xor(totals[index], distance));
    }
  }

  if (task.out_row < 0 || lane.index != 0) return;
  const int64_t offset = task.out_row * pass.width + place.column;
  if (pass.new_nodes) {
    store(static_cast<Value*>(pass.new_nodes) + offset, totals);
  } else {
    sink(totals, place, offset, row_count);
  }
}

// As many lanes as fill a cache line, if each still gets four rows; or as many as the GPU has idle
// threads for, which shortens the longest segment. This sets the order of summation, so it must not
// depend on alignment, strides or the GPU.
inline int row_lane_bits(int64_t row_bytes, int64_t teams, int64_t rows) {
  constexpr int64_t kLineBytes = 128;
  const int64_t to_fill_a_line =
      std::min({kLineBytes / row_bytes, rows / teams / 4, int64_t{kWarpSize}});
  const int64_t threads = teams * ceil_div(row_bytes, kAccessBytes);
  const int64_t to_fill_a_gpu =
      std::min<int64_t>({TFOPS_THREADS_TO_FILL_A_GPU / 2 / threads, rows / 4, kWarpSize / 2});
  return std::bit_width(static_cast<uint64_t>(std::max(to_fill_a_line, to_fill_a_gpu) / 2));
}

// `lane_bits` are those of the last pass.
inline int count_levels(int64_t rows, int lane_bits, Groups::Form form) {
  if (rows <= TFOPS_MOST_SMALL_ROWS || form == Groups::kOffsets)
    return rows >> lane_bits >= 2 * kFanOut;
  int levels = 0;
  for (int64_t count = rows / kFanOut; count > 1; count /= kFanOut) ++levels;
  return levels;
}

// Enough for all levels.
inline int64_t most_node_elements(const SegmentCall& call) {
  return call.ids.rows / (kFanOut - 1) * call.width;
}

// Calls sink(totals, place, offset, row_count) on the device for each pack of each segment, even
// an empty one. `offset` is that of the pack in a contiguous table with a row per segment.
template <class Reducer, class RowTerms, class Sink>
void reduce_rows(Queue& queue, const SegmentCall& call, const Groups& groups, const RowTerms& terms,
                 const Sink& sink) {
  using Value = typename Reducer::Value;
  using T = typename RowTerms::Element;
  const int64_t rows = call.ids.rows, num_segments = call.ids.num_segments;
  const int64_t row_bytes = call.whole_width * sizeof(T);
  const int64_t last_teams = groups.form == Groups::kWithoutEnds ? rows : num_segments;
  const int last_lane_bits = row_lane_bits(row_bytes, last_teams, rows);
  const int levels = count_levels(rows, last_lane_bits, groups.form);
  Value* const nodes = queue.scratch<Value>(levels > 0 ? most_node_elements(call) : 0);

  visit_column_pack<T, Value>(call, [&]<int kSize>() {
    Pass pass{groups, rows, num_segments, call.width, nodes};
    const auto run = [&](int64_t teams, int lane_bits, Value* new_nodes) {
      pass.new_nodes = new_nodes;
      pass.row_lane_bits = lane_bits;
      queue.launch(reduce_rows_kernel<Reducer, kSize, RowTerms, Sink>,
                   teams * (call.width / kSize) << lane_bits, pass, terms, sink);
    };
    Value* level = nodes;
    for (int64_t count = rows / kFanOut; pass.finished_levels < levels; count /= kFanOut) {
      run(count, row_lane_bits(row_bytes, count, count * kFanOut), level);
      level += count * call.width;
      ++pass.finished_levels;
    }
    run(last_teams, last_lane_bits, nullptr);
  });
}

// A sink that writes finish(total) for each element.
template <class Out, class Finish = Unchanged>
struct Into {
  void* table;

  template <class Value, int kSize>
  __device__ __forceinline__ void operator()(const Pack<Value, kSize>& totals, Place,
                                             int64_t offset, int64_t) const {
    store(static_cast<Out*>(table) + offset,
          make_pack<Out, kSize>([&](int index) { return Finish{}(totals[index]); }));
  }
};

}  // namespace tfops::cuda
