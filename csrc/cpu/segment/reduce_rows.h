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

// The number of rows in each segment.
class Counts {
 public:
  explicit Counts(const Groups& groups) : offsets_(groups.offsets.get()) {}
  explicit Counts(Scratch<int64_t> offsets) : offsets_(offsets.get()), owned_(std::move(offsets)) {}

  // Unsigned, because a caller's grouping may be malformed.
  int64_t operator[](int64_t segment) const {
    return uint64_t(offsets_[segment + 1]) - offsets_[segment];
  }

 private:
  const int64_t* offsets_;
  Scratch<int64_t> owned_;
};

template <class Value>
using Adjust = std::function<void(Range segments, Value* totals)>;

template <class Out>
void fill_empty_segments(const SegmentCall& call, const Counts& counts, Range segments,
                         Accumulator<Out>* totals) {
  const Accumulator<Out> value = *static_cast<const Out*>(call.empty_value);
  for (int64_t index = 0; index < segments.size(); ++index) {
    if (counts[segments.begin + index] == 0)
      std::fill_n(totals + index * call.width, call.width, value);
  }
}

// A sink that leaves the totals in call.out, after `adjust` (which may be empty) has changed them.
template <class Out, class Value = Accumulator<Out>>
Sink<Value> into_output(const SegmentCall& call, Adjust<Accumulator<Out>> adjust = {}) {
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
