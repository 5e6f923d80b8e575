// Adds up a row, in an order that no instruction set changes.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace tfops::cpu::TFOPS_ISA {

template <class Value, int kLanes>
TFOPS_INLINE Value sum_lanes(Vector<Value, kLanes> value) {
  if constexpr (kLanes == 2) {
    return value[0] + value[1];
  } else {
    Vector<Value, kLanes / 2> halves[2];
    std::memcpy(halves, &value, sizeof(value));
    return sum_lanes<Value, kLanes / 2>(halves[0] + halves[1]);
  }
}

// Adds up term(column) in eight running sums, so that every instruction set gives the same bits.
template <class Value, class Term>
TFOPS_INLINE Value sum_columns(int64_t width, const Term& term) {
  constexpr int kSums = 8, kLanes = std::min(kSums, kMaxLanes<Value>), kVectors = kSums / kLanes;
  Value total = 0;
  int64_t column = 0;
  if (width >= kSums) {
    Vector<Value, kLanes> sums[kVectors] = {};
    for (; column + kSums <= width; column += kSums) {
      TFOPS_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] +=
          term.template operator()<kLanes>(column + v * kLanes);
    }
    TFOPS_UNROLL for (int count = kVectors / 2; count > 0; count /= 2) {
      TFOPS_UNROLL for (int v = 0; v < count; ++v) sums[v] += sums[v + count];
    }
    total = sum_lanes<Value, kLanes>(sums[0]);
  }
  TFOPS_UNROLL for (int rest = 0; rest < kSums - 1; ++rest) {
    if (column + rest == width) break;
    total += term.template operator()<1>(column + rest);
  }
  return total;
}

}  // namespace tfops::cpu::TFOPS_ISA
