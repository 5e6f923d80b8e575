// The arithmetic of the segment ops, on scalars or SIMD vectors, and the choice of reducer.
#pragma once

#include <cmath>

#include "common/reducers.h"
#include "common/segment/call.h"

namespace tfops {

// What a mean or sqrt_n divides by.
template <class Real>
TFOPS_SHARED Real divisor(Reduction reduction, int64_t count) {
  const Real rows = count > 0 ? count : 1;
  return reduction == Reduction::kSqrtN ? std::sqrt(rows) : rows;
}

template <class V>
TFOPS_SHARED V conjugate(V value) {
  if constexpr (kIsComplex<V>) {
    return V(value.real(), -value.imag());
  } else {
    return value;
  }
}

struct Unchanged {
  template <class V>
  TFOPS_SHARED V operator()(V value) const {
    return value;
  }
};

struct OneIfEqual {
  template <class V>
  TFOPS_SHARED V operator()(V x, V target) const {
    return x == target ? V{} + 1 : V{};
  }
};

// Selects rather than multiplies, so that a NaN in `value` reaches only the winners.
struct ValueIfEqual {
  template <class V>
  TFOPS_SHARED V operator()(V value, V x, V target) const {
    return x == target ? value : V{};
  }
};

struct OneIfZeroElseSelf {
  template <class V>
  TFOPS_SHARED V operator()(V x) const {
    return x == V{} ? V{} + 1 : x;
  }
};

// The exponent of a softmax's term. Infinities that tie for the largest get equal shares.
struct BelowLargest {
  template <class V>
  TFOPS_SHARED V operator()(V x, V largest) const {
    return x == V{} + INFINITY ? V{} : x - largest;
  }
};

// The terms of a fully masked segment add up to 0.
struct ShareOfTotal {
  template <class V>
  TFOPS_SHARED V operator()(V term, V total) const {
    return term / OneIfZeroElseSelf{}(total);
  }
};

struct Product {
  template <class V>
  TFOPS_SHARED V operator()(V a, V b) const {
    return a * b;
  }
};

// `expected` is the segment's sum of value * softmax.
struct TimesSoftmaxJacobian {
  template <class V>
  TFOPS_SHARED V operator()(V value, V softmax, V expected) const {
    return softmax * (value - expected);
  }
};

// Calls visit.template operator()<T>() for float32 or float64, which is all that the rarer kernels
// are built for. Python widens half types for them.
template <class Visit>
void visit_wide_float(const SegmentCall& call, const Visit& visit) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (std::is_floating_point_v<T>) {
      visit.template operator()<T>();
    } else {
      fail(call.op, ": this kernel takes float32 or float64, got ", dtype_name(call.dtype));
    }
  });
}

// Calls visit.template operator()<Reducer, T>() for a gather that has weights and no gate.
template <class Visit>
void visit_weighted_reducer(const SegmentCall& call, const Visit& visit) {
  if (call.reduction == Reduction::kSum) {
    return visit_dtype(call.dtype, call.op, [&]<class T>() {
      if constexpr (std::is_floating_point_v<Accumulator<T>>)
        visit.template operator()<Sum<Accumulator<T>>, T>();
    });
  }
  visit_wide_float(call, [&]<class T>() {
    if (call.reduction == Reduction::kProd) return visit.template operator()<Prod<T>, T>();
    if (call.reduction == Reduction::kMin) return visit.template operator()<Min<T>, T>();
    visit.template operator()<Max<T>, T>();
  });
}

// Calls visit.template operator()<T>() with the element type for a sum, mean or sqrt_n.
// A complex row is a real row of twice the width there, and `call` is rewritten to say so.
template <class Visit>
void visit_linear_dtype(SegmentCall& call, const Visit& visit) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (kIsComplex<T>) {
      call.width *= 2;
      call.whole_width *= 2;
      call.values.stride *= 2;
      visit.template operator()<typename T::value_type>();
    } else {
      visit.template operator()<T>();
    }
  });
}

// Sums and products wrap alike for signed and unsigned integers, and only unsigned may overflow.
template <class T>
using Wrapping =
    typename std::conditional_t<kIsInteger<T>, std::make_unsigned<T>, std::type_identity<T>>::type;

// Calls visit.template operator()<Reducer, In, Out>() with the types that compute `call`.
template <class Visit>
void visit_reducer(SegmentCall& call, const Visit& visit) {
  if (is_linear(call.reduction)) {
    return visit_linear_dtype(call, [&]<class T>() {
      if constexpr (kIsInteger<T>) {
        if (is_average(call.reduction)) {
          return visit.template operator()<Sum<uint64_t>, T, Quotient<T>>();
        }
      }
      visit.template operator()<Sum<Accumulator<Wrapping<T>>>, Wrapping<T>, Wrapping<T>>();
    });
  }
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if (call.reduction == Reduction::kProd) {
      visit.template operator()<Prod<Accumulator<Wrapping<T>>>, Wrapping<T>, Wrapping<T>>();
    } else if constexpr (!kIsComplex<T>) {
      if (call.reduction == Reduction::kMin) return visit.template operator()<Min<T>, T, T>();
      visit.template operator()<Max<T>, T, T>();
    }
  });
}

// The mean or sqrt_n of integers of type In, from their 64-bit wrapping sum.
template <class In>
TFOPS_SHARED Quotient<In> integer_average(uint64_t sum, double divisor) {
  using Wide = std::conditional_t<std::is_signed_v<In>, int64_t, uint64_t>;
  return static_cast<double>(static_cast<Wide>(sum)) / divisor;
}

}  // namespace tfops
