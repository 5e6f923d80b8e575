// Reduces any Terms over each segment, by whichever walk the plan chose.
#pragma once

#include "cpu/segment/grouped.h"
#include "cpu/segment/scatter.h"

namespace tfops::cpu::TFOPS_ISA {

template <class Reducer, class RowTerms>
void reduce_rows(const Plan& plan, const SegmentCall& call, const RowTerms& terms,
                 const Sink<typename Reducer::Value>& sink) {
  std::visit([&](const auto& walk) { reduce_rows<Reducer>(walk, call, terms, sink); }, plan);
}

// A sink that leaves the totals in call.out, after `adjust` (which may be empty) has changed them.
template <class Out, class Value = Accumulator<Out>>
Sink<Value> into_output(const SegmentCall& call,
                        std::function<void(Range, Accumulator<Out>*)> adjust = {}) {
  Out* out = static_cast<Out*>(call.out);
  if constexpr (std::is_same_v<Out, Value>) {
    return {out, std::move(adjust)};
  } else {
    return {nullptr, [out, width = call.width, adjust](Range segments, Value* totals) {
              if (adjust) adjust(segments, totals);
              transform(out + segments.begin * width, segments.size() * width, Unchanged{}, totals);
            }};
  }
}

}  // namespace tfops::cpu::TFOPS_ISA
