// The one list of dtypes. Every kernel is instantiated through visit_dtype.
#pragma once

#include <torch/headeronly/core/ScalarType.h>

#include <cmath>
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "common/errors.h"

// setup.py reads the names from these lines.
#define TFOPS_FOR_EACH_DTYPE(X)                \
  X("float16", Half, Half)                     \
  X("bfloat16", BFloat16, BFloat16)            \
  X("float32", Float, float)                   \
  X("float64", Double, double)                 \
  X("int8", Char, int8_t)                      \
  X("int16", Short, int16_t)                   \
  X("int32", Int, int32_t)                     \
  X("int64", Long, int64_t)                    \
  X("uint8", Byte, uint8_t)                    \
  X("uint16", UInt16, uint16_t)                \
  X("uint32", UInt32, uint32_t)                \
  X("uint64", UInt64, uint64_t)                \
  X("complex64", ComplexFloat, Complex<float>) \
  X("complex128", ComplexDouble, Complex<double>)

namespace tfops {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;
using torch::headeronly::ScalarType;
template <class T>
using Complex = torch::headeronly::complex<T>;

#ifdef __AVX512F__
// GCC fuses the steps of a complex product or quotient if the instruction set can, whatever
// -ffp-contract says, and would then round unlike the other sets. It cannot see through these.
template <class T>
[[gnu::always_inline]] inline T unfused(T value) {
  asm("" : "+v"(value));
  return value;
}

template <std::floating_point T>
[[gnu::always_inline]] inline Complex<T> operator*(const Complex<T>& a, const Complex<T>& b) {
  return {unfused(a.real() * b.real()) - unfused(a.imag() * b.imag()),
          unfused(a.real() * b.imag()) + unfused(a.imag() * b.real())};
}

// Smith's method, which torch's operator uses too.
template <std::floating_point T>
[[gnu::always_inline]] inline Complex<T> operator/(const Complex<T>& a, const Complex<T>& b) {
  const T real = unfused(a.real()), imag = unfused(a.imag());  // which may be products themselves
  if (b == Complex<T>{}) return {real / T{}, imag / T{}};
  if (std::abs(b.real()) >= std::abs(b.imag())) {
    const T slope = b.imag() / b.real(), scale = 1 / (b.real() + b.imag() * slope);
    return {(real + unfused(imag * slope)) * scale, (imag - unfused(real * slope)) * scale};
  }
  const T slope = b.real() / b.imag(), scale = 1 / (b.imag() + b.real() * slope);
  return {(unfused(real * slope) + imag) * scale, (unfused(imag * slope) - real) * scale};
}
#endif

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;
template <class T>
constexpr bool kIsComplex = std::is_same_v<T, Complex<float>> || std::is_same_v<T, Complex<double>>;
template <class T>
constexpr bool kIsInteger = std::is_integral_v<T>;

// The type that arithmetic on T is done in.
template <class T>
using Accumulator = std::conditional_t<kIsHalf<T>, float, T>;

// TensorFlow's true division: the result type of a mean of T.
template <class T>
using Quotient =
    std::conditional_t<kIsInteger<T>, std::conditional_t<sizeof(T) <= 2, float, double>, T>;

// The build defines TFOPS_DTYPES as a string of names, each followed by a comma.
constexpr bool is_built(std::string_view name) {
  for (std::string_view rest = TFOPS_DTYPES; !rest.empty();) {
    const size_t comma = rest.find(',');
    if (rest.substr(0, comma) == name) return true;
    rest.remove_prefix(comma + 1);
  }
  return false;
}

inline std::string dtype_name(ScalarType dtype) {
  switch (dtype) {
#define TFOPS_CASE(name, tag, type) \
  case ScalarType::tag:             \
    return name;
    TFOPS_FOR_EACH_DTYPE(TFOPS_CASE)
#undef TFOPS_CASE
    default:
      return torch::headeronly::toString(dtype);
  }
}

// Calls visit.template operator()<T>() with the C++ type of `dtype`.
template <class Visit>
void visit_dtype(ScalarType dtype, const char* op, const Visit& visit) {
  switch (dtype) {
#define TFOPS_CASE(name, tag, type)                                         \
  case ScalarType::tag:                                                     \
    if constexpr (is_built(name)) return visit.template operator()<type>(); \
    break;
    TFOPS_FOR_EACH_DTYPE(TFOPS_CASE)
#undef TFOPS_CASE
    default:
      fail(op, ": dtype ", dtype_name(dtype), " is not supported");
  }
  fail<std::runtime_error>(op, ": this build has no ", dtype_name(dtype),
                           " kernels; reinstall with that dtype in TFOPS_DTYPES, or with "
                           "TFOPS_DTYPES unset");
}

}  // namespace tfops
