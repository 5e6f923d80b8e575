// Evaluates a formula for a batch of edges at a time, in a buffer that stays in the nearest cache.
// Each operand is one pass over the batch, so any formula runs on a few simple loops, and the loads
// of a pass overlap. Threads take ranges of edges, or the spans of plan.h's grouped walk.
#include "cpu/segment/formula.h"

#include <atomic>
#include <span>

#include "cpu/exp.h"
#include "cpu/segment/grouping.h"
#include "cpu/segment/reduce_rows.h"
#include "cpu/segment/sum_columns.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

constexpr int64_t kBatchBytes = 16 << 10, kChunkEdges = 1024, kAhead = 8;

// The rows that some edges read, by Side. A pass looks kAhead further, only to prefetch.
struct Chunk {
  uint32_t rows[3][kChunkEdges + kAhead] = {};
  int64_t count = 0;

  const uint32_t* of(Side side, int64_t first) const { return rows[int(side)] + first; }

  TFOPS_INLINE void add(uint32_t index, uint32_t id, uint32_t edge) {
    rows[int(Side::kIndex)][count] = index;
    rows[int(Side::kId)][count] = id;
    rows[int(Side::kEdge)][count++] = edge;
  }
};

constexpr auto kReplace = [](auto, auto x) TFOPS_INLINE_LAMBDA { return x; };
constexpr auto kAdd = [](auto value, auto x) TFOPS_INLINE_LAMBDA { return value + x; };

// Sets each element of the batch to combine(element, the operand's).
template <class Shape, bool kRepeats, bool kOneHead, class T, class Combine>
[[gnu::noinline]] void apply_to_heads(T* out, int64_t count, const HeadShape shape,
                                      const FormulaOperand operand, const uint32_t* rows,
                                      int64_t fetched, Combine combine) {
  constexpr int kLanes = Shape::kLanes;
  const int64_t width = Shape::known(shape.width), heads = kOneHead ? 1 : shape.heads;
  const T* const data = static_cast<const T*>(operand.data);
  for (int64_t edge = 0; edge < count; ++edge) {
    if (fetched > 0) {
      prefetch<T>(uintptr_t(data) + rows[edge + kAhead] * operand.row_stride * sizeof(T), fetched);
    }
    const T* in = data + rows[edge] * operand.row_stride;
    for (int64_t head = 0; head < heads; ++head, in += operand.head_stride, out += width) {
      const auto repeated = splat<kLanes>(kRepeats ? *in : T{});
      fill_row<Shape>(out, width, [=](int64_t column) TFOPS_INLINE_LAMBDA {
        return combine(load<T, kLanes>(out + column),
                       kRepeats ? repeated : load<T, kLanes>(in + column));
      });
    }
  }
}

template <class T, class Combine>
void apply(T* batch, int64_t count, HeadShape shape, FormulaOperand operand, const uint32_t* rows,
           bool prefetches, Combine combine) {
  const int64_t extent =
      (shape.heads - 1) * operand.head_stride + (operand.repeats ? 1 : shape.width);
  const int64_t fetched = prefetches ? std::min(extent, shape.size()) : 0;
  // Where it can, the whole row counts as one head.
  if (shape.width == 1 && operand.head_stride == 1) operand.repeats = false;
  if (operand.head_stride == (operand.repeats ? 0 : shape.width)) shape = {1, shape.size()};
  visit_row_shape<T>(shape.width, [&]<class Shape>(Shape) {
    const auto loop = operand.repeats    ? apply_to_heads<Shape, true, false, T, Combine>
                      : shape.heads == 1 ? apply_to_heads<Shape, false, true, T, Combine>
                                         : apply_to_heads<Shape, false, false, T, Combine>;
    loop(batch, count, shape, operand, rows, fetched, combine);
  });
}

template <class T>
void apply_function(T* values, int64_t count, Function function, T slope) {
  const auto exp = [](auto x) TFOPS_INLINE_LAMBDA { return exp_of_nonpositive<T>(x); };
  visit_function(function, slope, exp, [=](auto of) { transform(values, count, of, values); });
}

// Sums each row of the batch from `shape` down to `result`, in place.
template <class T>
void fold(T* batch, int64_t count, HeadShape shape, HeadShape result) {
  if (result.width < shape.width) {
    for (int64_t head = 0; head < count * shape.heads; ++head) {
      const T* in = batch + head * shape.width;
      batch[head] = sum_columns<T>(shape.width, [=]<int kLanes>(int64_t at) TFOPS_INLINE_LAMBDA {
        return load<T, kLanes>(in + at);
      });
    }
  }
  if (result.heads == shape.heads) return;
  visit_row_shape<T>(result.width, [&]<class Shape>(Shape) {
    const int64_t width = Shape::known(result.width);
    for (int64_t edge = 0; edge < count; ++edge) {
      const T* in = batch + edge * shape.heads * width;
      fill_row<Shape>(batch + edge * width, width, [=](int64_t column) TFOPS_INLINE_LAMBDA {
        auto total = load<T, Shape::kLanes>(in + column);
        for (int64_t head = 1; head < shape.heads; ++head) {
          total += load<T, Shape::kLanes>(in + head * width + column);
        }
        return total;
      });
    }
  });
}

// Sets out[rows[edge] - first_row] to combine(itself, the edge's row of the batch).
template <class T, class Combine>
[[gnu::noinline]] void emit(const T* batch, int64_t count, int64_t width, const uint32_t* rows,
                            int64_t first_row, T* out, Combine combine) {
  visit_row_shape<T>(width, [=]<class Shape>(Shape) {
    const int64_t size = Shape::known(width);
    for (int64_t edge = 0; edge < count; ++edge) {
      T* row = out + (rows[edge] - first_row) * size;
      fill_row<Shape>(row, size, [=](int64_t column) TFOPS_INLINE_LAMBDA {
        return combine(load<T, Shape::kLanes>(row + column),
                       load<T, Shape::kLanes>(batch + edge * size + column));
      });
    }
  });
}

template <class T>
class Evaluator {
 public:
  Evaluator(const Formula& formula, int64_t workers)
      : formula_(formula),
        batch_edges_(std::max<int64_t>(kBatchBytes / (formula.whole.size() * sizeof(T)), 1)),
        buffers_(workers * batch_edges_ * formula.whole.size()),
        is_taken_(workers) {}

  // Calls use(batch, first, count) with the results of each batch of the chunk, and empties it.
  template <class Use>
  void drain(Chunk& chunk, const Use& use) {
    // No more threads run than there are buffers, so one is always free.
    size_t slot = 0;
    while (is_taken_[slot].exchange(true)) slot = (slot + 1) % is_taken_.size();
    T* batch = &buffers_[slot * batch_edges_ * formula_.whole.size()];
    for (int64_t first = 0; first < chunk.count; first += batch_edges_) {
      const int64_t count = std::min(batch_edges_, chunk.count - first);
      evaluate(chunk, first, count, batch);
      use(batch, first, count);
    }
    is_taken_[slot] = false;
    chunk.count = 0;
  }

 private:
  void evaluate(const Chunk& chunk, int64_t first, int64_t count, T* batch) const {
    const Formula& formula = formula_;
    const auto pass = [&](std::span<const FormulaOperand> operands, auto combine) {
      for (const FormulaOperand& operand : operands) {
        // The processor follows rows that are read in order by itself.
        const bool is_in_order = operand.side == (formula.by_edge ? Side::kEdge : Side::kId);
        const bool is_far = operand.rows * operand.row_stride * sizeof(T) > kNearCacheBytes;
        apply(batch, count, formula.whole, operand, chunk.of(operand.side, first),
              is_far && !is_in_order, combine);
      }
    };
    std::span<const FormulaOperand> terms = formula.terms, factors = formula.factors;
    if (terms.empty()) {
      pass(factors.first(1), kReplace);
      factors = factors.subspan(1);
    } else {
      pass(terms.first(1), kReplace);
      pass(formula.scales, Product{});
      pass(terms.subspan(1), kAdd);
      apply_function<T>(batch, count * formula.whole.size(), formula.function, formula.slope);
    }
    closes_edges(formula.function) ? pass(factors, MultiplyUnlessZero{}) : pass(factors, Product{});
    fold(batch, count, formula.whole, formula.result);
  }

  const Formula& formula_;
  const int64_t batch_edges_;
  const Scratch<T> buffers_;
  std::vector<std::atomic<bool>> is_taken_;
};

// What an edge costs, as bytes moved.
template <class T>
int64_t edge_bytes(const Formula& formula) {
  return (formula.terms.size() + formula.factors.size() + 1) * (formula.whole.size() + 8) *
         sizeof(T);
}

template <class T>
void for_each_edge(const SegmentCall& call, const Formula& formula) {
  const SegmentIds ids = call.ids, indices = call.gather.indices;
  const int64_t width = call.width, workers = workers_for(ids.rows * edge_bytes<T>(formula));
  T* const out = static_cast<T*>(call.out);
  Evaluator<T> evaluator(formula, workers);
  std::atomic<bool> is_bad = false;
  run_tasks(ceil_div(ids.rows, kChunkEdges), workers, [&](int64_t task) {
    Chunk chunk;
    const int64_t end = std::min((task + 1) * kChunkEdges, ids.rows);
    for (int64_t edge = task * kChunkEdges; edge < end; ++edge) {
      const int64_t id = ids[edge], index = call.gather.is_used ? indices[edge] : 0;
      if (id < 0) {
        std::fill_n(out + edge * width, width, 0);
      } else if (id < ids.num_segments &&
                 (!call.gather.is_used || uint64_t(index) < uint64_t(indices.num_segments))) {
        chunk.add(index, id, edge);
      } else {
        return void(is_bad = true);
      }
    }
    evaluator.drain(chunk, [&](const T* batch, int64_t first, int64_t count) {
      emit(batch, count, width, chunk.of(Side::kEdge, first), 0, out, kReplace);
    });
  });
  if (is_bad) check_ids(call);
}

template <class T>
void for_each_segment(const SegmentCall& call, const Formula& formula) {
  const GroupedPlan plan = plan_grouped(groups_of(call), call, edge_bytes<T>(formula));
  const auto rows = call.gather.is_used ? gathered_rows(call, plan.groups) : Scratch<uint32_t>();
  const int64_t *offsets = plan.groups.offsets.get(), width = call.width;
  const uint32_t* order = plan.groups.order.get();
  Evaluator<T> evaluator(formula, plan.workers);
  reduce_spans<Sum<T>>(plan, width, into_output<T>(call), [&](Span span, T* totals) {
    Chunk chunk;
    const auto add_to_totals = [&](T* batch, int64_t first, int64_t count) {
      const uint32_t* segments = chunk.of(Side::kId, first);
      if (segments[0] == segments[count - 1]) {  // a long segment is summed in blocks
        fold(batch, 1, {count, width}, {1, width});
        count = 1;
      }
      emit(batch, count, width, segments, span.segments.begin, totals, kAdd);
    };
    std::fill_n(totals, span.segments.size() * width, 0);
    for (int64_t segment = span.segments.begin; segment < span.segments.end; ++segment) {
      const int64_t end = std::min(offsets[segment + 1], span.positions.end);
      for (int64_t at = std::max(offsets[segment], span.positions.begin); at < end; ++at) {
        chunk.add(rows.get() ? rows[at] : 0, segment, order ? order[at] : at);
        if (chunk.count == kChunkEdges) evaluator.drain(chunk, add_to_totals);
      }
    }
    evaluator.drain(chunk, add_to_totals);
  });
}

}  // namespace

void segment_formula(SegmentCall call, const Formula& formula) {
  visit_wide_float(call, [&]<class T>() {
    formula.by_edge ? for_each_edge<T>(call, formula) : for_each_segment<T>(call, formula);
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
