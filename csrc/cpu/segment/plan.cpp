#include "cpu/segment/plan.h"

#include <bit>
#include <ranges>

#include "cpu/segment/grouping.h"

namespace tfops::cpu {
namespace {

// What a thread can hope to keep in the last-level cache.
constexpr int64_t kCachedTableBytes = 16 << 20;
// From this size, reading rows out of order is cheap enough to pay for a sort.
constexpr int64_t kWideRowBytes = 128;
// What visiting a row costs, however narrow it is, as bytes moved.
constexpr int64_t kRowOverheadBytes = 24;
// From this size, malloc maps new memory for each tensor.
constexpr int64_t kFreshPagesBytes = 32 << 20;
constexpr int64_t kMaxBlocks = 64;
constexpr int64_t kMaxPieces = 256;
constexpr int64_t kSpanBytes = 128 << 10;

// Cuts the segments where a sample of the ids says that the rows divide evenly.
std::vector<Range> balance_owners(const SegmentIds& ids, int64_t owners) {
  if (owners == 1) return {{0, ids.num_segments}};
  std::vector<int64_t> sample;
  const int64_t step = (ids.rows / (64 * owners)) | 1;
  for (int64_t row = 0; row < ids.rows; row += step) {
    if (ids[row] >= 0 && ids[row] < ids.num_segments) sample.push_back(ids[row]);
  }
  std::ranges::sort(sample);
  std::vector<Range> ranges;
  int64_t begin = 0;
  for (int64_t owner = 1; owner < owners && !sample.empty(); ++owner) {
    const int64_t end = sample[sample.size() * owner / owners];
    if (end > begin) ranges.push_back({begin, end});
    begin = end;
  }
  ranges.push_back({begin, ids.num_segments});
  return ranges;
}

// The end of a segment is a mispredicted branch, which short runs of narrow rows cannot repay.
// Averages repay it sooner, because grouping also counts the rows.
bool has_long_runs(const SegmentCall& call) {
  const int64_t elements_per_segment = call.ids.rows * call.whole_width / call.ids.num_segments;
  return elements_per_segment >= (is_average(call.reduction) ? 6 : 12);
}

// A sort costs the same for any width, so the wider the rows, the sooner it beats a table.
bool repays_sorting(const SegmentIds& ids, int64_t row_bytes) {
  if (row_bytes < kWideRowBytes) return false;
  const int64_t table_bytes = ids.num_segments * row_bytes;
  // Most of these segments would be a branch and little else.
  if (table_bytes <= kNearCacheBytes / 2 && ids.rows < 2 * ids.num_segments) return false;
  return ids.rows < 6 * ids.num_segments ||
         table_bytes > kCachedTableBytes * kWideRowBytes / row_bytes;
}

}  // namespace

GroupedPlan plan_grouped(Groups groups, const SegmentCall& call, int64_t row_bytes) {
  const SegmentIds& ids = call.ids;
  GroupedPlan plan{std::move(groups), {}, 0, 1, 1};
  const int64_t* offsets = plan.groups.offsets.get();
  const int64_t item_bytes = row_bytes + kRowOverheadBytes;
  // Each span starts with a cold pipeline, so a large call gets larger ones.
  const int64_t span_bytes = std::clamp(ids.rows * item_bytes / 256, kSpanBytes, 8 * kSpanBytes);
  const int64_t span_items = ceil_div(span_bytes, item_bytes);
  const int64_t piece_rows =
      std::bit_ceil<uint64_t>(std::max({span_items, int64_t{32}, ids.rows / kMaxPieces}));
  const auto is_long = [&](int64_t segment) {
    return offsets[segment + 1] - offsets[segment] > piece_rows;
  };
  for (int64_t first = 0, end; first < ids.num_segments; first = end) {
    end = first + 1;
    if (is_long(first)) {
      for (int64_t position = offsets[first]; position < offsets[end]; position += piece_rows) {
        const Range positions{position, std::min(position + piece_rows, offsets[end])};
        plan.spans.push_back({{first, end}, positions, plan.pieces++});
      }
      continue;
    }
    const int64_t limit = first + offsets[first] + span_items;
    const auto later = std::views::iota(end, std::min(first + span_items, ids.num_segments));
    end += std::ranges::partition_point(
               later, [&](int64_t segment) { return segment + offsets[segment] < limit; }) -
           later.begin();
    if (is_long(end - 1)) --end;  // it passes the limit, so it can only be the last
    plan.spans.push_back({{first, end}, {offsets[first], offsets[end]}, -1});
    plan.max_span_segments = std::max(plan.max_span_segments, end - first);
  }
  // A gather waits for each row, and more threads wait for more of them at once.
  const int64_t cost = call.gather.is_used ? kStreamingCost : 1;
  plan.workers = workers_for((ids.rows + ids.num_segments) * item_bytes * cost);
  // So many rows would push the output out of cache anyway. A larger output gets fresh pages, which
  // the system has just zeroed in cache.
  const int64_t out_bytes = ids.num_segments * row_bytes;
  plan.evicts_output = ids.rows * row_bytes > 4 * kCachedTableBytes && out_bytes > (1 << 20) &&
                       out_bytes < kFreshPagesBytes;
  const int64_t source_rows = call.gather.is_used ? call.gather.indices.num_segments : ids.rows;
  plan.reads_far = source_rows > kNearCacheBytes / row_bytes;
  return plan;
}

ScatterPlan plan_scatter(const SegmentIds& ids, int64_t row_bytes) {
  const int64_t work_bytes = ids.rows * (row_bytes + kRowOverheadBytes);
  const int64_t table_bytes = ids.num_segments * row_bytes;
  // Every block costs a table to clear and merge. A second one is worth much more than the rest,
  // since it spares two threads from scanning the same ids.
  int64_t blocks = std::min({work_bytes / (32 * table_bytes), work_bytes / (1 << 20),
                             2 * kCachedTableBytes / table_bytes, kMaxBlocks});
  if (work_bytes >= std::max<int64_t>(6 * table_bytes, 2 << 20) &&
      table_bytes <= kCachedTableBytes) {
    blocks = std::max<int64_t>(blocks, 2);
  }
  ScatterPlan plan;
  plan.blocks = std::bit_floor<uint64_t>(std::max<int64_t>(blocks, 1));
  plan.stretch = std::clamp<int64_t>(64 * ids.num_segments, 1 << 10, 1 << 22);
  plan.workers = workers_for(work_bytes + table_bytes);
  plan.owners = balance_owners(ids, std::max<int64_t>(plan.workers / plan.blocks, 1));
  return plan;
}

bool scatters_gather(const SegmentCall& call, int64_t element_bytes) {
  const Gather& gather = call.gather;
  if (!gather.is_used || call.reduction != Reduction::kSum || gather.heads > 1 || gather.has_gate) {
    return false;
  }
  const int64_t row_bytes = call.whole_width * element_bytes;
  if (call.grouping.ends && !call.grouping.order) return false;
  if (has_long_runs(call) && looks_sorted(call.ids)) return false;
  // Following an order costs a load at random for each index and weight.
  if (call.grouping.ends) return row_bytes <= kCacheLine / 2;
  // Wide rows that are gathered from the cache add up faster in registers.
  if (row_bytes >= kWideRowBytes && call.ids.rows >= 2 * call.ids.num_segments) return false;
  return !repays_sorting(call.ids, row_bytes);
}

Plan plan_reduction(const SegmentCall& call, int64_t element_bytes) {
  const SegmentIds& ids = call.ids;
  const int64_t row_bytes = call.whole_width * element_bytes;
  if (call.gather.is_used) {
    return plan_grouped(gathered_groups(call), call, row_bytes);
  }
  if (row_bytes >= kWideRowBytes || has_long_runs(call)) {
    if (call.grouping.ends && !call.grouping.order)
      return plan_grouped(groups_of(call), call, row_bytes);
    if (auto groups = group_if_sorted(ids))
      return plan_grouped(std::move(*groups), call, row_bytes);
  }
  if (repays_sorting(ids, row_bytes) && can_sort(ids)) {
    return plan_grouped(call.grouping.ends ? groups_of(call) : group_by_sorting(call), call,
                        row_bytes);
  }
  return plan_scatter(ids, row_bytes);
}

}  // namespace tfops::cpu
