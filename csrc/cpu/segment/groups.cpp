#include "cpu/segment/groups.h"

#include <atomic>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/segment/deal.h"
#include "cpu/segment/ids.h"

namespace tfops::cpu {
namespace {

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

// Buckets of 2^shift neighbouring segments. The last, `dropped`, takes every other id.
struct Buckets {
  uint64_t dropped;
  int shift;

  // Adds to the buckets' sizes. Returns whether every id was below num_segments.
  template <class Cursor>
  bool count(const SegmentIds& ids, Range rows, Cursor* sizes) const {
    const int64_t limit = ids.num_segments;
    bool in_range = true;
    for (IdReader reader(ids, rows); !reader.done();) {
      const IdBatch batch = reader.next();
      const auto bucket = [&, self = *this](int64_t index) {
        if (batch.segments[index] >= limit) [[unlikely]]
          in_range = false;
        return self.of(batch.segments[index]);
      };
      deal(batch.count, sizes, bucket, [](int64_t, uint64_t) {});
    }
    return in_range;
  }

  // Calls put(slot, id, label) for each row, with its index as the label if there are `indices`.
  // Returns whether those of the kept rows were all inside the table.
  template <class Cursor, class Put>
  bool fill(const SegmentIds& ids, const SegmentIds* indices, Range rows, Cursor* cursors,
            const Put put) const {
    bool in_range = true;
    for (IdReader reader(ids, rows); !reader.done();) {
      const IdBatch batch = reader.next();
      const auto bucket = [batch, self = *this](int64_t at) { return self.of(batch.segments[at]); };
      const auto with_indices = [&](const auto* data) {
        const int64_t stride = indices->stride;
        const uint64_t limit = indices->num_segments;
        data += batch.first_row * stride;
        deal(batch.count, cursors, bucket, [=, &in_range](int64_t at, uint64_t slot) {
          const uint64_t index = data[at * stride];
          if (index >= limit) [[unlikely]]
            in_range &= batch.segments[at] < 0;
          put(slot, batch.segments[at], index);
        });
      };
      if (!indices) {
        deal(batch.count, cursors, bucket, [=](int64_t at, uint64_t slot) {
          put(slot, batch.segments[at], batch.first_row + at);
        });
      } else if (indices->is_int64) {
        with_indices(static_cast<const int64_t*>(indices->data));
      } else {
        with_indices(static_cast<const int32_t*>(indices->data));
      }
    }
    return in_range;
  }

  uint64_t of(uint64_t id) const { return std::min(id >> shift, dropped); }
};

// While everything fits in cache, each segment can be a bucket.
Groups sort_directly(const SegmentCall& call, const SegmentIds* indices) {
  const int64_t rows = call.ids.rows, segments = call.ids.num_segments;
  const Buckets buckets{uint64_t(segments), 0};
  Groups groups{Scratch<int64_t>(segments + 2), Scratch<uint32_t>(rows)};
  std::fill_n(groups.offsets.get(), segments + 2, 0);
  int64_t* cursors = groups.offsets.get() + 1;  // each stops where the next segment starts
  if (!buckets.count(call.ids, {0, rows}, cursors)) check_ids(call);
  std::exclusive_scan(cursors, cursors + segments + 1, cursors, int64_t{0});
  const auto put = [order = groups.order.get()](uint64_t slot, int64_t, uint32_t label) {
    order[slot] = label;
  };
  if (!buckets.fill(call.ids, indices, {0, rows}, cursors, put)) check_ids(call);
  return groups;
}

struct Entry {
  uint32_t label, segment;
};

// Sorts one bucket, whose entries fill `positions`, and writes where its segments end.
void sort_bucket(const Entry* entries, Range positions, Range segments, const Groups& groups) {
  int64_t* cursors = groups.offsets.get() + 1;
  entries += positions.begin;
  const auto segment = [entries](int64_t at) { return entries[at].segment; };
  std::fill(cursors + segments.begin, cursors + segments.end, 0);
  deal(positions.size(), cursors, segment, [](int64_t, uint64_t) {});
  std::exclusive_scan(cursors + segments.begin, cursors + segments.end, cursors + segments.begin,
                      positions.begin);
  deal(positions.size(), cursors, segment,
       [=, order = groups.order.get()](int64_t at, uint64_t slot) {
         order[slot] = entries[at].label;
       });
}

// Rows are first dealt into buckets of neighbouring segments, and then one thread sorts each
// bucket. Both steps stay in cache, and threads never write to the same lines.
Groups sort_in_buckets(const SegmentCall& call, const SegmentIds* indices) {
  constexpr int kBucketBits = 7;
  constexpr int64_t kBuckets = (1 << kBucketBits) + 1;
  const SegmentIds ids = call.ids;
  const uint64_t last = ids.num_segments - 1;
  const int shift = std::max<int>(std::bit_width(last) - kBucketBits, 0);
  const Buckets buckets{(last >> shift) + 1, shift};
  const int64_t workers = workers_for(ids.rows * 64);
  std::vector<std::array<uint32_t, kBuckets>> cursors(workers);

  std::atomic<bool> is_bad = false;
  run_tasks(workers, workers, [&](int64_t worker) {
    std::array<uint32_t, kBuckets> sizes{};
    if (!buckets.count(ids, part_of(ids.rows, worker, workers), sizes.data())) is_bad = true;
    cursors[worker] = sizes;
  });
  if (is_bad) check_ids(call);

  std::array<int64_t, kBuckets> starts;
  uint32_t total = 0;
  for (int64_t bucket = 0; bucket < kBuckets; ++bucket) {
    starts[bucket] = total;
    for (auto& cursor : cursors) total += std::exchange(cursor[bucket], total);
  }

  const Scratch<Entry> entries(ids.rows);
  const auto put = [entries = entries.get()](uint64_t slot, uint32_t id, uint32_t label) {
    // There are more buckets than streams that the processor can follow.
    prefetch<Entry>(reinterpret_cast<uintptr_t>(entries + slot) + 2 * kCacheLine, 1);
    entries[slot] = {label, id};
  };
  run_tasks(workers, workers, [&](int64_t worker) {
    auto next = cursors[worker];
    if (!buckets.fill(ids, indices, part_of(ids.rows, worker, workers), next.data(), put)) {
      is_bad = true;
    }
  });
  if (is_bad) check_ids(call);

  Groups groups{Scratch<int64_t>(ids.num_segments + 1), Scratch<uint32_t>(ids.rows)};
  groups.offsets[0] = 0;
  run_tasks(buckets.dropped, workers, [&](int64_t bucket) {
    const Range owned{bucket << shift, std::min((bucket + 1) << shift, ids.num_segments)};
    sort_bucket(entries.get(), {starts[bucket], starts[bucket + 1]}, owned, groups);
  });
  return groups;
}

}  // namespace

bool looks_sorted(const SegmentIds& ids) {
  const int64_t step = ids.rows / 16 + 1;
  for (int64_t row = step; row < ids.rows; row += step) {
    if (ids[row] < ids[row - step]) return false;
  }
  return true;
}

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

Groups group_by_sorting(const SegmentCall& call, const SegmentIds* indices) {
  check_sortable(call.op, call.ids);
  return call.ids.rows <= kCachedIds ? sort_directly(call, indices)
                                     : sort_in_buckets(call, indices);
}

}  // namespace tfops::cpu
