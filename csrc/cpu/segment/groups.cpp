#include "cpu/segment/groups.h"

#include <atomic>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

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

// Writes the offsets of the segments in (after, last], which must all start within `rows`.
bool find_starts(const SegmentIds& ids, Range rows, int64_t after, int64_t last, int64_t* offsets) {
  // Each row marks the end of its segment, since a branch at each new segment would mispredict.
  std::fill(offsets + after + 1, offsets + last + 1, rows.begin);
  int64_t previous = after;
  for (IdReader reader(ids, rows); !reader.done();) {
    const IdBatch batch = reader.next();
    // A line of ids that is in order, and ends before `last`, needs no other test.
    constexpr int64_t kLine = kCacheLine / sizeof(int64_t);
    int64_t index = 0;
    for (; index + kLine <= batch.count; index += kLine) {
      prefetch<int64_t>(reinterpret_cast<uintptr_t>(batch.segments + index) + kBytesAhead, 1);
      int64_t line[kLine];
      bool is_plain = batch.segments[index + kLine - 1] < last;
#pragma GCC unroll 8
      for (int64_t nth = 0; nth < kLine; ++nth) {
        line[nth] = batch.segments[index + nth];
        is_plain = is_plain && line[nth] >= (nth == 0 ? previous : line[nth - 1]);
      }
      if (!is_plain) break;
#pragma GCC unroll 8
      for (int64_t nth = 0; nth < kLine; ++nth)
        offsets[line[nth] + 1] = batch.first_row + index + nth + 1;
      previous = line[kLine - 1];
    }
    for (; index < batch.count; ++index) {
      const int64_t id = batch.segments[index];
      if (id < previous || id > last) return false;
      if (id != last) offsets[id + 1] = batch.first_row + index + 1;
      previous = id;
    }
  }
  int64_t start = 0;  // an empty segment has no mark yet
  for (int64_t segment = after + 1; segment <= last; ++segment) {
    offsets[segment] = start = std::max(start, offsets[segment]);
  }
  return true;
}

struct Entry {
  uint32_t row;
  uint32_t segment;  // within its bucket
};

// Sorts one bucket, whose entries fill `positions`, and writes the offsets of its segments.
void sort_bucket(const Entry* entries, Range positions, Range segments, const Groups& groups) {
  int64_t* offsets = &groups.offsets[segments.begin];
  uint32_t* order = groups.order.get();
  std::fill_n(offsets, segments.size(), 0);
  for (int64_t at = positions.begin; at < positions.end; ++at) ++offsets[entries[at].segment];
  std::inclusive_scan(offsets, offsets + segments.size(), offsets, std::plus(), positions.begin);
  // Filling each segment from its end leaves its offset at its start.
  for (int64_t at = positions.end; at-- > positions.begin;) {
    order[--offsets[entries[at].segment]] = entries[at].row;
  }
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

// Rows are first dealt into buckets of neighbouring segments, and then one thread sorts each
// bucket. Both steps stay in cache, and threads never write to the same lines.
Groups group_by_sorting(const SegmentCall& call, const SegmentIds* indices) {
  constexpr int kBucketBits = 7;
  constexpr int64_t kBuckets = 1 << kBucketBits;
  const SegmentIds ids = call.ids;
  const uint64_t segments = ids.num_segments;
  const int shift = std::max<int>(std::bit_width(segments - 1) - kBucketBits, 0);
  const int64_t workers = workers_for(ids.rows * 64);
  std::vector<std::array<uint32_t, kBuckets>> cursors(workers);

  std::atomic<bool> too_large = false;
  run_tasks(workers, workers, [&](int64_t worker) {
    std::array<uint32_t, kBuckets> counts{};
    for_each_id(ids, part_of(ids.rows, worker, workers), [&, segments, shift](int64_t, int64_t id) {
      if (static_cast<uint64_t>(id) < segments) [[likely]] {
        ++counts[id >> shift];
      } else if (id >= 0) {
        too_large = true;
      }
    });
    cursors[worker] = counts;
  });
  if (too_large) check_ids(call);

  std::array<int64_t, kBuckets + 1> starts{};
  uint32_t total = 0;
  for (int64_t bucket = 0; bucket < kBuckets; ++bucket) {
    for (auto& cursor : cursors) total += std::exchange(cursor[bucket], total);
    starts[bucket + 1] = total;
  }

  const Scratch<Entry> entries(total);
  run_tasks(workers, workers, [&](int64_t worker) {
    auto next = cursors[worker];
    const int64_t mask = (int64_t{1} << shift) - 1;
    const auto deal = [&](const auto label) {
      for_each_id(ids, part_of(ids.rows, worker, workers),
                  [&next, shift, mask, label, entries = entries.get()](int64_t row, int64_t id) {
                    if (id < 0) return;
                    Entry* entry = entries + next[id >> shift]++;
                    // There are more buckets than streams that the processor can follow.
                    prefetch<Entry>(reinterpret_cast<uintptr_t>(entry) + 2 * kCacheLine, 1);
                    *entry = {label(row), uint32_t(id & mask)};
                  });
    };
    if (!indices) return deal([](int64_t row) -> uint32_t { return row; });
    deal([&too_large, table = *indices](int64_t row) -> uint32_t {
      const uint64_t index = table[row];
      if (index >= static_cast<uint64_t>(table.num_segments)) [[unlikely]]
        too_large = true;
      return index;
    });
  });
  if (too_large) check_ids(call);

  Groups groups{Scratch<int64_t>(segments + 1), Scratch<uint32_t>(total)};
  groups.offsets[segments] = total;
  const int64_t buckets = ((segments - 1) >> shift) + 1;
  run_tasks(buckets, workers, [&](int64_t bucket) {
    const Range owned{bucket << shift, std::min((bucket + 1) << shift, ids.num_segments)};
    sort_bucket(entries.get(), {starts[bucket], starts[bucket + 1]}, owned, groups);
  });
  return groups;
}

}  // namespace tfops::cpu
