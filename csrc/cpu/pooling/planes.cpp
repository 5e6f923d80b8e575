// The walk by planes that passes.h describes. Threads share out blocks of planes.
#include <cstring>

#include "cpu/memory.h"
#include "cpu/pooling/kernels.h"
#include "cpu/pooling/pixels.h"

namespace tfops::cpu {
namespace {

int64_t count_blocks(int64_t planes, int64_t plane_bytes) {
  constexpr int64_t kBlockBytes = 24 << 10, kFewestPlanes = 2 * kWidePixel, kMostTimes = 7;
  const int64_t times =
      std::clamp<int64_t>(kBlockBytes / kFewestPlanes / plane_bytes, 1, kMostTimes);
  // An odd multiple keeps the rows of a block from sharing a few cache sets.
  return ceil_div(planes, ((times - 1) | 1) * kFewestPlanes);
}

}  // namespace

void walk_planes(const PoolCall& call, const Passes& passes) {
  const int64_t inputs = call.windows.input_plane(), outputs = call.windows.output_plane();
  const bool transposed = is_transposed(passes.fold);
  const int64_t sources = transposed ? outputs : inputs, targets = transposed ? inputs : outputs;
  const int bytes = passes.element_bytes;
  const int64_t blocks = count_blocks(call.planes, (inputs + outputs) * bytes);
  const int64_t lanes = ceil_div(ceil_div(call.planes, blocks), kWidePixel) * kWidePixel;

  Windows windows = call.windows;
  windows.inner *= lanes;
  const PixelPlan plan(windows, passes, false, false);
  const int64_t workers = std::min(workers_for(2 * cost_of(call, passes)), blocks);
  const int64_t lane_bytes = (inputs + outputs) * bytes + outputs * has_taps(passes.fold);
  const int64_t block_bytes = ceil_div(lanes * lane_bytes, kCacheLine) * kCacheLine;
  const Scratch<uint8_t> scratch(workers * block_bytes);
  // Spare lanes are computed too, and subnormals there would be slow.
  if (blocks * lanes != call.planes) std::memset(scratch.get(), 0, workers * block_bytes);

  const auto transpose = TFOPS_ACTIVE_KERNEL(pool_transpose);
  const int64_t parts = workers > 1 ? std::min(16 * workers, blocks) : 1;
  run_tasks(parts, workers, [&](int64_t part, int64_t worker) {
    uint8_t* const from = scratch.get() + worker * block_bytes;
    uint8_t* const to = from + sources * lanes * bytes;
    uint8_t* const taps = to + targets * lanes * bytes;
    const Range range = part_of(blocks, part, parts);
    for (int64_t block = range.begin; block < range.end; ++block) {
      const auto [first, end] = part_of(call.planes, block, blocks);
      const int64_t planes = end - first;
      const Sides sides = passes.advanced(sides_of(call), first * sources, first * targets);
      transpose({sides.source, from, bytes, planes, sources, lanes, true});
      if (sides.source_taps) transpose({sides.source_taps, taps, 1, planes, sources, lanes, true});
      plan.fill({from, call.taps ? taps : nullptr, to, call.target_taps ? taps : nullptr},
                {0, targets / call.windows.inner});
      transpose({to, sides.target, bytes, planes, targets, lanes, false});
      if (sides.target_taps) transpose({taps, sides.target_taps, 1, planes, targets, lanes, false});
    }
  });
}

}  // namespace tfops::cpu
