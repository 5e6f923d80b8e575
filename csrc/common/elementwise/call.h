// What the elementwise kernels are told. They fill a dense output, in the order of its memory.
#pragma once

#include "common/dtypes.h"
#include "common/macros.h"

namespace tfops {

// Each is the gradient of the function of that name.
enum class Function {
  kSqrt,
  kRsqrt,
  kReciprocal,
  kTanh,
  kSigmoid,
  kSoftplus,
  kSoftsign,
  kRelu,
  kRelu6,
  kElu,
  kSelu,
  kLeakyRelu,
};

constexpr std::string_view kFunctionNames[] = {"sqrt",    "rsqrt",    "reciprocal", "tanh",
                                               "sigmoid", "softplus", "softsign",   "relu",
                                               "relu6",   "elu",      "selu",       "leaky_relu"};
constexpr int kFunctionCount = std::size(kFunctionNames);

template <class T>
constexpr bool is_defined(Function function) {
  if (kIsInteger<T>) return function == Function::kRelu || function == Function::kRelu6;
  return !kIsComplex<T> || function <= Function::kSigmoid;
}

// An input with any strides, which may be 0. Dimensions that follow each other in memory are one.
struct Operand {
  struct Dim {
    int64_t size, stride;
  };

  const void* data;
  int rank;
  Dim dims[63];  // innermost first; more than this, of size 2 or more, would overflow the count

  // Where the element that belongs to the output's element `index` is.
  TFOPS_SHARED int64_t offset(int64_t index) const {
    int64_t offset = 0;
    for (int dim = 0; dim < rank - 1; ++dim) {
      offset += index % dims[dim].size * dims[dim].stride;
      index /= dims[dim].size;
    }
    return offset + index * dims[rank - 1].stride;
  }
};

struct GradCall {
  static constexpr const char* op = "_elementwise_grad";
  ScalarType dtype;
  int32_t device_index;
  Function function;
  double alpha;
  int64_t count;
  void* out;
  Operand point, grad;
};

}  // namespace tfops
