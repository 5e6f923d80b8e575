// Evaluates a formula in registers. For each segment, it is one more kind of Terms for the tree.
// For each edge, a few lanes share a sum over a head's columns, and merge by shuffles.
#include "cuda/segment/kernels.h"
#include "cuda/segment/reduce_rows.h"

namespace tfops::cuda {
namespace {

struct Edge {
  int64_t index, id, position;
};

struct Exp {
  template <class T>
  __host__ __device__ __forceinline__ T operator()(T x) const {
    return std::exp(x);
  }
};

// An operand, or with no data its absence.
template <class T>
struct FormulaInput : FormulaOperand {
  bool is_aligned;  // for whole packs; otherwise they are read by elements, to the same result

  // Sets each element of `values` to combine(itself, the operand's).
  template <int kSize, class Combine>
  __device__ __forceinline__ void apply(Pack<T, kSize>& values, Edge edge, int64_t head,
                                        int64_t column, Combine combine) const {
    if (!data) return;
    const int64_t row = side == Side::kIndex ? edge.index
                        : side == Side::kId  ? edge.id
                                             : edge.position;
    const T* start = static_cast<const T*>(data) + row * row_stride + head * head_stride;
    const auto element = [&](int index) { return start[repeats ? 0 : column + index]; };
    const auto pack = is_aligned ? load<kSize>(start + column) : make_pack<T, kSize>(element);
#pragma unroll
    for (int index = 0; index < kSize; ++index) values[index] = combine(values[index], pack[index]);
  }
};

template <class T>
struct FormulaTerms {
  using Element = T;
  template <int kSize>
  using Fetched = Pack<T, kSize>;
  static constexpr int kOperands = 7, kPack = kAccessBytes / sizeof(T);

  FormulaInput<T> terms[3], scale, factors[3];
  Function function;
  T slope;
  HeadShape whole, result;
  Gather gather;

  FormulaTerms(const SegmentCall& call, const Formula& formula)
      : terms{input(formula.terms, 0), input(formula.terms, 1), input(formula.terms, 2)},
        scale(input(formula.scales, 0)),
        factors{input(formula.factors, 0), input(formula.factors, 1), input(formula.factors, 2)},
        function(formula.function),
        slope(formula.slope),
        whole(formula.whole),
        result(formula.result),
        gather(call.gather) {}

  static FormulaInput<T> input(const std::vector<FormulaOperand>& list, size_t place) {
    if (place >= list.size()) return {};
    const FormulaOperand& x = list[place];
    return {x, !x.repeats && x.head_stride % kPack == 0 &&
                   is_aligned<T>({x.data, x.row_stride}, kPack)};
  }

  __host__ __device__ bool sums_columns() const { return result.width < whole.width; }

  __device__ __forceinline__ Edge find_edge(int64_t position, int64_t id) const {
    const SegmentIds& indices = gather.indices;
    return {gather.is_used ? checked_row(indices[position], indices.num_segments) : 0, id,
            position};
  }

  template <int kSize>
  __device__ __forceinline__ Pack<T, kSize> value_at(Edge edge, int64_t head,
                                                     int64_t column) const {
    auto values = make_pack<T, kSize>([](int) { return T(1); });
    if (function != Function::kOne) {
      terms[0].apply(values, edge, head, column, Product{});
      scale.apply(values, edge, head, column, Product{});
      const auto add = [](T value, T x) { return value + x; };
      terms[1].apply(values, edge, head, column, add);
      terms[2].apply(values, edge, head, column, add);
      visit_function(function, slope, Exp{}, [&](auto of) {
        values = make_pack<T, kSize>([&](int index) { return of(values[index]); });
      });
    }
    const auto multiply = [&](T value, T x) {
      return closes_edges(function) ? MultiplyUnlessZero{}(value, x) : value * x;
    };
#pragma unroll
    for (int place = 0; place < 3; ++place)
      factors[place].apply(values, edge, head, column, multiply);
    return values;
  }

  // A lane's share of what an edge gives to one pack of the result, which starts at `element`. If
  // columns are summed, the result is one element, and the sum of this pack.
  template <int kSize>
  __device__ __forceinline__ Pack<T, kSize> total(Edge edge, int64_t element, Lane lane) const {
    const int64_t own_head = element / result.width;
    const int64_t own_column = element - own_head * result.width + lane.index * kSize;
    const int64_t last_head = result.heads < whole.heads ? whole.heads - 1 : own_head;
    const int64_t last_column = sums_columns() ? whole.width - 1 : own_column;
    auto totals = make_pack<T, kSize>([](int) { return T(0); });
#pragma unroll 1
    for (int64_t head = own_head; head <= last_head; ++head) {
#pragma unroll 1
      for (int64_t column = own_column; column <= last_column; column += lane.count * kSize) {
        const Pack<T, kSize> values = value_at<kSize>(edge, head, column);
        totals = make_pack<T, kSize>([&](int index) { return totals[index] + values[index]; });
      }
    }
    return totals;
  }

  template <int kSize>
  __device__ __forceinline__ Pack<T, kSize> fetch(Place place) const {
    return total<kSize>(find_edge(place.row, place.segment), place.column, {0, 1});
  }

  template <int kSize>
  static __device__ __forceinline__ T evaluate(const Pack<T, kSize>& fetched, int index) {
    return fetched[index];
  }
};

// A team of lanes writes one pack of an edge's row, or one element if it sums columns.
template <class T, int kSize>
__global__ void __launch_bounds__(kBlockSize, 2)
    by_edge_kernel(const SegmentIds ids, const FormulaTerms<T> formula, int64_t teams_per_edge,
                   int lane_bits, T* out) {
  const Lane lane{static_cast<int>(threadIdx.x) & ((1 << lane_bits) - 1), 1 << lane_bits};
  const uint64_t team = thread_index() >> lane_bits;
  const int64_t position = team / teams_per_edge, step = formula.sums_columns() ? 1 : kSize;

  // A thread with nothing to do still joins the shuffles.
  auto totals = make_pack<T, kSize>([](int) { return T(0); });
  const int64_t id = position < ids.rows ? checked_segment(ids[position], ids) : ids.num_segments;
  if (id < ids.num_segments) {
    const Edge edge = formula.find_edge(position, id);
    if (!formula.gather.is_used || formula.gather.indices.num_segments > 0) {
      totals = formula.template total<kSize>(edge, team % teams_per_edge * step, lane);
    }
  }
  if (!formula.sums_columns()) {
    if (position < ids.rows) store(out + team * kSize, totals);
    return;
  }
  T total = totals[0];
#pragma unroll
  for (int index = 1; index < kSize; ++index) total += totals[index];
#pragma unroll 1
  for (int distance = 1; distance < lane.count; distance *= 2)
    total += shuffle_xor(total, distance);
  if (position < ids.rows && lane.index == 0) out[team] = total;
}

// The shapes alone set the order of each sum.
template <class T>
void for_each_edge(const Queue& queue, const SegmentCall& call, const FormulaTerms<T>& terms) {
  constexpr int kPack = FormulaTerms<T>::kPack;
  const int size = terms.whole.width % kPack == 0 ? kPack : 1;
  const int64_t teams_per_edge = call.width / (terms.sums_columns() ? 1 : size);
  const int64_t most_lanes = terms.sums_columns() ? terms.whole.width / (2 * size) : 1;
  const int lane_bits = std::bit_width(std::min<uint64_t>(most_lanes, kWarpSize) / 2);
  queue.launch(size > 1 ? by_edge_kernel<T, kPack> : by_edge_kernel<T, 1>,
               call.ids.rows * teams_per_edge << lane_bits, call.ids, terms, teams_per_edge,
               lane_bits, static_cast<T*>(call.out));
}

}  // namespace

void segment_formula(SegmentCall call, const Formula& formula) {
  visit_wide_float(call, [&]<class T>() {
    Queue queue(call.op, call.device_index);
    const FormulaTerms<T> terms(call, formula);
    if (formula.by_edge) return for_each_edge(queue, call, terms);
    const Groups groups = groups_of(queue, call);
    call.gather.heads = formula.result.heads;  // so that a pack lies within one
    reduce_rows<Sum<T>>(queue, call, groups, terms, Into<T>{call.out});
  });
}

}  // namespace tfops::cuda
