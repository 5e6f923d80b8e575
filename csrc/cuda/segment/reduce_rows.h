// Reduces any Terms over each segment, without atomics and in a fixed order.
//
// Sorted positions are the leaves of a tree whose nodes have 64 children each. One pass per level
// totals the nodes that lie wholly inside one segment. A last pass gives each segment to a team of
// threads, which covers it with the fewest nodes: under 128 from each level. So the work of a team
// is bounded however long its segment is, every row is read once, and long sums do not stall.
//
// A team has a thread for each pack of columns. Narrow rows get several such threads, which take
// turns at the rows and merge by shuffles.
#pragma once

#include <bit>

#include "cuda/segment/groups.h"
#include "cuda/segment/terms.h"

namespace tfops::cuda {

constexpr int kFanOutBits = 6;
constexpr int kFanOut = 1 << kFanOutBits;

// What one launch does.
struct Pass {
  Groups groups;
  int64_t rows, num_segments, width;
  void* nodes;         // the totals of level 1, then those of level 2, and so on
  int finished_levels;
  void* new_nodes;     // where the next level goes, or null in the last pass
  int row_lane_bits;   // log2 of the threads that share a pack of columns
};

// The nodes of one level that a range has at its two ends, outside any whole node of the next.
class Fringe {
 public:
  // Leaves [begin, end) as the rest of the range, in nodes of the next level.
  __device__ __forceinline__ Fringe(int64_t& begin, int64_t& end, bool is_top) : first_(begin) {
    const int64_t inner_begin = (begin + kFanOut - 1) >> kFanOutBits;
    const int64_t inner_end = end >> kFanOutBits;
    const int64_t inner = is_top || inner_end < inner_begin ? 0 : inner_end - inner_begin;
    head_ = inner_begin * kFanOut - begin;
    gap_ = inner * kFanOut;
    size_ = end - begin - gap_;
    begin = inner_begin;
    end = inner_begin + inner;
  }

  __device__ __forceinline__ int size() const { return size_; }
  __device__ __forceinline__ int64_t operator[](int index) const {
    return first_ + index + (index < head_ ? 0 : gap_);
  }

 private:
  int64_t first_, gap_;
  int head_, size_;
};

// Combines the terms of a lane's share of `fringe` into `totals`. `rows` maps the fringe to rows,
// unless it is null.
template <class Reducer, int kBatch, int kSize, class RowTerms>
__device__ __forceinline__ void accumulate(Pack<typename Reducer::Value, kSize>& totals,
                                           const RowTerms& terms, Fringe fringe, Indices rows,
                                           Place place, int lane, int lanes) {
  using Value = typename Reducer::Value;
#pragma unroll 1
  for (int start = lane; start < fringe.size(); start += kBatch * lanes) {
    // Past the end, a lane loads its first row again: a branch would keep the loads apart.
    int64_t batch[kBatch];
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const int index = start + step * lanes;
      batch[step] = fringe[index < fringe.size() ? index : start];
    }
    rows.look_up(batch);
    typename RowTerms::template Fetched<kSize> fetched[kBatch];
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      fetched[step] = terms.template fetch<kSize>({batch[step], place.segment, place.column});
    }
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const bool is_inside = start + step * lanes < fringe.size();
#pragma unroll
      for (int index = 0; index < kSize; ++index) {
        const Value term = RowTerms::template evaluate<kSize>(fetched[step], index);
        const Value total = Reducer::combine(totals[index], term);
        totals[index] = is_inside ? total : totals[index];
      }
    }
  }
}

template <class Reducer, int kSize, class RowTerms, class Sink>
__global__ void __launch_bounds__(kBlockSize)
    reduce_rows_kernel(const Pass pass, const RowTerms terms, const Sink sink) {
  using Value = typename Reducer::Value;
  const int lanes = 1 << pass.row_lane_bits, lane = threadIdx.x & (lanes - 1);
  const uint64_t packs = pass.width / kSize, slot = thread_index() >> pass.row_lane_bits;
  const int64_t team = slot / packs;
  Place place{0, team, static_cast<int64_t>(slot % packs) * kSize};

  // A thread with nothing to do keeps an empty range, because shuffles need the whole warp.
  int64_t begin = 0, end = 0;
  bool has_output = false;
  if (pass.new_nodes) {
    const int bits = (pass.finished_levels + 1) * kFanOutBits;
    if (team < pass.rows >> bits) {
      const int64_t first = team << bits, last = ((team + 1) << bits) - 1;
      place.segment = pass.groups.segments[first];
      has_output = place.segment == pass.groups.segments[last] && place.segment < pass.num_segments;
      if (has_output) begin = first, end = last + 1;
    }
  } else if (team < pass.num_segments) {
    has_output = true;
    begin = pass.groups.offsets[team];
    end = pass.groups.offsets[team + 1];
  }
  const int64_t row_count = end - begin;

  auto totals = make_pack<Value, kSize>([](int) { return Reducer::identity(); });
  constexpr int kBatch = kSize == 1 && RowTerms::kOperands == 1 && sizeof(Value) <= 4 ? 8 : 4;
  const Fringe leaves(begin, end, pass.finished_levels == 0);
  accumulate<Reducer, kBatch>(totals, terms, leaves, pass.groups.rows, place, lane, lanes);

  const Value* nodes = static_cast<const Value*>(pass.nodes);
#pragma unroll 1
  for (int level = 1; begin < end; ++level) {
    const Fringe fringe(begin, end, level == pass.finished_levels);
    const Terms<Unchanged, ByRow<Value>> node_terms(ByRow<Value>{{nodes, pass.width}});
    constexpr int kNodeBatch = sizeof(totals) > kAccessBytes ? 2 : 4;
    accumulate<Reducer, kNodeBatch>(totals, node_terms, fringe, {}, place, lane, lanes);
    nodes += (pass.rows >> level * kFanOutBits) * pass.width;
  }

#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (int index = 0; index < kSize; ++index) {
      totals[index] = Reducer::combine(totals[index], shuffle_xor(totals[index], distance));
    }
  }

  if (!has_output || lane != 0) return;
  const int64_t offset = team * pass.width + place.column;
  if (pass.new_nodes) {
    store(static_cast<Value*>(pass.new_nodes) + offset, totals);
  } else {
    sink(totals, place, offset, row_count);
  }
}

// As many lanes as fill a cache line, if each still gets four rows. This sets the order of
// summation, so it must not depend on alignment, strides or the GPU.
inline int row_lane_bits(int64_t row_bytes, int64_t rows_per_team) {
  constexpr int64_t kLineBytes = 128;
  const int64_t most = std::min({kLineBytes / row_bytes, rows_per_team / 4, int64_t{kWarpSize}});
  return std::bit_width(static_cast<uint64_t>(most / 2));
}

// Calls sink(totals, place, offset, row_count) on the device for each pack of each segment, even
// an empty one. `offset` is that of the pack in a contiguous table with a row per segment.
template <class Reducer, class RowTerms, class Sink>
void reduce_rows(Queue& queue, const SegmentCall& call, const Groups& groups, const RowTerms& terms,
                 const Sink& sink) {
  using Value = typename Reducer::Value;
  using T = typename RowTerms::Element;
  const int64_t rows = call.ids.rows, num_segments = call.ids.num_segments;
  Value* const nodes = queue.scratch<Value>(rows / (kFanOut - 1) * call.width);

  visit_column_pack<T, Value>(call, [&]<int kSize>() {
    Pass pass{groups, rows, num_segments, call.width, nodes};
    const auto run = [&](int64_t teams, int64_t rows_per_team, Value* new_nodes) {
      pass.new_nodes = new_nodes;
      pass.row_lane_bits = row_lane_bits(call.whole_width * sizeof(T), rows_per_team);
      queue.launch(reduce_rows_kernel<Reducer, kSize, RowTerms, Sink>,
                   teams * (call.width / kSize) << pass.row_lane_bits, pass, terms, sink);
    };
    Value* level = nodes;
    for (int64_t count = rows / kFanOut; count > 1; count /= kFanOut) {
      run(count, kFanOut, level);
      level += count * call.width;
      ++pass.finished_levels;
    }
    run(num_segments, rows / num_segments, nullptr);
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
