// Argmax and argmin: finds each segment's extremum, and then the lowest row that holds it. Rows are
// unsigned, so a segment with none keeps the identity of their minimum, which reads as -1.
#include "cpu/segment/formula.h"
#include "cpu/segment/grouping.h"
#include "cpu/segment/kernels.h"
#include "cpu/segment/reduce_rows.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

using FirstRow = Min<uint64_t>;

// Where any element is NaN, so is the extremum.
template <class T, int kLanes, class Scale = Unchanged>
TFOPS_INLINE void mark(uint64_t* firsts, uint64_t row, const T* values, const T* best,
                       int64_t width, Scale scale = {}) {
  using Rows = Vector<uint64_t, kLanes>;
  for (int64_t next = 0; next < width; next += kLanes) {
    const int64_t column = std::min(next, width - kLanes);
    const auto x = scale(load<Accumulator<T>, kLanes>(values + column));
    const auto wins = (x == load<Accumulator<T>, kLanes>(best + column)) | (x != x);
    Rows candidates;
    if constexpr (kLanes == 1) {
      candidates = row | (uint64_t(wins) - 1);
    } else {
      candidates = row | ~__builtin_convertvector(wins, Rows);
    }
    store<kLanes>(firsts + column,
                  FirstRow::combine(load<uint64_t, kLanes>(firsts + column), candidates));
  }
}

template <class T>
struct Marker {
  ByRow<T> values;
  BySegment<T> best;
  int64_t width;

  TFOPS_INLINE void operator()(uint64_t* firsts, int64_t row, int64_t segment) const {
    constexpr int kLanes = kMaxLanes<uint64_t>;
    const T *x = values.at(row, segment), *target = best.at(row, segment);
    width >= kLanes ? mark<T, kLanes>(firsts, row, x, target, width)
                    : mark<T, 1>(firsts, row, x, target, width);
  }
};

template <class T>
void find_rows(const GroupedPlan& plan, const SegmentCall& call, const Marker<T>& shared_marker) {
  const int64_t last = plan.spans.back().positions.end - 1;
  reduce_spans<FirstRow>(
      plan, call.width, into_output<uint64_t>(call), [&](Span span, uint64_t* firsts) {
        const Marker<T> marker = shared_marker;
        const int64_t* offsets = plan.groups.offsets.get();
        const uint32_t* order = plan.groups.order.get();
        std::fill_n(firsts, span.segments.size() * marker.width, FirstRow::identity());
        for (int64_t segment = span.segments.begin; segment < span.segments.end; ++segment) {
          const int64_t end = std::min(offsets[segment + 1], span.positions.end);
          for (int64_t at = std::max(offsets[segment], span.positions.begin); at < end; ++at) {
            if (order)
              marker.values.template prefetch_if<Index::kRow>(order[std::min(at + 16, last)], 0,
                                                              marker.width);
            marker(firsts, order ? order[at] : at, segment);
          }
          firsts += marker.width;
        }
      });
}

// The first reduction has checked the ids.
template <class T>
void find_rows(const ScatterPlan& plan, const SegmentCall& call, const Marker<T>& shared_marker) {
  scatter_blocks<FirstRow>(
      plan, call, into_output<uint64_t>(call), [&](IdBatch batch, uint64_t* table) {
        const Marker<T> marker = shared_marker;
        const uint64_t num_segments = call.ids.num_segments;
        for (int64_t index = 0; index < batch.count; ++index) {
          const uint64_t ahead = batch.segments[std::min(index + 16, batch.count - 1)];
          marker.best.template prefetch_if<Index::kSegment>(ahead, 0, marker.width);
          BySegment<uint64_t>(table, marker.width)
              .prefetch_if<Index::kSegment>(ahead, 0, marker.width);
          const uint64_t segment = batch.segments[index];
          if (segment >= num_segments) continue;
          marker(table + segment * marker.width,
                 batch.rows ? batch.rows[index] : batch.first_row + index, segment);
        }
        return true;
      });
}

// Here the caller has found the extrema, and the winners are positions in the ids.
template <class T>
void find_edges(const SegmentCall& call) {
  constexpr int kLanes = kMaxLanes<uint64_t>;
  const GroupedPlan plan = plan_grouped(groups_of(call), call, call.width * sizeof(uint64_t));
  const int64_t* offsets = plan.groups.offsets.get();
  const uint32_t* order = plan.groups.order.get();
  const auto rows = call.gather.is_used ? gathered_rows(call, plan.groups) : Scratch<uint32_t>();
  const auto edge_at = [=](int64_t at) { return order ? order[at] : at; };
  const auto row_at = [&](int64_t at) { return rows.get() ? rows[at] : edge_at(at); };
  const ByRow<T> values(call.values);
  const BySegment<T> best(call.result);
  const int64_t width = call.width, heads = call.gather.heads, head_width = call.head_width();
  const T* weights = static_cast<const T*>(call.gather.weights);

  const auto mark_edge = [&](uint64_t* firsts, int64_t at, int64_t segment) {
    const int64_t edge = edge_at(at);
    const T *x = values.at(row_at(at), segment), *target = best.at(0, segment);
    const auto mark_columns = [&](int64_t first, int64_t count, auto scale) {
      count >= kLanes
          ? mark<T, kLanes>(firsts + first, edge, x + first, target + first, count, scale)
          : mark<T, 1>(firsts + first, edge, x + first, target + first, count, scale);
    };
    if (!weights) return mark_columns(0, width, Unchanged{});
    if constexpr (std::is_floating_point_v<T>) {
      for (int64_t head = 0; head < heads; ++head) {
        mark_columns(head * head_width, head_width,
                     [weight = weights[edge * heads + head]](auto x) { return weight * x; });
      }
    }
  };
  const auto find = [&](Span span, uint64_t* firsts) {
    std::fill_n(firsts, span.segments.size() * width, FirstRow::identity());
    for (int64_t segment = span.segments.begin; segment < span.segments.end; ++segment) {
      const int64_t end = std::min(offsets[segment + 1], span.positions.end);
      for (int64_t at = std::max(offsets[segment], span.positions.begin); at < end; ++at) {
        const int64_t ahead = row_at(std::min(at + 8, span.positions.end - 1));
        values.template prefetch_if<Index::kRow>(ahead, 0, width);
        mark_edge(firsts, at, segment);
      }
      firsts += width;
    }
  };
  reduce_spans<FirstRow>(plan, width, into_output<uint64_t>(call), find);
}

}  // namespace

void segment_gather_winners(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsComplex<T>) find_edges<Wrapping<T>>(call);
  });
}

void segment_winners(SegmentCall call) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsComplex<T>) {
      const Plan plan = plan_reduction(call, sizeof(uint64_t));
      const Scratch<T> best(call.ids.num_segments * call.width);
      SegmentCall extremum = call;
      extremum.out = best.get();
      segment_reduce_by(plan, extremum);
      using Bits = Wrapping<T>;  // equality ignores the sign
      const Marker<Bits> marker{ByRow<Bits>(call.values),
                                BySegment<Bits>(Matrix{best.get(), call.width}), call.width};
      std::visit([&](const auto& walk) { find_rows(walk, call, marker); }, plan);
    }
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
