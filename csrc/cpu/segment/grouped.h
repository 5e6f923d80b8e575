// The grouped walk of plan.h.
#pragma once

#include "cpu/segment/plan.h"
#include "cpu/segment/terms.h"

namespace tfops::cpu::TFOPS_ISA {

// A run of this many rows is reduced in registers and then merged into the segment's totals. That
// keeps long sums accurate, and keeps the run's pages mapped from one tile of columns to the next.
constexpr int64_t kRunRows = 256;

// Reduces a span in tiles of kVectors vectors. Vectors that would pass the end of a tile are moved
// back to overlap their neighbours.
template <class Reducer, class Shape, int kVectors, class RowTerms,
          class Value = typename Reducer::Value>
[[gnu::noinline]] void reduce_span(const Groups& groups, const Span span, int64_t last_position,
                                   const RowTerms& shared_terms, int64_t width, Value* totals,
                                   int64_t totals_stride) {
  constexpr int kLanes = Shape::kLanes;
  const RowTerms terms = shared_terms;
  width = Shape::known(width);
  const int64_t* offsets = groups.offsets.get();
  const uint32_t* order = groups.order.get();
  const auto row_at = [order](int64_t position) TFOPS_INLINE_LAMBDA -> int64_t {
    return order ? order[position] : position;
  };

  const auto reduce_tile = [&](int64_t segment, Range run, Range tile,
                               bool merge) TFOPS_INLINE_LAMBDA {
    int64_t columns[kVectors];
    Vector<Value, kLanes> partial[kVectors];
    TFOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = v == 0 ? tile.begin : std::min(tile.begin + v * kLanes, tile.end - kLanes);
      partial[v] = splat<kLanes>(Reducer::identity());
    }
    for (int64_t position = run.begin; position < run.end; ++position) {
      if (kLanes == kMaxLanes<Value> || RowTerms::kGathers || order) {
        const int64_t ahead = row_at(std::min(position + kRowsAhead<Shape>, last_position));
        terms.template prefetch<Index::kRow>(ahead, tile.begin, tile.size());
      }
      const auto term = terms.template of_row<Value, kLanes>(row_at(position), segment);
      TFOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        partial[v] = Reducer::combine(partial[v], term(columns[v]));
      }
    }
    if (merge) {
      TFOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        partial[v] = Reducer::combine(load<Value, kLanes>(totals + columns[v]), partial[v]);
      }
    }
    TFOPS_UNROLL for (int v = 0; v < kVectors; ++v) store<kLanes>(totals + columns[v], partial[v]);
  };

  for (int64_t segment = span.segments.begin; segment < span.segments.end; ++segment) {
    const int64_t begin = std::max(offsets[segment], span.positions.begin);
    const int64_t end = std::min(offsets[segment + 1], span.positions.end);
    Range run{begin, begin};
    do {
      run = {run.end, std::min(run.end + kRunRows, end)};
      Range tile{0, width};
      do {
        if constexpr (kVectors == 8) {
          // Tiles must not overlap, or a merge would count columns twice.
          const int64_t full = tile.begin + kLanes * kVectors;
          tile.end = full >= width ? width : std::min(full, width - kLanes);
        }
        reduce_tile(segment, run, tile, run.begin != begin);
        tile.begin = tile.end;
      } while (tile.begin < width);
    } while (run.end < end);
    totals += totals_stride;
  }
}

// Reduces `width` columns of a span. Terms that need whole vectors are built for no other shape.
template <class Reducer, bool kWholeVectors = false, class RowTerms, class Value>
void reduce_columns(const GroupedPlan& plan, Span span, const RowTerms& terms, int64_t width,
                    Value* totals, int64_t totals_stride) {
  const int64_t last_position = plan.spans.back().positions.end - 1;
  visit_row_shape<Value>(width, [&]<class Shape>(Shape) {
    const auto reduce = [&]<int kVectors>() {
      if constexpr (!kWholeVectors || Shape::kLanes == kMaxLanes<Value>) {
        reduce_span<Reducer, Shape, kVectors>(plan.groups, span, last_position, terms, width,
                                              totals, totals_stride);
      }
    };
    if constexpr (Shape::kVectors != 0) {
      reduce.template operator()<Shape::kVectors>();
    } else if (width <= 4 * Shape::kLanes) {
      reduce.template operator()<4>();
    } else {
      reduce.template operator()<8>();
    }
  });
}

// Everything around the inner loop, which is passed as a function so that this is compiled once
// per reducer.
template <class Reducer, class Value = typename Reducer::Value>
void reduce_spans(const GroupedPlan& plan, int64_t width, const Sink<Value>& sink,
                  const std::function<void(Span, typename Reducer::Value*)>& reduce) {
  const Scratch<Value> pieces(plan.pieces * width);
  const int64_t buffer_size = plan.max_span_segments * width;
  const Scratch<Value> buffers(sink.table ? 0 : plan.workers * buffer_size);

  run_tasks(plan.spans.size(), plan.workers, [&](int64_t index, int64_t worker) {
    const Span& span = plan.spans[index];
    if (span.piece >= 0) return reduce(span, &pieces[span.piece * width]);
    Value* totals =
        sink.table ? sink.table + span.segments.begin * width : &buffers[worker * buffer_size];
    reduce(span, totals);
    if (sink.finish) sink.finish(span.segments, totals);
  });

  const int64_t* offsets = plan.groups.offsets.get();
  Value* totals = nullptr;
  for (const Span& span : plan.spans) {
    if (span.piece < 0) continue;
    Value* piece = &pieces[span.piece * width];
    if (span.positions.begin == offsets[span.segments.begin]) {
      totals = sink.table ? sink.table + span.segments.begin * width : buffers.get();
      std::copy_n(piece, width, totals);
    } else {
      merge_into<Reducer>(totals, piece, width);
    }
    if (sink.finish && span.positions.end == offsets[span.segments.end]) {
      sink.finish(span.segments, totals);
    }
  }
}

template <class Reducer, class RowTerms, class Value = typename Reducer::Value>
void reduce_rows(const GroupedPlan& plan, const SegmentCall& call, const RowTerms& terms,
                 const Sink<Value>& sink) {
  reduce_spans<Reducer>(plan, call.width, sink, [&](Span span, Value* totals) {
    reduce_columns<Reducer>(plan, span, terms, call.width, totals, call.width);
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
