// The formulas of batch norm, for scalars and vectors on either device.
//
// Moments take one pass. Summing x and x² would cancel when the mean is large, so a short block
// sums d and d², where d is the distance from a pivot taken from that block. Those sums are then
// moved, in double, to the channel's pivot, which is its first element. From there on they just
// add.
#pragma once

#include <cmath>

#include "common/batch_norm/call.h"

namespace tfops {

template <class Double>
struct TotalsOf {
  Double first, second;

  TFOPS_SHARED void operator+=(const TotalsOf& other) {
    first += other.first;
    second += other.second;
  }
};
using Totals = TotalsOf<double>;

// An infinite pivot would turn an infinite mean into NaN.
template <class Value>
TFOPS_SHARED Value as_pivot(Value value) {
  return value - value == 0 ? value : Value{};
}

template <class T>
TFOPS_SHARED double channel_pivot(const ChannelCall& call, int64_t group, int64_t channel) {
  return as_pivot<Accumulator<T>>(static_cast<const T*>(call.x)[call.layout.start(group, channel)]);
}

// Turns the sums of d and d² over `count` elements into those of d + shift and (d + shift)².
template <class Double>
TFOPS_SHARED TotalsOf<Double> shifted(TotalsOf<Double> totals, double count, Double shift) {
  const Double first = totals.first + count * shift;
  return {first, totals.second + shift * (totals.first + first)};
}

// For moments, `grad` is unused and `center` is the pivot.
template <bool kMoments, class Value>
TFOPS_SHARED void add_terms(Value x, Value grad, Value center, Value& first, Value& second) {
  const Value distance = x - center, weight = kMoments ? distance : grad;
  first += weight;
  second += weight * distance;
}

template <class Value>
TFOPS_SHARED Value inverse_deviation(const ChannelCall& call, int64_t index) {
  return 1 / std::sqrt(static_cast<const Value*>(call.variance)[index] + Value(call.epsilon));
}

template <class T>
TFOPS_SHARED void write_totals(const ChannelSumsCall& call, int64_t group, int64_t channel,
                               Totals totals) {
  if (!call.grad) {
    const double count = call.layout.per_channel(), shift = totals.first / count;
    const double variance = totals.second / count - shift * shift;
    totals = {channel_pivot<T>(call, group, channel) + shift, variance < 0 ? 0 : variance};
  }
  const int64_t index = group * call.layout.channels + channel;
  if (call.variance) totals.second *= inverse_deviation<Accumulator<T>>(call, index);
  static_cast<Accumulator<T>*>(call.first)[index] = totals.first;
  static_cast<Accumulator<T>*>(call.second)[index] = totals.second;
}

template <class Value>
TFOPS_SHARED Value element_or(const void* vector, int64_t index, Value otherwise) {
  return vector ? static_cast<const Value*>(vector)[index] : otherwise;
}

// One channel's part of a ChannelMapCall.
template <class Value>
struct Coefficients {
  Value center, slope, offset, weight;

  // The centre goes first, so that a large mean does not cancel.
  template <bool kHasOther>
  TFOPS_SHARED Value apply(Value x, Value other) const {
    const Value line = (x - center) * slope + offset;
    return kHasOther ? line + other * weight : line;
  }
};

template <class Value>
TFOPS_SHARED Coefficients<Value> coefficients_of(const ChannelMapCall& call, int64_t index) {
  const Value inverse = call.variance ? inverse_deviation<Value>(call, index) : 1;
  const Value center = static_cast<const Value*>(call.center)[index];
  const Value slope = element_or<Value>(call.scale, index, 1) * inverse;
  if (!call.grad_total) {
    return {center, slope, element_or<Value>(call.offset, index, 0),
            element_or<Value>(call.weight, index, 0)};
  }
  const Value share = slope / Value(-call.layout.per_channel());
  return {center, share * inverse * static_cast<const Value*>(call.grad_dot)[index],
          share * static_cast<const Value*>(call.grad_total)[index], slope};
}

}  // namespace tfops
