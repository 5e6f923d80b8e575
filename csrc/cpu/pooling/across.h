// The pass across the lines of a tile. A step combines the terms of every element of a vector, and
// a shuffle then picks the elements that the stride keeps.
#pragma once

#include "cpu/pooling/sweeps.h"

namespace tfops::cpu::TFOPS_ISA {

template <class R>
class AcrossPass {
 public:
  static void run(const Across& given) {
    const Across pass = given;  // no store can alias a copy
    for (int64_t first = 0; first < pass.step_count; first += kGroup) {
      const AcrossStep* steps = pass.steps + first;
      V totals[kGroup], taps[kGroup] = {};
      if (R::kSums && pass.terms > kSumBlock) [[unlikely]] {
        TFOPS_UNROLL
        for (int k = 0; k < kGroup; ++k) totals[k] = long_sum(given, steps + k);
      } else {
        fold(pass, steps, {0, pass.terms}, totals);
      }
      if constexpr (R::kWritesTaps) find_taps(pass, steps, totals, taps);
      T* const target = static_cast<T*>(pass.target);
      prefetch_ahead<kGroup * kLanes>(target + steps->target);
      TFOPS_UNROLL
      for (int k = 0; k < kGroup; ++k) {
        const auto picks =
            load<Pick, kLanes>(static_cast<const Pick*>(pass.picks) + (first + k) * kLanes);
        V& total = totals[k] = permute(totals[k], picks);
        if constexpr (!R::kSums) total = without_negative_zero(total);
        if constexpr (R::kWritesTaps) taps[k] = permute(taps[k], picks);
        if (kSpreads && pass.has_optional) {
          total += picks >= kLanes ? permute(term(pass, steps[k], -pass.term_step), picks) : V{};
        }
        if constexpr (R::kFold == Fold::kAverage) {
          total /= factors(pass, steps[k], 0) * pass.row_counts[steps[k].row].as<Value>();
        }
      }
      // A step writes a whole vector, and later ones overwrite what it had no values for.
      const bool has_room = steps[kGroup - 1].target + int64_t{kLanes} <= pass.size;
      TFOPS_UNROLL
      for (int k = 0; k < kGroup; ++k) {
        const int64_t at = steps[k].target;
        if (has_room) [[likely]] {
          store<kLanes>(target + at, totals[k]);
          if constexpr (R::kWritesTaps) store_bytes<kLanes, Value>(pass.target_taps + at, taps[k]);
        } else {
          store_within(given, at, totals[k], taps[k]);
        }
      }
    }
  }

 private:
  using T = typename R::T;
  using Value = typename R::Value;
  using Pick = LaneIndex<Value>;
  static constexpr int kLanes = R::kLanes, kGroup = R::kGroup;
  using V = Vector<Value, kLanes>;
  static constexpr bool kSpreads = R::kFold == Fold::kSpread;

  static TFOPS_INLINE V at(const void* array, int64_t offset, int32_t start) {
    return load<Value, kLanes>(static_cast<const Value*>(array) + offset + start);
  }

  static TFOPS_INLINE V factors(const Across& pass, const AcrossStep& step, int64_t offset) {
    return at(pass.factors, offset, step.factor);
  }

  static TFOPS_INLINE V term(const Across& pass, const AcrossStep& step, int64_t offset) {
    const V value = at(pass.lines, offset, step.source);
    if constexpr (kSpreads) return value * factors(pass, step, offset);
    return value;
  }

  template <int kCount>
  static TFOPS_INLINE void fold(const Across& pass, const AcrossStep* steps, Range terms,
                                V (&totals)[kCount]) {
    TFOPS_UNROLL
    for (V& total : totals) total = splat<kLanes>(R::identity());
    for (int64_t index = terms.begin; index < terms.end; ++index) {
      TFOPS_UNROLL
      for (int k = 0; k < kCount; ++k) {
        totals[k] = R::combine(totals[k], term(pass, steps[k], index * pass.term_step));
      }
    }
  }

  [[gnu::noinline]] static V long_sum(const Across& pass, const AcrossStep* step) {
    V total{}, block[1];
    for (int64_t begin = 0; begin < pass.terms; begin += kSumBlock) {
      fold(pass, step, {begin, std::min(begin + kSumBlock, pass.terms)}, block);
      total += block[0];
    }
    return total;
  }

  // The first in row-major order has the lowest tap, whichever column it is in.
  static TFOPS_INLINE void find_taps(const Across& pass, const AcrossStep* steps, const V* totals,
                                     V (&taps)[kGroup]) {
    TFOPS_UNROLL
    for (V& tap : taps) tap = splat<kLanes>(Value{kNoTap});
    V column{};
    for (int64_t index = 0; index < pass.terms; ++index, column += 1) {
      TFOPS_UNROLL
      for (int k = 0; k < kGroup; ++k) {
        const V value = term(pass, steps[k], index * pass.term_step);
        const V tap = at(pass.line_taps, index * pass.term_step, steps[k].source) + column;
        const V earlier = tap < taps[k] ? tap : taps[k];
        taps[k] = value == totals[k] ? earlier : taps[k];
        if constexpr (R::kPropagatesNans) taps[k] = value != value ? earlier : taps[k];
      }
    }
  }

  [[gnu::noinline]] static void store_within(const Across& pass, int64_t at, V total, V tap) {
    if (at >= pass.size) return;
    const int64_t count = std::min<int64_t>(pass.size - at, kLanes);
    T values[kLanes];
    store<kLanes>(values, total);
    std::copy_n(values, count, static_cast<T*>(pass.target) + at);
    if constexpr (R::kWritesTaps) {
      uint8_t taps[kLanes];
      store_bytes<kLanes, Value>(taps, tap);
      std::copy_n(taps, count, pass.target_taps + at);
    }
  }
};

}  // namespace tfops::cpu::TFOPS_ISA
