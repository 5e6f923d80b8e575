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

// NaN wins in any order.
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
    if constexpr (std::is_same_v<V, float>) {  // one instruction in place of four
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
      return term != term ? term : best;
    }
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
