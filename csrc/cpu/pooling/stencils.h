// The loops of a PixelRow.
#pragma once

#include <utility>

#include "cpu/pooling/sweeps.h"

namespace tfops::cpu::TFOPS_ISA {

// The lanes of some adjacent vectors that a stride keeps.
template <int kStride, int kNext = 1, class V, int... kLane>
TFOPS_INLINE V every_nth(V kept, const V* vectors, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kNext == kStride) {
    return kept;
  } else {
    constexpr int kLanes = sizeof...(kLane);
    kept = __builtin_shufflevector(
        kept, vectors[kNext],
        (kLane * kStride / kLanes == kNext  ? kLanes + kLane * kStride % kLanes
         : kLane * kStride / kLanes > kNext ? -1
         : kNext == 1                       ? kLane * kStride
                                            : kLane)...);
    return every_nth<kStride, kNext + 1>(kept, vectors, lanes);
  }
}

template <class R>
class StencilLoops {
 public:
  // No store can alias the copies.
  StencilLoops(const PixelRow& row, const Stencil& stencil)
      : row_(row),
        stencil_(stencil),
        terms_(stencil.terms),
        divisor_(stencil.divisor.as<Value>()) {}

  // In each of these loops, the last group overlaps the one before it.
  TFOPS_INLINE void along_channels() const {
    constexpr int kFewest = kWidePixel / kLanes, kSize = R::kGroup * kLanes;
    const int64_t inner = row_.inner;
    int64_t from = 0, to = stencil_.first * inner;
    for (int64_t left = stencil_.repeats; left > 0; --left) {
      int64_t at = 0;
      if constexpr (R::kGroup > kFewest) {
        for (; at + kSize <= inner; at += kSize) cover<kLanes, R::kGroup>(from + at, to + at);
      }
      for (; at < inner; at += kWidePixel) {
        const int64_t start = std::min(at, inner - kWidePixel);
        cover<kLanes, kFewest>(from + start, to + start);
      }
      from += row_.source_step, to += row_.target_step;
    }
  }

  // A stride above 1 comes with one channel.
  template <int kStride>
  TFOPS_INLINE void along_pixels() const {
    constexpr int kVectors = std::max(R::kGroup / kStride, 1), kSize = kVectors * kLanes;
    const int64_t size = stencil_.repeats * row_.inner, to = stencil_.first * row_.inner;
    const int64_t end = size - (kStride > 1);  // lanes that skip would read beyond the last window
    int64_t at = 0;
    if (end >= kLanes) {
      if constexpr (kVectors > 1) {
        for (; at + kSize <= end; at += kSize)
          cover<kLanes, kVectors, kStride>(at * kStride, to + at);
      }
      for (; at < end; at += kLanes) {
        const int64_t start = std::min(at, end - kLanes);
        cover<kLanes, 1, kStride>(start * kStride, to + start);
      }
      at = end;
    }
    for (; at < size; ++at) cover<1, 1>(at * kStride, to + at);
  }

 private:
  using T = typename R::T;
  using Value = typename R::Value;
  static constexpr int kLanes = R::kLanes;

  // Computes kVectors vectors of kCount elements.
  template <int kCount, int kVectors, int kStride = 1>
  TFOPS_INLINE void cover(int64_t from, int64_t to) const {
    constexpr int kSize = kCount * kVectors;
    T* const target = static_cast<T*>(row_.sides.target) + to;
    if (kCount > 1 && row_.prefetches) {
      for (int nth = 0; nth < stencil_.fresh_count; ++nth) {
        prefetch_ahead<kSize * kStride>(static_cast<const T*>(row_.sides.source) + from +
                                        stencil_.fresh[nth]);
        asm volatile("");  // GCC deletes a loop that only prefetches
      }
      if (!row_.streams) prefetch_ahead<kSize>(target);
    }
    Group<R, kCount, kVectors * kStride> group;
    group.template fold<false>(terms_, row_.sides.source, row_.sides.source_taps, from);
    constexpr std::make_integer_sequence<int, kCount> kEachLane;
    Vector<Value, kCount> totals[kVectors];
    TFOPS_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      const int first = k * kStride;
      totals[k] = every_nth<kStride>(group.totals[first], group.totals + first, kEachLane);
      if constexpr (R::kFold == Fold::kAverage) totals[k] /= divisor_;
      if constexpr (!R::kSums) totals[k] = without_negative_zero(totals[k]);
      if constexpr (R::kWritesTaps) {
        const auto taps = every_nth<kStride>(group.taps[first], group.taps + first, kEachLane);
        if constexpr (kCount == 1) {
          row_.sides.target_taps[to] = taps;
        } else {
          store_bytes<kCount, Value>(row_.sides.target_taps + to + k * kCount, taps);
        }
      }
    }
    if constexpr (!kIsInteger<T> && kSize % kStep == 0 && kStride == 1) {
      if (row_.streams) {
        TFOPS_UNROLL
        for (int k = 0; k < kVectors; k += kStep / kCount) {
          Step<Value> step;
          TFOPS_UNROLL
          for (int nth = 0; nth < kStep / kCount; ++nth) step[nth] = totals[k + nth];
          stream_step(target + k * kCount, step);
        }
        return;
      }
    }
    TFOPS_UNROLL
    for (int k = 0; k < kVectors; ++k) store<kCount>(target + k * kCount, totals[k]);
  }

  const PixelRow row_;
  const Stencil& stencil_;
  const Terms terms_;
  const Value divisor_;
};

template <class R, int kStride = is_transposed(R::kFold) ? 1 : kMaxLaneStride>
[[gnu::noinline]] void into_narrow_pixels(const PixelRow& row) {
  if constexpr (kStride > 1) {
    if (row.source_step < kStride * row.inner) return into_narrow_pixels<R, kStride - 1>(row);
  }
  for (const Stencil& stencil : row.stencils) {
    StencilLoops<R>(row, stencil).template along_pixels<kStride>();
  }
}

template <class R>
void into_pixels(const PixelRow& row) {
  if constexpr (!kIsInteger<typename R::T>) {
    if (row.inner < kWidePixel) return into_narrow_pixels<R>(row);
  }
  for (const Stencil& stencil : row.stencils) StencilLoops<R>(row, stencil).along_channels();
  if (row.stencils.empty()) finish_uncached_stores();
}

}  // namespace tfops::cpu::TFOPS_ISA
