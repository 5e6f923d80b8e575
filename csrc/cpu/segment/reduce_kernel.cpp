// The reductions, and the spread that is the transpose of the linear ones.
#include <numeric>

#include "cpu/segment/kernels.h"
#include "cpu/segment/map_rows.h"
#include "cpu/segment/reduce_rows.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

// Counts by scattering, unless `groups` or the call's grouping knows already.
Counts count_rows(SegmentCall call, const Groups* groups) {
  if (groups) return Counts(*groups);
  Scratch<int64_t> offsets(call.ids.num_segments + 1);
  offsets[0] = 0;
  int64_t* ends = offsets.get() + 1;
  if (call.grouping.ends) {
    std::copy_n(call.grouping.ends, call.ids.num_segments, ends);
  } else {
    static constexpr uint64_t kOne = 1;
    call.width = 1;
    reduce_rows<Sum<uint64_t>>(plan_scatter(call.ids, sizeof(uint64_t)), call,
                               Terms(Unchanged{}, ByRow<uint64_t>(&kOne, 0)),
                               {reinterpret_cast<uint64_t*>(ends), {}});
    std::inclusive_scan(ends, ends + call.ids.num_segments, ends);
  }
  return Counts(std::move(offsets));
}

// Writes the rows of `segments`, divided as a mean or sqrt_n does, to consecutive rows of `out`.
template <class T>
void divide_rows(const SegmentCall& call, const Counts& counts, Range segments, BySegment<T> rows,
                 T* out) {
  using Value = Accumulator<T>;
  visit_row_shape<Value>(call.width, [&]<class Shape>(Shape) {
    const int64_t width = Shape::known(call.width);
    for (int64_t index = 0; index < segments.size(); ++index) {
      const Value by = divisor<Value>(call.reduction, counts[segments.begin + index]);
      const T* row = rows.at(0, index);
      fill_row<Shape>(out + index * width, width, [&](int64_t column) TFOPS_INLINE_LAMBDA {
        return load<Value, Shape::kLanes>(row + column) / by;
      });
    }
  });
}

// A sink for the reductions whose result depends on the number of rows.
template <class Value, class In, class Out>
Sink<Value> counting_sink(const SegmentCall& call, const Counts& counts, Adjust<Value> clamp) {
  const int64_t width = call.width;
  if constexpr (kIsInteger<In> && !kIsInteger<Out>) {
    return {nullptr, [&, width](Range segments, Value* totals) {
              Out* out = static_cast<Out*>(call.out) + segments.begin * width;
              for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
                const double by = divisor<double>(call.reduction, counts[segment]);
                for (int64_t column = 0; column < width; ++column) {
                  *out++ = integer_average<In>(*totals++, by);
                }
              }
            }};
  } else {
    return into_output<Out>(call, [&, width, clamp](Range segments, Value* totals) {
      if (call.empty_value) {
        if (clamp) clamp(segments, totals);
        fill_empty_segments<Out>(call, counts, segments, totals);
      } else if constexpr (std::is_floating_point_v<Value>) {
        divide_rows<Value>(call, counts, segments, {totals, width}, totals);
      }
    });
  }
}

template <class Reducer, class Value = typename Reducer::Value>
Adjust<Value> clamp_if_asked(const SegmentCall& call) {
  if constexpr (kStartsAtInfinity<Reducer>) {
    if (!call.clamps) return {};
    return [width = call.width](Range segments, Value* totals) {
      const auto clamp = [](auto total) {
        return Reducer::combine(Reducer::finite_limit() - decltype(total){}, total);
      };
      transform(totals, segments.size() * width, clamp, totals);
    };
  }
  return {};
}

}  // namespace

void segment_reduce_by(const Plan& plan, SegmentCall call) {
  visit_reducer(call, [&]<class Reducer, class In, class Out>() {
    using Value = typename Reducer::Value;
    const Terms terms(Unchanged{}, ByRow<In>(call.values));
    const Adjust<Value> clamp = clamp_if_asked<Reducer>(call);
    if (is_average(call.reduction) || call.empty_value) {
      const GroupedPlan* grouped = std::get_if<GroupedPlan>(&plan);
      const Counts counts = count_rows(call, grouped ? &grouped->groups : nullptr);
      reduce_rows<Reducer>(plan, call, terms, counting_sink<Value, In, Out>(call, counts, clamp));
    } else if constexpr (std::is_same_v<Value, Accumulator<Out>>) {
      reduce_rows<Reducer>(plan, call, terms, into_output<Out>(call, clamp));
    }
  });
}

void segment_reduce(SegmentCall call) {
  SegmentCall of_reals = call;
  visit_reducer(of_reals, [&]<class Reducer, class, class>() {
    using Value = typename Reducer::Value;
    const bool is_real = std::is_floating_point_v<Value> && of_reals.width == call.width;
    if (is_real && scatters_gather(call, sizeof(Value))) return segment_weighted_reduce(call);
    segment_reduce_by(plan_reduction(of_reals, sizeof(Value)), call);
  });
}

void segment_spread(SegmentCall call) {
  visit_linear_dtype(call, [&]<class T>() {
    if constexpr (!kIsInteger<T>) {
      BySegment<T> values(call.values);
      Scratch<T> divided;
      if (is_average(call.reduction) && call.ids.num_segments > 0) {
        const std::optional<Groups> groups = group_if_sorted(call.ids);
        const Counts counts = count_rows(call, groups ? &*groups : nullptr);
        divided = Scratch<T>(call.ids.num_segments * call.width);
        run_ranges(call.ids.num_segments, 2 * call.width * sizeof(T), [&](Range segments) {
          divide_rows<T>(call, counts, segments, {values.at(0, segments.begin), values.stride},
                         divided.get() + segments.begin * call.width);
        });
        values = {divided.get(), call.width};
      }
      // Half types are copied as bits.
      using Bits = std::conditional_t<kIsHalf<T>, uint16_t, T>;
      map_rows<Bits>(call, Terms(Unchanged{}, BySegment<Bits>(Matrix{values.data, values.stride})));
    }
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
