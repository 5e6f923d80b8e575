// The scatter walk of plan.h.
#pragma once

#include <atomic>

#include "cpu/segment/plan.h"
#include "cpu/segment/terms.h"

namespace tfops::cpu::TFOPS_ISA {

// Returns whether every id was below num_segments.
template <class Reducer, class Shape, class RowTerms, class Value = typename Reducer::Value>
[[gnu::noinline]] bool scatter_batch(const IdBatch& ids, const RowTerms& shared_terms,
                                     uint64_t num_segments, int64_t width, Value* table) {
  constexpr int kLanes = Shape::kLanes;
  const IdBatch batch = ids;
  const RowTerms terms = shared_terms;
  width = Shape::known(width);
  bool in_range = true;
  const auto add = [&](int64_t row, int64_t segment) TFOPS_INLINE_LAMBDA {
    if (static_cast<uint64_t>(segment) >= num_segments) [[unlikely]] {
      in_range &= segment < 0;
      return;
    }
    Value* total = table + segment * width;
    const auto term = terms.template of_row<Value, kLanes>(row, segment);
    fill_row<Shape>(total, width, [&](int64_t column) TFOPS_INLINE_LAMBDA {
      return Reducer::combine(load<Value, kLanes>(total + column), term(column));
    });
  };
  const auto fetch_segment = [&](int64_t segment) TFOPS_INLINE_LAMBDA {
    BySegment<Value>(table, width).template prefetch_if<Index::kSegment>(segment, 0, width);
    terms.template prefetch<Index::kSegment>(segment, 0, width);
  };

  constexpr int64_t kAhead = kRowsAhead<Shape>;
  const bool table_is_far = num_segments * width * sizeof(Value) > kNearCacheBytes;
  int64_t index = 0;
  if (batch.rows) {
    for (; index < batch.count; ++index) {
      const int64_t ahead = std::min(index + kAhead, batch.count - 1);
      fetch_segment(batch.segments[ahead]);
      if (kLanes > 2) terms.template prefetch<Index::kRow>(batch.rows[ahead], 0, width);
      add(batch.rows[index], batch.segments[index]);
    }
    return in_range;
  }
  if constexpr (Shape::kVectors == 1) {
    // Single elements go by so fast that the loop itself and the stream of ids set the pace.
    constexpr int64_t kStep = kCacheLine / sizeof(int64_t), kStreamAhead = 256;
    for (; index < batch.count - kAhead - kStep; index += kStep) {
      prefetch<int64_t>(
          reinterpret_cast<uintptr_t>(batch.segments + index) + kStreamAhead * sizeof(int64_t), 1);
      if (!RowTerms::kGathers)
        terms.template prefetch<Index::kRow>(batch.first_row + index + 2 * kStreamAhead, 0, 1);
#pragma GCC unroll 2
      for (int64_t step = 0; step < kStep; ++step) {
        if (table_is_far) fetch_segment(batch.segments[index + step + kAhead]);
        add(batch.first_row + index + step, batch.segments[index + step]);
      }
    }
  } else if (table_is_far || Shape::kVectors == 0) {
    for (; index < batch.count - kAhead; ++index) {
      if (table_is_far) fetch_segment(batch.segments[index + kAhead]);
      if (kLanes > 4)
        terms.template prefetch<Index::kRow>(batch.first_row + index + kAhead, 0, width);
      add(batch.first_row + index, batch.segments[index]);
    }
  } else if constexpr (RowTerms::kTables == 1) {
    // Ids that are read before the stores need not wait for them.
    for (; index + 4 <= batch.count; index += 4) {
      int64_t segments[4];
      TFOPS_UNROLL for (int nth = 0; nth < 4; ++nth) segments[nth] = batch.segments[index + nth];
      TFOPS_UNROLL for (int nth = 0; nth < 4; ++nth)
          add(batch.first_row + index + nth, segments[nth]);
    }
  }
  for (; index < batch.count; ++index) add(batch.first_row + index, batch.segments[index]);
  return in_range;
}

// Everything around the inner loop, which is passed as a function so that this is compiled once
// per reducer.
template <class Reducer, class Value = typename Reducer::Value>
void scatter_blocks(const ScatterPlan& plan, const SegmentCall& call, const Sink<Value>& sink,
                    const std::function<bool(IdBatch, typename Reducer::Value*)>& scatter) {
  const SegmentIds& ids = call.ids;
  const int64_t width = call.width, owners = plan.owners.size();
  const int64_t block_rows = ceil_div(ids.rows, plan.blocks);
  const int64_t stretch = Reducer::kStalls ? plan.stretch : block_rows;

  // Tables are padded so that no two threads write to one pair of cache lines.
  const int64_t table_size = ceil_div(ids.num_segments * width, 128) * 128 + 128;
  const int64_t borrowed = sink.table ? 1 : 0;
  const Scratch<Value> tables((plan.blocks - borrowed) * table_size);
  const Scratch<Value> spares(block_rows > stretch ? plan.blocks * table_size : 0);
  const auto table_of = [&](int64_t block) {
    return block < borrowed ? sink.table : &tables[(block - borrowed) * table_size];
  };

  std::atomic<bool> too_large = false;
  run_tasks(plan.blocks * owners, plan.workers, [&](int64_t task) {
    const int64_t block = task / owners;
    const Range rows = part_of(ids.rows, block, plan.blocks), owned = plan.owners[task % owners];
    const int64_t first = owned.begin * width, count = owned.size() * width;
    int64_t row = rows.begin;
    do {
      Value* table = row == rows.begin ? table_of(block) : &spares[block * table_size];
      std::fill_n(table + first, count, Reducer::identity());
      const int64_t stop = std::min(row + stretch, rows.end);
      for (IdReader reader(ids, {row, stop}, owned); !reader.done();) {
        if (!scatter(reader.next(), table)) too_large = true;
      }
      if (row != rows.begin) merge_into<Reducer>(table_of(block) + first, table + first, count);
      row = stop;
    } while (row < rows.end);
  });
  if (too_large) check_ids(call);
  if (plan.blocks == 1 && !sink.finish) return;

  const int64_t step = ceil_div(4096, width);  // segments whose totals stay in the nearest cache
  run_ranges(ids.num_segments, plan.blocks * width * sizeof(Value), [&](Range mine) {
    for (int64_t segment = mine.begin; segment < mine.end; segment += step) {
      const Range segments{segment, std::min(segment + step, mine.end)};
      Value* totals = table_of(0) + segment * width;
      for (int64_t block = 1; block < plan.blocks; ++block) {
        merge_into<Reducer>(totals, table_of(block) + segment * width, segments.size() * width);
      }
      if (sink.finish) sink.finish(segments, totals);
    }
  });
}

template <class Reducer, class RowTerms, class Value = typename Reducer::Value>
void reduce_rows(const ScatterPlan& plan, const SegmentCall& call, const RowTerms& terms,
                 const Sink<Value>& sink) {
  scatter_blocks<Reducer>(plan, call, sink, [&](IdBatch batch, Value* table) {
    return visit_tuned_shape<Value>(call.width, [&]<class Shape>(Shape) {
      return scatter_batch<Reducer, Shape>(batch, terms, call.ids.num_segments, call.width, table);
    });
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
