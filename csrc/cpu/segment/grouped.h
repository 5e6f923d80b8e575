// The grouped walk of plan.h.
#pragma once

#include "cpu/segment/plan.h"
#include "cpu/segment/terms.h"
#include "cpu/uncached.h"

namespace tfops::cpu::TFOPS_ISA {

// A run of this many rows is reduced in registers and then merged into the segment's totals. That
// keeps long sums accurate, and keeps the run's pages mapped from one tile of columns to the next.
constexpr int64_t kRunRows = 256;
constexpr int64_t kSegmentsAhead = 4;

// Cuts a row into the fewest tiles of up to kVectors vectors. They are nearly equal, so each has at
// least half that many.
template <int kLanes, int kVectors>
struct Tiles {
  int64_t count, vectors, first_larger;

  explicit Tiles(int64_t width) : count(ceil_div(width, kLanes * kVectors)) {
    const int64_t total = ceil_div(width, kLanes);
    vectors = total / count;
    first_larger = count - total % count;
  }

  TFOPS_INLINE int64_t size(int64_t tile) const {
    return (vectors + (tile >= first_larger)) * kLanes;
  }
};

// Reduces a span, a tile at a time. Half of a tile's vectors count from its start and half from its
// end, so they all have constant offsets, and overlap in the middle if the tile is not full.
template <class Reducer, class Shape, int kVectors, class RowTerms,
          class Value = typename Reducer::Value>
[[gnu::noinline]] void reduce_span(const GroupedPlan& plan, const Span span,
                                   const RowTerms& shared_terms, int64_t width, Value* totals,
                                   int64_t totals_stride) {
  constexpr int kLanes = Shape::kLanes, kFront = (kVectors + 1) / 2;
  const RowTerms terms = shared_terms;
  width = Shape::known(width);
  const int64_t* offsets = plan.groups.offsets.get();
  const uint32_t* order = RowTerms::kGathers ? nullptr : plan.groups.order.get();
  const int64_t last_position = plan.spans.back().positions.end - 1;
  const bool prefetches =
      plan.reads_far && (kLanes == kMaxLanes<Value> || RowTerms::kGathers || order);
  const auto row_at = [order](int64_t position) TFOPS_INLINE_LAMBDA -> int64_t {
    return order ? order[position] : position;
  };

  const Tiles<kLanes, kVectors> tiles(width);
  // Only whole cache lines may go past the cache, each of them once.
  const bool uncached =
      span.bypasses_cache && width == tiles.count * kVectors * kLanes &&
      (reinterpret_cast<uintptr_t>(totals) | totals_stride * sizeof(Value)) % kCacheLine == 0;

  const auto reduce_tile = [&](int64_t segment, Range run, Range tile,
                               bool merge) TFOPS_INLINE_LAMBDA {
    const auto column = [&](int v) TFOPS_INLINE_LAMBDA {
      return v < kFront ? tile.begin + v * kLanes : tile.end - (kVectors - v) * kLanes;
    };
    Vector<Value, kLanes> partial[kVectors];
    TFOPS_UNROLL for (int v = 0; v < kVectors; ++v) partial[v] = splat<kLanes>(Reducer::identity());
    for (int64_t position = run.begin; position < run.end; ++position) {
      if (prefetches) {
        const int64_t ahead = row_at(std::min(position + kRowsAhead<Shape>, last_position));
        terms.template prefetch<Index::kRow>(ahead, tile.begin,
                                             UpToTwice<kFront * kLanes>{tile.size()});
      }
      const auto term = terms.template of_row<Value, kLanes>(row_at(position), segment);
      if constexpr (Shape::kVectors == 0) {
        // Or GCC computes each column before the loop, and has no registers to keep them in.
        asm("" : "+r"(tile.begin), "+r"(tile.end) : "r"(position));
      }
      TFOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        partial[v] = Reducer::combine(partial[v], term(column(v)));
      }
    }
    if (merge) [[unlikely]] {
      TFOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        partial[v] = Reducer::combine(load<Value, kLanes>(totals + column(v)), partial[v]);
      }
    }
    if constexpr (kCanStoreUncached<Vector<Value, kLanes>> && kVectors >= 4 && !kIsInteger<Value>) {
      if (uncached && run.size() < kRunRows) {
        TFOPS_UNROLL for (int v = 0; v < kVectors; ++v)
            store_uncached(totals + column(v), partial[v]);
        return;
      }
    }
    TFOPS_UNROLL for (int v = 0; v < kVectors; ++v) store<kLanes>(totals + column(v), partial[v]);
  };

  for (int64_t segment = span.segments.begin; segment < span.segments.end; ++segment) {
    const int64_t begin = std::max(offsets[segment], span.positions.begin);
    const int64_t end = std::min(offsets[segment + 1], span.positions.end);
    // Rows at random keep the processor too busy to fetch these in time by itself.
    if (Shape::kVectors == 0 && !uncached && width <= kLanes * kVectors) {
      prefetch<Value>(
          reinterpret_cast<uintptr_t>(totals) + kSegmentsAhead * totals_stride * sizeof(Value),
          width);
    }
    prefetch_ahead(offsets, segment);
    if (order) prefetch_ahead(order, end);
    if constexpr (RowTerms::kGathers) terms.prefetch_positions(end);

    Range run{begin, begin};
    do {
      run = {run.end, std::min(run.end + kRunRows, end)};
      Range tile{0, width};
      int64_t index = 0;
      do {
        if constexpr (Shape::kVectors == 0)
          tile.end = std::min(tile.begin + tiles.size(index++), width);
        reduce_tile(segment, run, tile, run.begin != begin);
        tile.begin = tile.end;
      } while (tile.begin < width);
    } while (run.end < end);
    totals += totals_stride;
  }
  if (uncached) finish_uncached_stores();
}

// Reduces `width` columns of a span. Terms that need whole vectors are built for no other shape.
template <class Reducer, bool kWholeVectors = false, class RowTerms, class Value>
void reduce_columns(const GroupedPlan& plan, Span span, const RowTerms& terms, int64_t width,
                    Value* totals, int64_t totals_stride) {
  visit_tuned_shape<Value>(width, [&]<class Shape>(Shape) {
    const auto reduce = [&]<int kVectors>() {
      if constexpr (!kWholeVectors || Shape::kLanes == kMaxLanes<Value>) {
        reduce_span<Reducer, Shape, kVectors>(plan, span, terms, width, totals, totals_stride);
      }
    };
    if constexpr (Shape::kVectors != 0) {
      reduce.template operator()<Shape::kVectors>();
    } else {
      if constexpr (std::is_floating_point_v<Value>) {
        // Going over a row again costs about as much as four more vectors.
        const auto cost = [width](int vectors) {
          return ceil_div(width, Shape::kLanes * vectors) * (vectors + 4);
        };
        if constexpr (std::is_same_v<Value, float> && RowTerms::kTables == 1) {
          if (cost(12) < cost(8)) return reduce.template operator()<12>();
        }
        if (width > 4 * Shape::kLanes) return reduce.template operator()<8>();
      }
      reduce.template operator()<4>();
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
    Span span = plan.spans[index];
    if (span.piece >= 0) return reduce(span, &pieces[span.piece * width]);
    Value* totals =
        sink.table ? sink.table + span.segments.begin * width : &buffers[worker * buffer_size];
    span.bypasses_cache = plan.evicts_output && sink.table && !sink.finish;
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
