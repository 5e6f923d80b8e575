// The exponential of a scalar or vector, with the same bits on every instruction set.
#pragma once

#include <limits>

#include "cpu/simd.h"

namespace tfops::cpu::TFOPS_ISA {

// For x at most 0, or NaN. Splits x into n * log(2) + r, and scales r's Taylor series by 2^n.
template <class T, class V>
TFOPS_INLINE V exp_of_nonpositive(V x) {
  constexpr bool kSingle = sizeof(T) == 4;
  using Word = std::conditional_t<kSingle, uint32_t, uint64_t>;
  using Words = Vector<Word, sizeof(V) / sizeof(T)>;
  constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  constexpr int kDegree = kSingle ? 7 : 13;
  constexpr T kUnderflow = kSingle ? -104 : -746;
  // Adding this rounds to an integer, which is left in the low bits.
  constexpr T kRounder = T(3) * (Word{1} << (kFractionBits - 1));
  // log(2) in two parts, the first so short that its product with n is exact.
  constexpr T kLogHigh = kSingle ? 0x1.62ep-1 : 0x1.62e42feep-1;
  constexpr T kLogLow = 0.693147180559945309417232121458176568L - kLogHigh;
  // 2^n is built 2^64 times too large, so that it is a normal number even if the result is not.
  constexpr Word kBias = std::numeric_limits<T>::max_exponent - 1 + 64;

  const auto vanishes = x < kUnderflow;
  x = vanishes ? V{} : x;
  const V rounded = x * T(1.44269504088896340736) + kRounder, n = rounded - kRounder;
  const V r = (x - n * kLogHigh) - n * kLogLow;
  double factorial = 1;
  TFOPS_UNROLL for (int k = 2; k <= kDegree; ++k) factorial *= k;
  V series = V{} + T(1 / factorial);
  TFOPS_UNROLL for (int k = kDegree; k > 0; --k) {
    factorial /= k;
    series = series * r + T(1 / factorial);
  }
  const V power = std::bit_cast<V>(Words((std::bit_cast<Words>(rounded) + kBias) << kFractionBits));
  return vanishes ? V{} : series * power * T(0x1p-64);
}

}  // namespace tfops::cpu::TFOPS_ISA
