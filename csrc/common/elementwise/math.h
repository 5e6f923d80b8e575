// The functions of the gradient ops, for a scalar or a SIMD vector V of T, on any device.
#pragma once

#include "common/elementwise/call.h"

namespace tfops {

template <class V>
TFOPS_SHARED V conjugate(V value) {
  if constexpr (kIsComplex<V>) {
    return {value.real(), -value.imag()};
  } else {
    return value;
  }
}

// `point` is the function's input or output, as TensorFlow has it. `exp` is given nothing above 0.
template <Function kFunction, class T, class V, class Exp>
TFOPS_SHARED V gradient(V point, V grad, T alpha, const Exp& exp) {
  using enum Function;
  const V zero{}, one = zero + T(1);
  if constexpr (kFunction == kSqrt) {
    return grad == zero ? zero : T(0.5) * grad / conjugate(point);
  } else if constexpr (kFunction == kRsqrt) {
    const V y = conjugate(point);
    return grad == zero ? zero : T(-0.5) * (grad * y) * (y * y);
  } else if constexpr (kFunction == kReciprocal) {
    const V y = conjugate(point);
    return grad == zero ? zero : -grad * y * y;
  } else if constexpr (kFunction == kTanh) {
    return grad * (one - point * point);
  } else if constexpr (kFunction == kSigmoid) {
    return grad * point * (one - point);
  } else if constexpr (kFunction == kSoftplus) {
    const V small = exp(point < -point ? point : -point);
    return grad * (point < zero ? small : one) / (one + small);
  } else if constexpr (kFunction == kSoftsign) {
    const V denominator = one + (point < zero ? -point : point);
    return grad / (denominator * denominator);
  } else if constexpr (kFunction == kRelu) {
    return grad * (point > zero ? one : zero);
  } else if constexpr (kFunction == kRelu6) {
    return grad * (point > zero && point < T(6) ? one : zero);
  } else if constexpr (kFunction == kElu) {
    return grad * (point < zero ? point + one : one);
  } else if constexpr (kFunction == kSelu) {
    return grad * (point >= zero ? zero + T(1.0507009873554805) : point + T(1.7580993408473769));
  } else {
    static_assert(kFunction == kLeakyRelu);
    return point > zero ? grad : grad * alpha;
  }
}

// Calls visit.template operator()<function>(), if `function` is defined for T.
template <class T, int kIndex = 0, class Visit>
TFOPS_SHARED void visit_function(Function function, const Visit& visit) {
  if constexpr (kIndex < kFunctionCount) {
    if constexpr (is_defined<T>(Function(kIndex))) {
      if (function == Function(kIndex)) return visit.template operator()<Function(kIndex)>();
    }
    visit_function<T, kIndex + 1>(function, visit);
  }
}

}  // namespace tfops
