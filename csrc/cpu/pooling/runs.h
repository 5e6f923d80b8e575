// The walk by runs that passes.h describes. A run has at least kStep elements, and its last step
// overlaps the one before it.
#pragma once

#include "cpu/pooling/sweeps.h"

namespace tfops::cpu::TFOPS_ISA {

template <class Value>
constexpr Value kLaneNumbers[kStep] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

template <class R, class Value = typename R::Value>
TFOPS_INLINE Value fold_run(const typename R::T* run, int64_t length) {
  constexpr int kLanes = R::kLanes;
  Step<Value> totals;
  const int64_t last = length - kStep;
  const Value repeated = -length & (kStep - 1);
  TFOPS_UNROLL
  for (int nth = 0; nth < kStep / kLanes; ++nth) {
    const auto value = load<Value, kLanes>(run + last + nth * kLanes);
    const auto identity = splat<kLanes>(R::identity());
    if constexpr (R::kSums) {
      const auto lane = load<Value, kLanes>(kLaneNumbers<Value> + nth * kLanes);
      totals[nth] = lane < repeated ? identity : value;
    } else {
      totals[nth] = R::combine(identity, value);
    }
  }
  for (int64_t at = 0; at < last; at += kStep) {
    prefetch_ahead<kStep>(run + at);
    TFOPS_UNROLL
    for (int nth = 0; nth < kStep / kLanes; ++nth) {
      totals[nth] = R::combine(totals[nth], load<Value, kLanes>(run + at + nth * kLanes));
    }
  }
  return fold_lanes<Value, kLanes>(
      totals, [](auto total, auto term) TFOPS_INLINE_LAMBDA { return R::combine(total, term); });
}

// The place of the first element that is wanted, or kNoTap. The run has at most that many.
template <class T, class Value = Accumulator<T>>
TFOPS_INLINE int find_in_run(const T* run, int length, Value wanted, bool nans_match) {
  constexpr int kLanes = kMaxLanes<Value>;
  Step<Value> firsts;
  TFOPS_UNROLL
  for (auto& first : firsts) first = splat<kLanes, Value>(kNoTap);
  for (int next = length - kStep; next > -kStep; next -= kStep) {
    const int at = std::max(next, 0);
    TFOPS_UNROLL
    for (int nth = 0; nth < kStep / kLanes; ++nth) {
      const auto value = load<Value, kLanes>(run + at + nth * kLanes);
      const auto place = load<Value, kLanes>(kLaneNumbers<Value> + nth * kLanes) + Value(at);
      firsts[nth] = is_wanted(value, splat<kLanes>(wanted), nans_match) ? place : firsts[nth];
    }
  }
  return fold_lanes<Value, kLanes>(
      firsts, [](auto one, auto other) TFOPS_INLINE_LAMBDA { return other < one ? other : one; });
}

template <class R>
void along_runs(const Sides& given, int64_t runs, int64_t length) {
  using T = typename R::T;
  using Value = typename R::Value;
  const Sides sides = given;  // no store can alias a copy
  const T* source = static_cast<const T*>(sides.source);
  T* target = static_cast<T*>(sides.target);
  const Value count = length, share = R::kFold == Fold::kSpread ? 1.0 / length : 0;
  for (int64_t index = 0; index < runs; ++index) {
    if constexpr (R::kFold == Fold::kSpread) {
      Step<Value> step;
      TFOPS_UNROLL
      for (auto& vector : step) vector = splat<R::kLanes>(Value(source[index]) * share + 0);
      for (int64_t at = 0; at < length; at += kStep) {
        prefetch_ahead<kStep>(target + index * length + at);
        store_step(target + index * length + std::min(at, length - kStep), step);
      }
    } else {
      const T* run = source + index * length;
      Value total = 0;
      int64_t left = length;
      if constexpr (R::kSums) {
        constexpr int64_t kBlock = kSumBlock * kStep;
        for (; left >= kBlock + kStep; left -= kBlock)
          total += fold_run<R>(run + left - kBlock, kBlock);
        total = (total + fold_run<R>(run, left)) / count;
      } else {
        total = without_negative_zero(fold_run<R>(run, left));
      }
      target[index] = static_cast<T>(total);
      if constexpr (R::kWritesTaps) {
        sides.target_taps[index] = find_in_run(run, length, total, R::kPropagatesNans);
      }
    }
  }
}

}  // namespace tfops::cpu::TFOPS_ISA
