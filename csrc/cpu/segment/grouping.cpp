#include "cpu/segment/grouping.h"

#include <atomic>

#include "cpu/segment/ids.h"

namespace tfops::cpu {
namespace {

void check_sorted(const char* op, const SegmentIds& ids) {
  int64_t previous = 0;
  for_each_id(ids, {0, ids.rows}, [&](int64_t row, int64_t id) {
    if (id < 0) {
      fail<std::out_of_range>(op, ": segment_ids has ", id, " at position ", row,
                              ", but ids must not be negative");
    }
    if (id < previous) {
      fail(op, ": segment_ids has ", id, " at position ", row, ", after ", previous,
           ", but ids must not decrease");
    }
    previous = id;
  });
}

// Sets out[position] = read(position), and returns whether all were at least 0 and below `limit`.
template <class Read>
bool narrow_all(int64_t count, uint64_t limit, int64_t item_bytes, uint32_t* out,
                const Read& shared_read) {
  std::atomic<bool> in_range = true;
  run_ranges(count, item_bytes, [&](Range positions) {
    const Read read = shared_read;
    uint32_t* __restrict target = out;
    // The limit fits in 32 bits, so a value is inside if neither of these has its top bit set.
    uint64_t signs = 0;
    const uint64_t last = limit - 1;
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const uint64_t value = read(position);
      signs |= value | (last - value);
      target[position] = value;
    }
    if (signs >> 63) in_range = false;
  });
  return in_range;
}

bool narrow_indices(const SegmentIds& indices, const uint32_t* order, int64_t count,
                    uint32_t* out) {
  const auto copy = [&](const auto* data) {
    const int64_t limit = indices.num_segments, stride = indices.stride;
    if (order) {
      return narrow_all(count, limit, 64, out, [=](int64_t at) -> int64_t {
        return read_in_order(data, stride, order, at, count);
      });
    }
    if (stride == 1)
      return narrow_all(count, limit, 12, out, [=](int64_t at) -> int64_t { return data[at]; });
    return narrow_all(count, limit, 12, out,
                      [=](int64_t at) -> int64_t { return data[at * stride]; });
  };
  return indices.is_int64 ? copy(static_cast<const int64_t*>(indices.data))
                          : copy(static_cast<const int32_t*>(indices.data));
}

Groups read_grouping(const SegmentCall& call) {
  const auto [order, ends] = call.grouping;
  const int64_t rows = call.ids.rows, segments = call.ids.num_segments;
  Groups groups{Scratch<int64_t>(segments + 1), {}};
  int64_t* offsets = groups.offsets.get();
  offsets[0] = 0;
  std::copy_n(ends, segments, offsets + 1);
  if (!std::is_sorted(offsets, offsets + segments + 1) || offsets[segments] > rows) {
    fail(call.op, ": ends must rise from 0 to at most ", rows);
  }
  if (order) {
    groups.order = Scratch<uint32_t>(offsets[segments]);
    if (!narrow_all(offsets[segments], rows, 12, groups.order.get(),
                    [order](int64_t at) { return order[at]; })) {
      fail<std::out_of_range>(call.op, ": order must hold positions below ", rows);
    }
  }
  return groups;
}

std::optional<Groups> group_without_sorting(const SegmentCall& call) {
  if (call.grouping.ends) return read_grouping(call);
  // Sorted groups list dropped rows too, before the first segment, and their indices may be bad.
  if (call.ids.rows > 0 && call.ids[0] < 0) return std::nullopt;
  return group_if_sorted(call.ids);
}

}  // namespace

int64_t count_sorted_segments(const char* op, const SegmentIds& ids) {
  constexpr int64_t kPlausible = 1 << 20;
  if (ids.rows == 0) return 0;
  const int64_t last = ids[ids.rows - 1];
  // Name a bad id before its segments are allocated.
  if (last < 0 || last - kPlausible > ids.rows) check_sorted(op, ids);
  if (last == INT64_MAX) fail(op, ": segment_ids ends with ", last, ", which is too large");
  return last + 1;
}

void write_sorted_ends(const SegmentCall& call, int64_t* ends) {
  const std::optional<Groups> groups = group_if_sorted(call.ids);
  if (!groups || groups->offsets[0] != 0) {
    check_sorted(call.op, call.ids);
    check_ids(call);
  }
  std::copy_n(groups.value().offsets.get() + 1, call.ids.num_segments, ends);
}

void write_grouping(const SegmentCall& call, int64_t* order, int64_t* ends) {
  const SegmentIds& ids = call.ids;
  int64_t kept = 0;
  if (ids.num_segments == 0) {
    check_ids(call);
  } else {
    const Groups groups = group_by_sorting(call);
    kept = groups.offsets[ids.num_segments];
    std::copy_n(groups.offsets.get() + 1, ids.num_segments, ends);
    std::copy_n(groups.order.get(), kept, order);
  }
  for (int64_t row = 0; row < ids.rows && kept < ids.rows; ++row) {
    if (ids[row] < 0) order[kept++] = row;
  }
}

Groups groups_of(const SegmentCall& call) {
  std::optional<Groups> groups = group_without_sorting(call);
  return groups ? std::move(*groups) : group_by_sorting(call);
}

Groups gathered_groups(const SegmentCall& call) {
  std::optional<Groups> groups = group_without_sorting(call);
  if (!groups) return group_by_sorting(call, &call.gather.indices);
  groups->order = gathered_rows(call, *groups);
  return std::move(*groups);
}

Scratch<uint32_t> gathered_rows(const SegmentCall& call, const Groups& groups) {
  const int64_t count = groups.offsets[call.ids.num_segments];
  Scratch<uint32_t> rows(count);
  if (!narrow_indices(call.gather.indices, groups.order.get(), count, rows.get())) {
    check_ids(call);
    fail(call.op, ": order and ends do not belong to these segment_ids");
  }
  return rows;
}

Scratch<uint32_t> gathered_rows(const SegmentCall& call) {
  if (call.grouping.ends) read_grouping(call);  // so that errors do not depend on the walk
  Scratch<uint32_t> rows(call.ids.rows);
  if (!narrow_indices(call.gather.indices, nullptr, call.ids.rows, rows.get())) check_ids(call);
  return rows;
}

}  // namespace tfops::cpu
