// The loops of a Sweep. Each keeps a group of adjacent vectors in registers while it goes through
// their terms, so one short loop serves windows of every size.
#pragma once

#include "common/reducers.h"
#include "cpu/memory.h"
#include "cpu/pooling/passes.h"
#include "cpu/simd.h"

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
    } else if constexpr (kPropagatesNans) {
      return Max<Value>::combine(total, term);
    } else {
      return term > total ? term : total;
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
  TFOPS_INLINE void fold(const Sweep& sweep, int64_t at) {
    TFOPS_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      totals[k] = splat<kLanes>(R::identity());
      if constexpr (R::kWritesTaps) taps[k] = splat<kLanes>(Value{kNoTap});
    }
    const auto* source = static_cast<const typename R::T*>(sweep.source) + at;
    for (const Term* term = sweep.terms; term != sweep.terms + sweep.count; ++term) {
      const auto* data = source + term->offset;
      if constexpr (kPrefetches) prefetch_ahead<kSize>(data);
      TFOPS_UNROLL
      for (int k = 0; k < kVectors; ++k) {
        const V value = load<Value, kLanes>(data + k * kLanes);
        if constexpr (R::kFold == Fold::kSpread) {
          totals[k] += value * term->label.as<Value>();
        } else if constexpr (R::kFold == Fold::kScatter) {
          const uint8_t* chosen = sweep.source_taps + at + term->offset + k * kLanes;
          const LaneIndex<Value> tap = term->label.as_tap;
          totals[k] += load_bytes<LaneIndex<Value>, kLanes>(chosen) == tap ? value : V{};
        } else if constexpr (R::kWritesTaps) {
          take(k, value, splat<kLanes>(term->label.as<Value>()));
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

template <class R>
void into_pixels(const Sweep& given) {
  using Value = typename R::Value;
  constexpr int kLanes = R::kLanes, kFewest = kWidePixel / kLanes;
  const Sweep sweep = given;  // no store can alias a copy
  for (int64_t repeat = 0; repeat < sweep.repeats; ++repeat) {
    const int64_t from = repeat * sweep.source_step, to = repeat * sweep.target_step;
    const auto cover = [&]<int kVectors>(int64_t at) TFOPS_INLINE_LAMBDA {
      Group<R, kLanes, kVectors> group;
      auto* target = static_cast<typename R::T*>(sweep.target) + to + at;
      const auto* source = static_cast<const typename R::T*>(sweep.source) + from + at;
      for (const int64_t offset : sweep.fresh_offsets) {
        prefetch_ahead<kVectors * kLanes>(source + offset);
        asm volatile("");  // GCC deletes a loop that only prefetches
      }
      prefetch_ahead<kVectors * kLanes>(target);
      group.template fold<false>(sweep, from + at);
      TFOPS_UNROLL
      for (int k = 0; k < kVectors; ++k) {
        if constexpr (R::kFold == Fold::kAverage) group.totals[k] /= sweep.divisor.as<Value>();
        store<kLanes>(target + k * kLanes, group.totals[k]);
        if constexpr (R::kWritesTaps) {
          uint8_t* taps = static_cast<uint8_t*>(sweep.target_taps) + to + at;
          store_bytes<kLanes, Value>(taps + k * kLanes, group.taps[k]);
        }
      }
    };
    int64_t at = 0;
    if constexpr (R::kGroup > kFewest) {
      constexpr int kSize = R::kGroup * kLanes;
      for (; at + kSize <= sweep.size; at += kSize) cover.template operator()<R::kGroup>(at);
    }
    for (; at < sweep.size; at += kWidePixel) {  // the last group overlaps the one before it
      cover.template operator()<kFewest>(std::min(at, sweep.size - kWidePixel));
    }
  }
}

// For lines of at least kLanes elements.
template <class R, int kLanes>
TFOPS_INLINE void into_lines_by(const Sweep sweep) {
  using Value = typename R::Value;
  for (int64_t repeat = 0; repeat < sweep.repeats; ++repeat) {
    Value* line = static_cast<Value*>(sweep.target) + repeat * sweep.target_step;
    Value* taps = static_cast<Value*>(sweep.target_taps) + repeat * sweep.target_step;
    const auto compute = [&]<int kVectors>(int64_t at) TFOPS_INLINE_LAMBDA {
      Group<R, kLanes, kVectors> group;
      group.template fold<(kVectors > 1)>(sweep, repeat * sweep.source_step + at);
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
