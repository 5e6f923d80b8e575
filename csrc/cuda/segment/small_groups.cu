// Each block owns a span of segments and reads all the ids, so no block needs another: it counts
// the rows that come before its own, and those of each of its segments. A second walk over the ids
// then places its rows. Warps take adjacent shares of the ids, and each has its own tallies.
#include <algorithm>

#include "cuda/pack.h"
#include "cuda/segment/ids.h"
#include "cuda/segment/limits.h"
#include "cuda/segment/small_groups.h"

namespace tfops::cuda {
namespace {

constexpr int kMostWarps = 32, kMostSpan = 512, kBatch = 4;
constexpr int kBatchRows = kBatch * kWarpSize;

struct Plan {
  int blocks;     // for each member
  int span;       // the segments of a block, among them that of the dropped rows
  int warp_rows;  // a multiple of kBatchRows
};

struct Sums {
  int before, all;
};

// The sums of `value` over the lower lanes, and over the warp.
__device__ __forceinline__ Sums scan_warp(int value) {
  Sums sums{0, value};
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int others = shuffle_xor(sums.all, distance);
    if (threadIdx.x & distance) sums.before += others;
    sums.all += others;
  }
  return sums;
}

// The ids of a warp, and the segments of its block.
struct Share {
  int64_t member_start;
  int begin, end;
  int first_segment, span;
};

// Calls visit(row, slot, tally) for each row whose segment is first_segment + slot, and adds one to
// that tally, as if row by row. Returns how many of this lane's rows have lower segments.
template <class Visit>
__device__ __forceinline__ int walk(const SegmentIds& ids, const Share& share, uint16_t* tallies,
                                    const Visit& visit) {
  constexpr int kNoSlot = -1;
  const int lane = threadIdx.x % kWarpSize;
  int lower_rows = 0;
#pragma unroll 1
  for (int start = share.begin; start < share.end; start += kBatchRows) {
    const auto row = [&](int step) { return start + step * kWarpSize + lane; };
    const auto batch = make_pack<int64_t, kBatch>(
        [&](int step) { return ids[share.member_start + std::min(row(step), share.end - 1)]; });
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const int place = checked_segment(batch[step], ids) - share.first_segment;
      const bool exists = row(step) < share.end;
      lower_rows += exists && place < 0;
      const int slot = exists && place >= 0 && place < share.span ? place : kNoSlot;
      const unsigned peers = __match_any_sync(~0u, slot);
      if (peers == ~0u && slot == kNoSlot) continue;  // as the whole warp does
      const int tally = slot == kNoSlot ? 0 : tallies[slot] + __popc(peers & ((1u << lane) - 1));
      __syncwarp();
      if (slot != kNoSlot) {
        if (peers >> lane == 1) tallies[slot] = tally + 1;  // by the last of the peers
        visit(row(step), slot, tally);
      }
      __syncwarp();
    }
  }
  return lower_rows;
}

template <class Index>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    counting_sort_kernel(const SegmentIds ids, const Plan plan, Index* segments, Index* rows,
                         Index* ends) {
  __shared__ uint16_t tallies[kMostWarps][kMostSpan];
  __shared__ int starts[kMostSpan], lower_rows[kMostWarps];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const int64_t member = blockIdx.x / plan.blocks;
  const Share share{member * ids.rows, warp * plan.warp_rows,
                    std::min<int>((warp + 1) * plan.warp_rows, ids.rows),
                    static_cast<int>(blockIdx.x % plan.blocks) * plan.span, plan.span};

  for (int slot = lane; slot < plan.span; slot += kWarpSize) tallies[warp][slot] = 0;
  __syncwarp();
  const int lower = scan_warp(walk(ids, share, tallies[warp], [](int, int, int) {})).all;
  if (lane == 0) lower_rows[warp] = lower;
  __syncthreads();

  // Each tally becomes the segment's rows in earlier warps, and `starts` holds its size for now.
  for (int slot = threadIdx.x; slot < plan.span; slot += blockDim.x) {
    int size = 0;
    for (int other = 0; other < warps; ++other) {
      const int tally = tallies[other][slot];
      tallies[other][slot] = size;
      size += tally;
    }
    starts[slot] = size;
  }
  __syncthreads();

  if (warp == 0) {
    int start = scan_warp(lane < warps ? lower_rows[lane] : 0).all;
    for (int first_slot = 0; first_slot < plan.span; first_slot += kWarpSize) {
      const int slot = first_slot + lane, segment = share.first_segment + slot;
      const int size = slot < plan.span ? starts[slot] : 0;
      const Sums sizes = scan_warp(size);
      starts[slot] = start + sizes.before;
      if (slot < plan.span && segment < ids.num_segments) {
        ends[member * ids.num_segments + segment] = starts[slot] + size;
      }
      start += sizes.all;
    }
  }
  __syncthreads();

  walk(ids, share, tallies[warp], [&](int row, int slot, int tally) {
    const int64_t position = share.member_start + starts[slot] + tally;
    rows[position] = row;
    if (segments) segments[position] = share.first_segment + slot;
  });
}

}  // namespace

// Many segments need many blocks, whose walks then cost more than the launches of a radix sort.
bool sorts_in_one_launch(const SegmentIds& ids) {
  constexpr int64_t kMostBlocks = 1024, kMostIdsRead = 1 << 24;
  const int64_t blocks = ids.num_segments / kMostSpan + 1;
  return ids.rows <= TFOPS_MOST_SMALL_ROWS && blocks <= kMostBlocks &&
         blocks * ids.rows <= kMostIdsRead;
}

template <class Index>
void sort_in_one_launch(const Queue& queue, const SegmentIds& ids, int64_t members, Index* segments,
                        Index* rows, Index* ends) {
  // More blocks share the scattered writes, but each reads every id.
  const int64_t wanted_blocks = std::clamp<int64_t>(ids.rows / 512, 1, 64);
  const int64_t all_segments = ids.num_segments + 1;
  const int span = std::min<int64_t>(ceil_div(all_segments, wanted_blocks), kMostSpan);
  const int warps = std::clamp<int64_t>(ceil_div(ids.rows, kBatchRows), 1, kMostWarps);
  const Plan plan{int(ceil_div(all_segments, span)), span,
                  int(ceil_div(ids.rows, warps * kBatchRows) * kBatchRows)};
  queue.launch_blocks(counting_sort_kernel<Index>, members * plan.blocks, warps * kWarpSize, ids,
                      plan, segments, rows, ends);
}

template void sort_in_one_launch(const Queue&, const SegmentIds&, int64_t, uint32_t*, uint32_t*,
                                 uint32_t*);
template void sort_in_one_launch(const Queue&, const SegmentIds&, int64_t, int64_t*, int64_t*,
                                 int64_t*);

}  // namespace tfops::cuda
