// What a Python primitive declares, and the test of whether a call may skip its Python rules.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/object_ptr.h>

#include <string>
#include <variant>
#include <vector>

namespace tfops {

using at::Tensor;
using c10::DispatchKey, c10::DispatchKeySet, c10::IValue;
using Stack = std::vector<IValue>;

enum class Aspect { kWhole, kRows, kShape, kDtype };

// A saved value, which comes from a position among the arguments and then the results.
struct Field {
  PyObject* name;
  size_t position;
  Aspect aspect;
};

struct Parameter {
  c10::TypeKind kind;
  bool is_optional;
};

struct Gradient {};
// The gradient, the index of a field, or a constant.
using Operand = std::variant<Gradient, size_t, IValue>;

// These last as long as the process, and so do the Python objects in them. Null stands for None.
struct Primitive {
  c10::OperatorHandle op;
  std::string node_name;
  std::vector<Parameter> parameters;
  std::vector<Field> fields;
  PyObject* in_python;  // takes the calls that are not plain
  PyObject* portable;   // if the op has no other kernel
  PyObject* rules;      // the class with `vjp`, unless the results are constants
  PyObject* unused;
  bool has_cuda_kernels;
  const Primitive* transpose = nullptr;
  std::vector<Operand> operands;  // of the transpose
};

// Takes a new reference, or throws the error that Python has set.
inline THPObjectPtr owned(PyObject* object) {
  if (object) return THPObjectPtr(object);
  python_error error;
  error.persist();
  throw std::move(error);
}

inline bool has_only(DispatchKeySet keys, DispatchKeySet allowed) {
  return (keys - allowed).raw_repr() >> c10::num_backends == 0;  // the low bits name devices
}

// Every transform, dispatch mode and tracer switches on a key of its own.
inline bool nothing_watches() {
  return has_only(c10::impl::tls_local_dispatch_key_set().included_, c10::default_included_set);
}

inline bool is_autograd_off() {
  return c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality);
}

// Dense, with no wrapper, subclass or tangent.
inline bool is_plain(const Tensor& tensor) {
  static const DispatchKeySet kOrdinary{
      DispatchKey::Dense,       DispatchKey::ADInplaceOrView, DispatchKey::AutogradFunctionality,
      DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA,    DispatchKey::AutocastMPS,
      DispatchKey::AutocastXPU};
  return tensor.defined() && has_only(tensor.key_set(), kOrdinary) &&
         (is_autograd_off() || !tensor._fw_grad(/*level=*/0).defined());
}

inline bool is_plain(c10::ArrayRef<IValue> arguments) {
  return nothing_watches() && std::all_of(arguments.begin(), arguments.end(), [](const IValue& x) {
           return !x.isTensor() || is_plain(x.toTensor());
         });
}

// Whether autograd is to record a call with these plain arguments.
inline bool records(const Primitive& primitive, c10::ArrayRef<IValue> arguments) {
  return primitive.rules && c10::GradMode::is_enabled() && !is_autograd_off() &&
         std::any_of(arguments.begin(), arguments.end(),
                     [](const IValue& x) { return x.isTensor() && x.toTensor().requires_grad(); });
}

}  // namespace tfops
