// How both passes of plan.h combine their terms.
#pragma once

#include "common/reducers.h"
#include "cpu/pooling/plan.h"
#include "cpu/simd.h"

namespace tfops::cpu::TFOPS_ISA {

// Each term has a label: its tap for kMaxWithTaps, and its weight for kSpread.
enum class Fold { kMax, kMaxWithTaps, kAverage, kSpread };

template <class V>
struct Labelled {
  V value, label;
};

// The count of a fold that is known only at run time.
constexpr int kAnyCount = 0;

template <Fold kFold, class Value>
TFOPS_INLINE Value identity() {
  return kFold == Fold::kMax || kFold == Fold::kMaxWithTaps ? lowest<Value>() : 0;
}

template <int kCount, class Visit>
TFOPS_INLINE void repeat(int64_t begin, int64_t end, const Visit& visit) {
  if constexpr (kCount == kAnyCount) {
    for (int64_t index = begin; index < end; ++index) visit(index);
  } else {
    TFOPS_UNROLL
    for (int index = 0; index < kCount; ++index) visit(index);
  }
}

// Combines term(0) to term(count - 1). The result is labelled so that it can be a term in turn.
template <Fold kFold, bool kPropagatesNans, class Value, int kLanes, int kCount, class Term>
TFOPS_INLINE Labelled<Vector<Value, kLanes>> fold(int64_t count, const Term& term) {
  using V = Vector<Value, kLanes>;
  V result = splat<kLanes>(identity<kFold, Value>());
  if constexpr (kFold == Fold::kAverage || kFold == Fold::kSpread) {
    repeat<kCount>(0, count, [&](int64_t index) TFOPS_INLINE_LAMBDA {
      const Labelled<V> next = term(index);
      result += kFold == Fold::kSpread ? next.value * next.label : next.value;
    });
    return {result, splat<kLanes>(Value{1})};
  } else {
    repeat<kCount>(0, count, [&](int64_t index) TFOPS_INLINE_LAMBDA {
      const V next = term(index).value;
      if constexpr (kPropagatesNans) {
        result = Max<Value>::combine(result, next);
      } else {
        result = next > result ? next : result;
      }
    });
    V first{};
    if constexpr (kFold == Fold::kMaxWithTaps) {
      // The first in row-major order has the lowest tap, though the passes go by columns.
      first = splat<kLanes>(Value{kNoTap});
      repeat<kCount>(0, count, [&](int64_t index) TFOPS_INLINE_LAMBDA {
        const auto [value, tap] = term(index);
        const V earlier = tap < first ? tap : first;
        first = value == result ? earlier : first;
        if constexpr (kPropagatesNans) first = value != value ? earlier : first;
      });
    }
    return {result, first};
  }
}

}  // namespace tfops::cpu::TFOPS_ISA
