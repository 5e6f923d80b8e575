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

}  // namespace

GroupedPlan plan_grouped(Groups groups, const SegmentIds& ids, int64_t row_bytes) {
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
  plan.workers = workers_for((ids.rows + ids.num_segments) * item_bytes);
  // So many rows would push the output out of cache anyway. A larger output gets fresh pages, which
  // the system has just zeroed in cache.
  const int64_t out_bytes = ids.num_segments * row_bytes;
  plan.evicts_output = ids.rows * row_bytes > 4 * kCachedTableBytes && out_bytes > (1 << 20) &&
                       out_bytes < kFreshPagesBytes;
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

Plan plan_reduction(const SegmentCall& call, int64_t element_bytes) {
  const SegmentIds& ids = call.ids;
  const int64_t row_bytes = call.whole_width * element_bytes;
  if (call.gather.is_used) {
    return plan_grouped(gathered_groups(call), ids, row_bytes);
  }
  const bool wide = row_bytes >= kWideRowBytes;
  // The end of a segment is a mispredicted branch, which short runs of narrow rows cannot repay.
  // Averages repay it sooner, because grouping also counts the rows.
  const int64_t elements_per_segment = ids.rows * call.whole_width / ids.num_segments;
  if (wide || elements_per_segment >= (is_average(call.reduction) ? 6 : 12)) {
    if (call.grouping.ends && !call.grouping.order)
      return plan_grouped(groups_of(call), ids, row_bytes);
    if (auto groups = group_if_sorted(ids)) return plan_grouped(std::move(*groups), ids, row_bytes);
  }
  // A sort costs the same for any width, so the wider the rows, the sooner it beats a table.
  const bool table_is_cheap =
      ids.rows >= 6 * ids.num_segments &&
      ids.num_segments * row_bytes <= kCachedTableBytes * kWideRowBytes / row_bytes;
  if (wide && !table_is_cheap && can_sort(ids)) {
    return plan_grouped(call.grouping.ends ? groups_of(call) : group_by_sorting(call), ids,
                        row_bytes);
  }
  return plan_scatter(ids, row_bytes);
}

}  // namespace tfops::cpu
