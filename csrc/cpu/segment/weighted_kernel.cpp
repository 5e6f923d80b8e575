// Gathers with weights or a gate, and the sums that scatter. Their terms are indexed by a position,
// in the groups or else in the ids, and find their own rows.
#include <utility>

#include "cpu/segment/grouping.h"
#include "cpu/segment/kernels.h"
#include "cpu/segment/reduce_rows.h"
#include "cpu/segment/weights.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

// What each position stands for.
struct Positions {
  const uint32_t* rows;   // of the table
  const uint32_t* edges;  // rows of the weights; null if that is the position itself

  TFOPS_INLINE int64_t edge(int64_t position) const { return edges ? edges[position] : position; }
};

// The columns of one head, times its weight.
template <class T>
struct OneHead {
  static constexpr bool kGathers = true;
  static constexpr int kTables = 1;
  Positions positions;
  ByRow<T> values;
  HeadWeights<Accumulator<T>> weights;

  OneHead(const SegmentCall& call, Positions positions, int64_t head)
      : positions(positions),
        values(head_of<T>(call, call.values, head)),
        weights(call, call.gather.weights, head) {}

  template <class Value, int kLanes>
  TFOPS_INLINE auto of_row(int64_t position, int64_t) const {
    return [row = values.at(positions.rows[position], 0),
            weight = *weights.at(positions.edge(position))](int64_t column)
               TFOPS_INLINE_LAMBDA { return weight * load<Value, kLanes>(row + column); };
  }

  template <Index kIndex>
  TFOPS_INLINE void prefetch(uint64_t position, int64_t column, auto count) const {
    values.template prefetch_if<kIndex>(positions.rows[position], column, count);
    if (positions.edges) __builtin_prefetch(weights.at(positions.edges[position]));
  }

  TFOPS_INLINE void prefetch_positions(int64_t position) const {
    prefetch_ahead(positions.rows, position);
    if (!positions.edges) prefetch_ahead(weights.at(position), 0);
  }
};

// Every head at once. Each vector must lie within one head, or have a head in each lane.
template <class T>
struct AllHeads : OneHead<T> {
  static constexpr int kTables = 2;
  const uint32_t* head_of_column;  // null with a head in each lane

  template <class Value, int kLanes>
  TFOPS_INLINE auto of_row(int64_t position, int64_t) const {
    return [row = this->values.at(this->positions.rows[position], 0),
            weights = this->weights.at(this->positions.edge(position)),
            heads = head_of_column](int64_t column) TFOPS_INLINE_LAMBDA {
      return (heads ? splat<kLanes>(weights[heads[column]])
                    : load<Value, kLanes>(weights + column)) *
             load<Value, kLanes>(row + column);
    };
  }
};

template <class T>
struct OneGatedHead : OneHead<T> {
  static constexpr int kTables = 3;
  Gate<T> gate;

  OneGatedHead(const SegmentCall& call, Positions positions, int64_t head)
      : OneHead<T>(call, positions, head), gate(call, head) {}

  template <class Value, int kLanes>
  TFOPS_INLINE auto of_row(int64_t position, int64_t segment) const {
    const Positions& at = this->positions;
    return [term = OneHead<T>::template of_row<Value, kLanes>(position, segment),
            open = gate.at(at.edge(position), at.rows[position], segment)](int64_t column)
               TFOPS_INLINE_LAMBDA { return open.template keep<kLanes>(term(column), column); };
  }

  template <Index kIndex>
  TFOPS_INLINE void prefetch(uint64_t position, int64_t column, auto count) const {
    OneHead<T>::template prefetch<kIndex>(position, column, count);
    gate.by_index.template prefetch_if<kIndex>(this->positions.rows[position], column, count);
  }
};

template <class Value>
Scratch<Value> in_order(const Value* weights, const uint32_t* edges, int64_t count) {
  Scratch<Value> ordered(count);
  run_ranges(count, kCacheLine, [=, out = ordered.get()](Range positions) {
    for (int64_t at = positions.begin; at < positions.end; ++at)
      out[at] = read_in_order(weights, 1, edges, at, count);
  });
  return ordered;
}

template <class Reducer, class T, class Head, class Value = typename Reducer::Value>
void reduce_heads(SegmentCall call) {
  if constexpr (std::is_same_v<Reducer, Sum<Value>> && std::is_same_v<Head, OneHead<T>>) {
    if (scatters_gather(call, sizeof(Value))) {
      const Scratch<uint32_t> rows = gathered_rows(call);
      return reduce_rows<Reducer>(plan_scatter(call.ids, call.whole_width * sizeof(Value)), call,
                                  Head(call, {rows.get(), nullptr}, 0), into_output<T>(call));
    }
  }
  Groups groups = groups_of(call);
  const Scratch<uint32_t> rows = gathered_rows(call, groups);
  Scratch<uint32_t> edges = std::exchange(groups.order, {});
  // Many single weights are put in order first, while the table is not yet pushing them out of
  // cache.
  Scratch<Value> ordered[3];
  if (edges.get() && call.gather.heads == 1 && call.ids.rows > kCachedIds) {
    Scratch<Value>* copy = ordered;
    for (Weights* weights :
         {&call.gather.weights, &call.gather.index_weights, &call.gather.id_weights}) {
      if (!*weights) continue;
      *copy = in_order(static_cast<const Value*>(*weights), edges.get(),
                       groups.offsets[call.ids.num_segments]);
      *weights = (copy++)->get();
    }
    edges = {};
  }
  const Positions positions{rows.get(), edges.get()};
  const int64_t width = call.width, heads = call.gather.heads, head_width = call.head_width();
  const GroupedPlan plan = plan_grouped(std::move(groups), call, width * sizeof(Value));
  Adjust<Value> fill;
  if (call.empty_value) {
    fill = [&](Range segments, Value* totals) {
      fill_empty_segments<T>(call, Counts(plan.groups), segments, totals);
    };
  }
  const Sink<Value> sink = into_output<T>(call, fill);

  if constexpr (std::is_same_v<Reducer, Sum<Value>> && std::is_same_v<Head, OneHead<T>>) {
    constexpr int kLanes = kMaxLanes<Value>;
    if (heads > 1 && (head_width == 1 ? width >= kLanes : head_width % kLanes == 0)) {
      const Scratch<uint32_t> head_of_column(head_width == 1 ? 0 : width);
      for (int64_t column = 0; head_width > 1 && column < width; ++column)
        head_of_column[column] = column / head_width;
      const AllHeads<T> terms{Head(call, positions, 0), head_of_column.get()};
      return reduce_spans<Reducer>(plan, width, sink, [&](Span span, Value* totals) {
        reduce_columns<Reducer, true>(plan, span, terms, width, totals, width);
      });
    }
  }
  // A span's rows stay in cache from one head to the next.
  reduce_spans<Reducer>(plan, width, sink, [&](Span span, Value* totals) {
    for (int64_t head = 0; head < heads; ++head) {
      reduce_columns<Reducer>(plan, span, Head(call, positions, head), head_width,
                              totals + head * head_width, width);
    }
  });
}

}  // namespace

void segment_weighted_reduce(SegmentCall call) {
  if (call.gather.has_gate) {
    return visit_wide_float(call,
                            [&]<class T>() { reduce_heads<Sum<T>, T, OneGatedHead<T>>(call); });
  }
  visit_weighted_reducer(
      call, [&]<class Reducer, class T>() { reduce_heads<Reducer, T, OneHead<T>>(call); });
}

}  // namespace tfops::cpu::TFOPS_ISA
