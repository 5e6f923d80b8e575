// Writes any Terms out, a row for each id. Threads take ranges of rows.
#pragma once

#include <atomic>

#include "cpu/segment/terms.h"

namespace tfops::cpu::TFOPS_ISA {

// Returns whether every id was below num_segments.
template <int kLanes, class RowTerms, class Out>
[[gnu::noinline]] bool map_batch(const IdBatch batch, const RowTerms terms, uint64_t num_segments,
                                 int64_t width, Out* out) {
  using Value = Accumulator<Out>;
  width = known_width<Value, kLanes>(width);
  const bool table_is_far = num_segments * width * sizeof(Value) > kNearCacheBytes;
  bool in_range = true;
  for (int64_t index = 0; index < batch.count; ++index) {
    const int64_t row = batch.first_row + index, segment = batch.segments[index];
    if (table_is_far) {
      const int64_t ahead = std::min(index + kRowsAhead, batch.count - 1);
      terms.template prefetch<Index::kSegment>(batch.segments[ahead], 0, width);
    }
    if (static_cast<uint64_t>(segment) < num_segments) [[likely]] {
      fill_row<kLanes>(out + row * width, width,
                       terms.template of_row<Value, kLanes>(row, segment));
    } else {
      in_range &= segment < 0;
      fill_row<kLanes>(out + row * width, width, [](int64_t) { return Vector<Value, kLanes>{}; });
    }
  }
  return in_range;
}

// Dropped rows become zeros.
template <class Out, class RowTerms>
void map_rows(const SegmentCall& call, const RowTerms& terms) {
  std::atomic<bool> too_large = false;
  run_ranges(call.ids.rows, 2 * call.width * sizeof(Out) + sizeof(int64_t), [&](Range rows) {
    for (IdReader reader(call.ids, rows); !reader.done();) {
      visit_lanes<Accumulator<Out>>(call.width, [&]<int kLanes>() {
        if (!map_batch<kLanes>(reader.next(), terms, call.ids.num_segments, call.width,
                               static_cast<Out*>(call.out))) {
          too_large = true;
        }
      });
    }
  });
  if (too_large) check_ids(call);
}

}  // namespace tfops::cpu::TFOPS_ISA
