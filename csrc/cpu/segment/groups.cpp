#include "cpu/segment/groups.h"

#include <atomic>
#include <utility>

#include "cpu/segment/ids.h"

namespace tfops::cpu {
namespace {

// A few spaced ids tell most unsorted inputs apart before any thread is woken.
bool looks_sorted(const SegmentIds& ids) {
  const int64_t step = ids.rows / 16 + 1;
  for (int64_t row = step; row < ids.rows; row += step) {
    if (ids[row] < ids[row - step]) return false;
  }
  return true;
}

// Writes the offsets of the segments in (after, last], which must start within `rows`.
bool find_starts(const SegmentIds& ids, Range rows, int64_t after, int64_t last, int64_t* offsets) {
  int64_t previous = after;
  for (IdReader reader(ids, rows); !reader.done();) {
    const IdBatch batch = reader.next();
    for (int64_t index = 0; index < batch.count; ++index) {
      const int64_t id = batch.segments[index];
      if (id == previous) [[likely]]
        continue;
      if (id < previous || id > last) return false;
      while (previous < id) offsets[++previous] = batch.first_row + index;
    }
  }
  return true;
}

}  // namespace

std::optional<Groups> group_if_sorted(const SegmentIds& ids) {
  if (!looks_sorted(ids)) return std::nullopt;
  const auto id_before = [&](int64_t row) { return row == 0 ? -1 : ids[row - 1]; };
  const int64_t workers = workers_for(ids.rows * sizeof(int64_t));
  // With the seams in order, the workers write disjoint offsets whatever lies between.
  for (int64_t worker = 0; worker < workers; ++worker) {
    const Range rows = part_of(ids.rows, worker, workers);
    if (id_before(rows.begin) > id_before(rows.end)) return std::nullopt;
  }
  const int64_t last = id_before(ids.rows);
  if (last >= ids.num_segments) return std::nullopt;

  Scratch<int64_t> offsets(ids.num_segments + 1);
  std::atomic<bool> sorted = true;
  run_tasks(workers, workers, [&](int64_t worker) {
    const Range rows = part_of(ids.rows, worker, workers);
    if (!find_starts(ids, rows, id_before(rows.begin), id_before(rows.end), offsets.get())) {
      sorted = false;
    }
  });
  if (!sorted) return std::nullopt;
  std::fill(&offsets[last + 1], &offsets[ids.num_segments] + 1, ids.rows);
  return Groups{std::move(offsets), {}};
}

Groups group_by_sorting(const SegmentCall& call) {
  const SegmentIds ids = call.ids;
  const uint64_t segments = ids.num_segments;
  // Each worker has a counter per segment, and adding those up is serial.
  const int64_t workers = std::min<int64_t>(workers_for(ids.rows * 16), 1 + ids.rows / segments);
  const Scratch<uint32_t> cursors(workers * segments);

  std::atomic<bool> too_large = false;
  run_tasks(workers, workers, [&](int64_t worker) {
    uint32_t* counts = &cursors[worker * segments];
    std::fill_n(counts, segments, 0);
    for_each_id(ids, part_of(ids.rows, worker, workers), [=, &too_large](int64_t, int64_t id) {
      if (static_cast<uint64_t>(id) < segments) [[likely]] {
        ++counts[id];
      } else if (id >= 0) {
        too_large.store(true, std::memory_order_relaxed);
      }
    });
  });
  if (too_large) check_ids(call);

  Groups groups{Scratch<int64_t>(segments + 1), Scratch<uint32_t>(ids.rows)};
  uint32_t position = 0;
  for (uint64_t segment = 0; segment < segments; ++segment) {
    groups.offsets[segment] = position;
    for (int64_t worker = 0; worker < workers; ++worker) {
      position += std::exchange(cursors[worker * segments + segment], position);
    }
  }
  groups.offsets[segments] = position;

  run_tasks(workers, workers, [&](int64_t worker) {
    uint32_t* next = &cursors[worker * segments];
    uint32_t* order = groups.order.get();
    for_each_id(ids, part_of(ids.rows, worker, workers), [=](int64_t row, int64_t id) {
      if (id >= 0) order[next[id]++] = row;
    });
  });
  return groups;
}

}  // namespace tfops::cpu
