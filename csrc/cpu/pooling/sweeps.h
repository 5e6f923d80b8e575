// The loops of a Sweep, and what the others share with them. Each keeps a group of adjacent vectors
// in registers while it goes through their terms, so one short loop serves windows of every size.
#pragma once

#include "cpu/memory.h"
#include "cpu/pooling/passes.h"
#include "cpu/steps.h"

namespace tfops::cpu::TFOPS_ISA {

// Fetches what a group of kCount elements will need a little later. The processor's own prefetcher
// loses track at each page, and between passes.
template <int kCount, class T>
TFOPS_INLINE void prefetch_ahead(const T* group) {
  constexpr uintptr_t kAhead = 2048;
  TFOPS_UNROLL
  for (size_t line = 0; line < kCount * sizeof(T); line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(group) + kAhead + line));
  }
}

template <class Stored, Fold kFoldKind, bool kNans = false>
struct Reducer {
  using T = Stored;
  using Value = Accumulator<T>;
  static constexpr Fold kFold = kFoldKind;
  static constexpr bool kPropagatesNans = kNans, kWritesTaps = kFold == Fold::kMaxWithTaps;
  static constexpr bool kSums = kFold != Fold::kMax && !kWritesTaps;
  static constexpr int kLanes = kMaxLanes<Value>;
  // How many vectors a loop takes at once. Each adds compile time, so the rare types take one.
  static constexpr int kGroup = std::is_same_v<Value, float> ? kStepsAtOnce : 1;

  static TFOPS_INLINE Value identity() { return kSums ? 0 : lowest<Value>(); }

  template <class V>
  static TFOPS_INLINE V combine(V total, V term) {
    if constexpr (kSums) {
      return total + term;
    } else {
      const V largest = term > total ? term : total;
      if constexpr (kPropagatesNans) return term != term ? term : largest;
      return largest;
    }
  }
};

template <class R, int kLanes, int kVectors>
struct Group {
  using Value = typename R::Value;
  using V = Vector<Value, kLanes>;
  static constexpr int kSize = kLanes * kVectors;

  V totals[kVectors], taps[kVectors];

  // Combines the terms of the elements from `at` on.
  template <bool kPrefetches>
  TFOPS_INLINE void fold(Terms terms, const void* array, const uint8_t* choices, int64_t at) {
    TFOPS_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      totals[k] = splat<kLanes>(R::identity());
      if constexpr (R::kWritesTaps) taps[k] = splat<kLanes>(Value{kNoTap});
    }
    const auto* source = static_cast<const typename R::T*>(array) + at;
    for (const Term& term : terms) {
      const auto* data = source + term.offset;
      if constexpr (kPrefetches) prefetch_ahead<kSize>(data);
      TFOPS_UNROLL
      for (int k = 0; k < kVectors; ++k) {
        const V value = load<Value, kLanes>(data + k * kLanes);
        if constexpr (R::kFold == Fold::kSpread) {
          totals[k] += value * term.label.as<Value>();
        } else if constexpr (R::kFold == Fold::kScatter) {
          const uint8_t* chosen = choices + at + term.offset + k * kLanes;
          const LaneIndex<Value> tap = term.label.as_tap;
          if constexpr (kLanes == 1) {
            totals[k] += *chosen == tap ? value : 0;
          } else {
            totals[k] += load_bytes<LaneIndex<Value>, kLanes>(chosen) == tap ? value : V{};
          }
        } else if constexpr (R::kWritesTaps) {
          take(k, value, splat<kLanes>(term.label.as<Value>()));
        } else {
          totals[k] = R::combine(totals[k], value);
        }
      }
    }
  }

  TFOPS_INLINE void write(Value* line, Value* line_taps, int64_t at) const {
    TFOPS_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      store<kLanes>(line + at + k * kLanes, totals[k]);
      if constexpr (R::kWritesTaps) store<kLanes>(line_taps + at + k * kLanes, taps[k]);
    }
  }

  // Terms come from last to first, so a tie goes to the new one.
  TFOPS_INLINE void take(int k, V value, V tap) {
    taps[k] = value >= totals[k] ? tap : taps[k];
    if constexpr (R::kPropagatesNans) taps[k] = value != value ? tap : taps[k];
    totals[k] = R::combine(totals[k], value);
  }
};

// For lines of at least kLanes elements.
template <class R, int kLanes>
TFOPS_INLINE void into_lines_by(const Sweep sweep) {
  using Value = typename R::Value;
  for (int64_t repeat = 0; repeat < sweep.repeats; ++repeat) {
    Value* line = static_cast<Value*>(sweep.target) + repeat * sweep.target_step;
    Value* taps = static_cast<Value*>(sweep.target_taps) + repeat * sweep.target_step;
    const auto compute = [&]<int kVectors>(int64_t at) TFOPS_INLINE_LAMBDA {
      Group<R, kLanes, kVectors> group;
      group.template fold<(kVectors > 1)>(sweep.terms, sweep.source, nullptr,
                                          repeat * sweep.source_step + at);
      if (!sweep.continues) [[likely]]
        return group;
      TFOPS_UNROLL
      for (int k = 0; k < kVectors; ++k) {
        const auto later = load<Value, kLanes>(line + at + k * kLanes);
        if constexpr (R::kWritesTaps) {
          auto loses = (later > group.totals[k]) | (group.taps[k] == kNoTap);
          if constexpr (R::kPropagatesNans) {
            loses |= (later != later) & (group.totals[k] == group.totals[k]);
          }
          group.taps[k] = loses ? load<Value, kLanes>(taps + at + k * kLanes) : group.taps[k];
        }
        group.totals[k] = R::combine(later, group.totals[k]);
      }
      return group;
    };
    // The last vector overlaps the one before it, so it must read the line first.
    const int64_t last = sweep.size - kLanes;
    const auto tail = compute.template operator()<1>(last);
    int64_t at = 0;
    if constexpr (R::kGroup > 1 && kLanes > 1) {
      for (; at + R::kGroup * kLanes <= sweep.size; at += R::kGroup * kLanes) {
        compute.template operator()<R::kGroup>(at).write(line, taps, at);
      }
    }
    for (; at < last; at += kLanes) compute.template operator()<1>(at).write(line, taps, at);
    tail.write(line, taps, last);
  }
}

template <class R>
void into_lines(const Sweep& sweep) {
  if (sweep.size >= R::kLanes) return into_lines_by<R, R::kLanes>(sweep);
  if (sweep.size > 0) into_lines_by<R, 1>(sweep);
}

template <class R>
void pad_line(void* line, void* taps, int64_t size) {
  using Value = typename R::Value;
  std::fill_n(static_cast<Value*>(line), size, R::identity());
  if constexpr (R::kWritesTaps) std::fill_n(static_cast<Value*>(taps), size, kNoTap);
}

}  // namespace tfops::cpu::TFOPS_ISA
