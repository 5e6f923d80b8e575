// A reducer is an identity and an associative `combine`. `combine` takes scalars or SIMD vectors.
#pragma once

#include <limits>
#include <type_traits>

#include "common/dtypes.h"
#include "common/macros.h"

namespace tfops {

template <class T>
struct Sum {
  using Value = T;
  // A long running sum of floats stops growing, so kernels must add it up in blocks.
  static constexpr bool kStalls = !kIsInteger<T>;
  static TFOPS_SHARED T identity() { return T(0); }
  template <class V>
  static TFOPS_SHARED V combine(V total, V term) {
    return total + term;
  }
};

template <class T>
struct Prod {
  using Value = T;
  static constexpr bool kStalls = false;
  static TFOPS_SHARED T identity() { return T(1); }
  template <class V>
  static TFOPS_SHARED V combine(V total, V term) {
    if constexpr (kIsInteger<V>) {
      return 1u * total * term;  // uint16 would promote to int, whose overflow is undefined
    } else {
      return total * term;
    }
  }
};

// NaN wins in any order, and 0.0 counts as larger than -0.0, so no order changes the result.
template <class Stored, bool kLargest>
struct Extremum {
  using Value = Accumulator<Stored>;
  static constexpr bool kStalls = false;
  static TFOPS_SHARED Value finite_limit() {
    return kLargest ? std::numeric_limits<Stored>::lowest() : std::numeric_limits<Stored>::max();
  }
  static TFOPS_SHARED Value identity() {
    if constexpr (kIsInteger<Value>) {
      return finite_limit();
    } else {
      return (kLargest ? -1 : 1) * std::numeric_limits<Value>::infinity();
    }
  }
  template <class V>
  static TFOPS_SHARED V combine(V total, V term) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<V, float>) {  // the same, in one instruction
      if constexpr (kLargest) {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(total) : "f"(term));
      } else {
        asm("min.NaN.f32 %0, %0, %1;" : "+f"(total) : "f"(term));
      }
      return total;
    }
#endif
    V best;
    if constexpr (kLargest) {
      best = term > total ? term : total;
    } else {
      best = term < total ? term : total;
    }
    if constexpr (kIsInteger<Value>) {
      return best;
    } else {
      return term != term ? term : with_sign_of(best, term);
    }
  }

 private:
  // A max is negative only if `term` is, and a min is whenever `term` is. Of numbers, this
  // changes only zeros.
  template <class V>
  static TFOPS_SHARED V with_sign_of(V best, V term) {
    using Scalar = std::conditional_t<sizeof(V) == 4, int32_t, int64_t>;
    using Bits = std::conditional_t<std::is_arithmetic_v<V>, Scalar, decltype(best < term)>;
    const Bits sign = __builtin_bit_cast(Bits, -V{});
    const Bits kept = __builtin_bit_cast(Bits, best), other = __builtin_bit_cast(Bits, term);
    return __builtin_bit_cast(V, kLargest ? kept & (other | ~sign) : kept | (other & sign));
  }
};

template <class Reducer>
constexpr bool kStartsAtInfinity = false;
template <class Stored, bool kLargest>
constexpr bool kStartsAtInfinity<Extremum<Stored, kLargest>> = !kIsInteger<Stored>;

template <class Stored>
using Min = Extremum<Stored, false>;
template <class Stored>
using Max = Extremum<Stored, true>;

}  // namespace tfops
