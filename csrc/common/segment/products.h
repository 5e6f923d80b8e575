// The product of a segment's other elements, on scalars or SIMD vectors. It is the whole product
// over this element, with the exponents kept apart so that the whole can have any size.
#pragma once

#include <algorithm>
#include <limits>

#include "common/segment/math.h"

namespace tfops {

// Real is V without an imaginary part, Lane is one element of that, and Bits holds a Real's bits.
template <class V>
struct PartsOf {
  using Real = V;
  using Lane = V;
  using Bits = std::conditional_t<sizeof(V) == 4, uint32_t, uint64_t>;
};
template <class T>
struct PartsOf<Complex<T>> : PartsOf<T> {};
#ifndef __CUDACC__
template <class V>
  requires requires(V vector) { vector[0]; }
struct PartsOf<V> {
  using Real = V;
  using Lane = std::remove_cvref_t<decltype(V{}[0])>;
  typedef typename PartsOf<Lane>::Bits Bits __attribute__((vector_size(sizeof(V))));
};
#endif

// mantissa * 2^exponent, where the mantissa is NaN or of about the size of 2 to 4.
template <class V>
struct Scaled {
  using Real = typename PartsOf<V>::Real;
  using Lane = typename PartsOf<V>::Lane;
  using Bits = typename PartsOf<V>::Bits;

  // The exponents of 0 and infinity, so far apart that neither is lost among other factors.
  static constexpr int kOfZero = -(1 << 18), kOfInfinity = 1 << 15, kLargestFinite = 1 << 13;

  V mantissa;
  Real exponent;

  static TFOPS_SHARED Scaled of(V x) {
    constexpr Lane kSmallest = std::numeric_limits<Lane>::min();
    const Real size = size_of(x), zero{};
    const auto is_small = size < kSmallest;
    Scaled scaled = of_normal(times(x, is_small ? zero + Lane(0x1p64) : zero + 1));
    scaled.exponent -= is_small ? zero + 64 : zero;
    scaled = {x == V{} ? V{} + 2 : scaled.mantissa, x == V{} ? zero + kOfZero : scaled.exponent};
    if constexpr (!kIsComplex<V>) {
      const auto is_infinite = size > std::numeric_limits<Lane>::max();
      scaled = {is_infinite ? (x < 0 ? zero - 2 : zero + 2) : scaled.mantissa,
                is_infinite ? zero + kOfInfinity : scaled.exponent};
    }
    return scaled;
  }

  static TFOPS_SHARED Scaled of_normal(V x) {
    const Bits field = __builtin_bit_cast(Bits, size_of(x)) << 1 >> (kFraction + 1);
    const Real biased = __builtin_bit_cast(Real, field | __builtin_bit_cast(Bits, Real{} + kWhole));
    const Real exponent = biased - (kWhole + kBias + 1);
    return {times(x, power_of_two(-exponent)), exponent};
  }

  // Each side takes half of the exponent, so only the division rounds, as in a plain quotient.
  TFOPS_SHARED V over(Scaled divisor) const {
    const Real shift = clamp(exponent - divisor.exponent, 2 * (kBias - 7));
    const Real half = (shift * Lane(0.5) + 3 * kWhole / 2) - 3 * kWhole / 2;
    return times(mantissa, power_of_two(half)) /
           times(divisor.mantissa, power_of_two(half - shift));
  }

  static TFOPS_SHARED Real clamp(Real value, Lane limit) {
    value = value < limit ? value : Real{} + limit;
    return value > -limit ? value : Real{} - limit;
  }

 private:
  static constexpr int kFraction = std::numeric_limits<Lane>::digits - 1;
  static constexpr int kBias = std::numeric_limits<Lane>::max_exponent - 1;
  // A small whole number that is added to this ends up in the lowest bits.
  static constexpr Lane kWhole = uint64_t{1} << kFraction;

  static TFOPS_SHARED Real power_of_two(Real exponent) {
    return __builtin_bit_cast(Real, __builtin_bit_cast(Bits, exponent + (kWhole + kBias))
                                        << kFraction);
  }

  static TFOPS_SHARED Real magnitude(Real x) {
    return __builtin_bit_cast(Real, __builtin_bit_cast(Bits, x) << 1 >> 1);
  }

  static TFOPS_SHARED Real size_of(V x) {
    if constexpr (kIsComplex<V>) {
      const Real real = magnitude(x.real()), imag = magnitude(x.imag());
      return real > imag ? real : imag;
    } else {
      return magnitude(x);
    }
  }

  static TFOPS_SHARED V times(V x, Real factor) {
    if constexpr (kIsComplex<V>) {
      return {x.real() * factor, x.imag() * factor};
    } else {
      return x * factor;
    }
  }
};

// A reducer for products of any size. Zeros and infinities are counted apart, so that the exponent
// of the other factors stays exact.
template <class V>
struct ScaledProd {
  using Real = typename PartsOf<V>::Real;
  using Number = Scaled<V>;

  struct alignas(std::max<size_t>(alignof(V), 16)) Value {  // as CUDA's packs are
    V mantissa;
    Real exponent, zeros, infinities;
  };

  static TFOPS_SHARED Value identity() { return {V{} + 1, Real{}, Real{}, Real{}}; }

  static TFOPS_SHARED Value factor(V x) {
    const Number number = Number::of(x);
    const auto is_zero = number.exponent == Number::kOfZero;
    const auto is_infinite = number.exponent == Number::kOfInfinity;
    const Real zero{};
    return {number.mantissa, (is_zero | is_infinite) ? zero : number.exponent,
            is_zero ? zero + 1 : zero, is_infinite ? zero + 1 : zero};
  }

  static TFOPS_SHARED Value combine(Value a, Value b) {
    const Number product = Number::of_normal(a.mantissa * b.mantissa);
    const Real exponent = a.exponent + (b.exponent + product.exponent);
    // An exponent too large to count exactly runs away, as a plain product would.
    return {product.mantissa, exponent * exponent > 0x1p46f ? 2 * exponent : exponent,
            a.zeros + b.zeros, a.infinities + b.infinities};
  }

  static TFOPS_SHARED Number total(Value value) {
    return {value.mantissa, Number::clamp(value.exponent, Number::kLargestFinite) +
                                Number::clamp(value.zeros, 2) * Number::kOfZero +
                                Number::clamp(value.infinities, 2) * Number::kOfInfinity};
  }
};

}  // namespace tfops
