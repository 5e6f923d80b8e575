// The formulas of batch norm, for scalars and vectors on either device.
//
// Moments take one pass. Summing x and x² would cancel when the mean is large, so a short block
// sums d and d², where d is the distance from a pivot taken from that block. Those sums are then
// moved, in double, to the channel's pivot, which is its first element. From there on they just
// add. A channel whose squares overflow is summed again, slowly.
#pragma once

#include <cmath>
#include <limits>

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

constexpr double kInfinity = std::numeric_limits<double>::infinity();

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
  const Double first = totals.first + count * shift, gain = shift * (totals.first + first);
  // An overflow must give infinity, so that only a NaN in x gives NaN.
  return {first, totals.second + (gain - gain == 0 ? gain : Double{} + kInfinity)};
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

// Two passes, in a unit in which no sum of finite elements overflows.
template <class T>
TFOPS_SHARED Totals moments_of_huge_values(const ChannelCall& call, int64_t group,
                                           int64_t channel) {
  constexpr double kUnit = sizeof(T) == sizeof(double) ? 0x1p576 : 1;
  const ChannelLayout& layout = call.layout;
  const T* const x = static_cast<const T*>(call.x) + layout.start(group, channel);
  const double count = layout.per_channel();
  double mean = 0, variance = 0;
  for (int pass = 0; pass < 2; ++pass) {
    if (mean - mean != 0) return {mean, mean - mean};
    Totals totals{};
    for (int64_t row = 0; row < layout.outer; ++row) {
      for (int64_t index = 0; index < layout.inner; ++index) {
        const double value = Accumulator<T>(x[row * layout.width() + index]) / kUnit;
        add_terms<true, double>(value, 0, mean, totals.first, totals.second);
      }
    }
    // The second pass would correct the mean, but its distances round where values cancel.
    const double shift = totals.first / count;
    if (pass == 0) mean = shift;
    variance = totals.second / count - shift * shift;
  }
  return {mean * kUnit, variance < 0 ? 0 : variance * kUnit * kUnit};
}

template <class T>
TFOPS_SHARED Totals moments_from(Totals totals, const ChannelCall& call, int64_t group,
                                 int64_t channel) {
  // float16 cannot overflow here, and its infinities are too common for the slow way.
  if (!std::is_same_v<T, Half> && totals.second == kInfinity) [[unlikely]] {
    return moments_of_huge_values<T>(call, group, channel);
  }
  const double count = call.layout.per_channel(), shift = totals.first / count;
  const double variance = totals.second / count - shift * shift;
  return {channel_pivot<T>(call, group, channel) + shift, variance < 0 ? 0 : variance};
}

template <class T>
TFOPS_SHARED void write_totals(const ChannelSumsCall& call, int64_t group, int64_t channel,
                               Totals totals) {
  if (!call.grad) totals = moments_from<T>(totals, call, group, channel);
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
    const Value affine = (x - center) * slope + offset;
    return kHasOther ? affine + other * weight : affine;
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
