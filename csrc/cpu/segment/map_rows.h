// Writes any Terms out, a row for each id. Threads take ranges of rows.
#pragma once

#include <atomic>

#include "cpu/segment/plan.h"
#include "cpu/segment/terms.h"

namespace tfops::cpu::TFOPS_ISA {

// Returns whether every id was below num_segments.
template <class Shape, class RowTerms, class Out>
[[gnu::noinline]] bool map_batch(const IdBatch& ids, const RowTerms& shared_terms,
                                 uint64_t num_segments, int64_t width, Out* out) {
  using Value = Accumulator<Out>;
  constexpr int kLanes = Shape::kLanes;
  const IdBatch batch = ids;
  const RowTerms terms = shared_terms;
  width = Shape::known(width);
  bool in_range = true;
  const auto write = [&](int64_t index) TFOPS_INLINE_LAMBDA {
    const int64_t row = batch.first_row + index, segment = batch.segments[index];
    if (static_cast<uint64_t>(segment) < num_segments) [[likely]] {
      fill_row<Shape>(out + row * width, width, terms.template of_row<Value, kLanes>(row, segment));
    } else {
      in_range &= segment < 0;
      fill_row<Shape>(out + row * width, width,
                      [](int64_t) { return Vector<Value, Shape::kLanes>{}; });
    }
  };

  int64_t index = 0;
  if (num_segments * width * sizeof(Value) > kNearCacheBytes) {
    for (; index < batch.count - kRowsAhead<Shape>; ++index) {
      terms.template prefetch<Index::kSegment>(batch.segments[index + kRowsAhead<Shape>], 0, width);
      write(index);
    }
  }
  for (; index < batch.count; ++index) write(index);
  return in_range;
}

// Dropped rows become zeros. `finish`, if given, gets each stretch of the output while it is still
// in cache.
template <class Out, class RowTerms>
void map_rows(const SegmentCall& call, const RowTerms& terms,
              void (*finish)(Out*, int64_t count) = nullptr) {
  Out* const out = static_cast<Out*>(call.out);
  const int64_t step = finish ? std::max<int64_t>(4096 / call.width, 256) : call.ids.rows;
  std::atomic<bool> too_large = false;
  run_ranges(call.ids.rows, 2 * call.width * sizeof(Out) + sizeof(int64_t), [&](Range mine) {
    for (int64_t row = mine.begin; row < mine.end; row += step) {
      const Range rows{row, std::min(row + step, mine.end)};
      for (IdReader reader(call.ids, rows); !reader.done();) {
        visit_row_shape<Accumulator<Out>>(call.width, [&]<class Shape>(Shape) {
          if (!map_batch<Shape>(reader.next(), terms, call.ids.num_segments, call.width, out)) {
            too_large = true;
          }
        });
      }
      if (finish) finish(out + row * call.width, rows.size() * call.width);
    }
  });
  if (too_large) check_ids(call);
}

}  // namespace tfops::cpu::TFOPS_ISA
