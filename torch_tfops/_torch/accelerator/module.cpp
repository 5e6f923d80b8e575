// Takes the plain calls of primitives, from Python and from the dispatcher. Any other call goes to
// the Python rules. `__init__.py` describes these functions.
#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <cstring>
#include <map>

#include "backward.h"
#include "recycling.h"

namespace tfops {
namespace {

namespace py = pybind11;
using Objects = c10::ArrayRef<PyObject*>;

const Primitive& primitive_in(PyObject* capsule) {
  return *static_cast<const Primitive*>(PyCapsule_GetPointer(capsule, nullptr));
}

// Replaces the arguments on `stack` by the results.
void run(const Primitive& primitive, Stack& stack, Objects objects) {
  // The dispatcher would only come back to Python, but a profiler must see it pass.
  const auto is_meta = [](const IValue& x) { return x.isTensor() && x.toTensor().is_meta(); };
  if (primitive.portable && !at::hasCallbacks() &&
      std::none_of(stack.begin(), stack.end(), is_meta)) {
    at::AutoDispatchBelowAutograd below_autograd;
    const auto results = tensors_from(
        owned(PyObject_Vectorcall(primitive.portable, objects.data(), objects.size(), nullptr)));
    stack.assign(results.begin(), results.end());
  } else {
    py::gil_scoped_release release;
    call_kernel(primitive, stack);
  }
}

PyObject* call_plain(const Primitive& primitive, Stack& stack, Objects objects) {
  const Stack arguments = records(primitive, stack) ? stack : Stack();
  run(primitive, stack, objects);
  if (!arguments.empty()) record(primitive, arguments, stack);
  if (stack.size() == 1) return to_python(stack[0]).release();
  return tuple_of(stack.size(), [&](size_t index) { return to_python(stack[index]); }).release();
}

PyObject* call(PyObject* self, PyObject* const* first, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const Primitive& primitive = primitive_in(self);
  const Objects objects(first, count);
  Stack stack;
  if (!push_all(stack, primitive, objects)) {
    return PyObject_Vectorcall(primitive.in_python, first, count, nullptr);
  }
  try {
    return call_plain(primitive, stack, objects);
  } catch (const std::invalid_argument& error) {  // as `torch.ops` raises these two
    return PyErr_Format(PyExc_ValueError, "%s", error.what());
  } catch (const std::out_of_range& error) {
    return PyErr_Format(PyExc_IndexError, "%s", error.what());
  }
  END_HANDLE_TH_ERRORS
}

PyObject* attempt(PyObject* self, PyObject* const* first, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count > 1, "attempt takes dtypes, and then the op's arguments");
  const Primitive& primitive = primitive_in(self);
  const Objects objects(first + 1, count - 1);
  Stack stack;
  if (!push_all(stack, primitive, objects)) Py_RETURN_NONE;
  for (const IValue& value : stack) {
    if (!value.isTensor() || value.toTensor().is_cpu()) continue;
    if (!value.toTensor().is_cuda() || !primitive.has_cuda_kernels) Py_RETURN_NONE;
  }
  THPDtype* dtype = torch::getTHPDtype(stack[0].toTensor().scalar_type());
  if (PySet_Contains(first[0], reinterpret_cast<PyObject*>(dtype)) != 1) Py_RETURN_NONE;
  try {
    return call_plain(primitive, stack, objects);
  } catch (const std::invalid_argument&) {  // a refused argument, which the public op then names
  } catch (const std::out_of_range&) {
  }
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

// The Autograd kernel. A compiled graph records nothing, so its calls go straight on.
class PastAutograd : public c10::OperatorKernel {
 public:
  PastAutograd(const Primitive& primitive, DispatchKey key)
      : primitive_(primitive), in_python_(primitive.op.getComputedKernelForDispatchKey(key)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    const auto arguments = torch::jit::last(stack, primitive_.parameters.size());
    if (!is_plain(arguments) || records(primitive_, arguments)) {
      return in_python_.callBoxed(op, keys, stack);
    }
    at::AutoDispatchBelowAutograd below_autograd;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

 private:
  const Primitive& primitive_;
  c10::SafeKernelFunction in_python_;
};

// Never destroyed, since a node may outlive this file's statics.
auto& primitives = *new std::map<std::string, Primitive>();

PyObject* kept(py::object object) { return object.is_none() ? nullptr : object.release().ptr(); }

using Declared = std::tuple<py::str, size_t, int>;

py::tuple accelerate(const std::string& name, std::string node_name, std::vector<Declared> fields,
                     py::object in_python, py::object portable, py::object rules, py::object unused,
                     bool has_cuda_kernels) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  Primitive declared{op,          node_name,       {},
                     {},          kept(in_python), kept(portable),
                     kept(rules), kept(unused),    has_cuda_kernels};
  for (const c10::Argument& argument : op.schema().arguments()) {
    const auto optional = argument.type()->cast<c10::OptionalType>();
    const auto type = optional ? optional->getElementType() : argument.type();
    declared.parameters.push_back({type->kind(), optional != nullptr});
  }
  for (auto& [field, position, aspect] : fields) {
    declared.fields.push_back({kept(field), position, Aspect(aspect)});
  }
  TORCH_CHECK(std::max(fields.size(), declared.parameters.size()) <= 8 * sizeof(Flags));
  Primitive& primitive = primitives.insert_or_assign(name, declared).first->second;

  static auto& library = *new torch::Library(torch::Library::IMPL, "tfops", {}, __FILE__, __LINE__);
  for (const DispatchKey key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
    auto kernel = std::make_unique<PastAutograd>(primitive, key);
    library.impl(name.c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  }

  static PyMethodDef methods[] = {
      {"call", reinterpret_cast<PyCFunction>(call), METH_FASTCALL},
      {"attempt", reinterpret_cast<PyCFunction>(attempt), METH_FASTCALL}};
  const py::capsule self(&primitive);
  return py::make_tuple(
      py::reinterpret_steal<py::object>(PyCFunction_New(methods, self.ptr())),
      py::reinterpret_steal<py::object>(PyCFunction_New(methods + 1, self.ptr())));
}

void set_transpose(const std::string& name, const std::string& transpose, py::tuple arguments) {
  Primitive& primitive = primitives.at(name);
  primitive.transpose = &primitives.at(transpose);
  primitive.operands.clear();
  for (const py::handle argument : arguments) {
    const auto is_named = [&](const Field& field) {
      return argument.equal(py::handle(field.name));
    };
    const auto field = std::find_if(primitive.fields.begin(), primitive.fields.end(), is_named);
    if (argument.is(py::ellipsis())) {
      primitive.operands.emplace_back(Gradient{});
    } else if (field != primitive.fields.end()) {
      primitive.operands.emplace_back(std::in_place_type<size_t>, field - primitive.fields.begin());
    } else {
      primitive.operands.emplace_back(IValue(argument.cast<double>()));
    }
  }
}

bool is_ordinary_tensor(PyObject* value) {
  return has_plain_tensor_type(value) && nothing_watches() &&
         !at::impl::torch_function_mode_enabled() && is_plain(THPVariable_Unpack(value));
}

PyObject* is_ordinary(PyObject*, PyObject* value) {
  return PyBool_FromLong(is_ordinary_tensor(value));
}

// A small `clone` spends four fifths of its time in the dispatcher.
PyObject* copy_of(PyObject*, PyObject* value) {
  HANDLE_TH_ERRORS
  constexpr size_t kMostBytes = 1 << 16;  // torch shares larger copies among threads
  if (is_ordinary_tensor(value)) {
    const Tensor& x = THPVariable_Unpack(value);
    const bool is_recorded = x.requires_grad() && c10::GradMode::is_enabled();
    if (x.is_cpu() && !is_recorded && x.is_contiguous() && x.numel() && x.nbytes() <= kMostBytes) {
      at::TensorBase copy = at::detail::empty_strided_cpu(x.sizes(), x.strides(), x.scalar_type());
      std::memcpy(copy.mutable_data_ptr(), x.const_data_ptr(), x.nbytes());
      return THPVariable_Wrap(copy);
    }
  }
  return PyObject_CallMethod(value, "clone", nullptr);
  END_HANDLE_TH_ERRORS
}

}  // namespace
}  // namespace tfops

PYBIND11_MODULE(tfops_accelerator, module) {
  module.def("accelerate", &tfops::accelerate);
  module.def("set_transpose", &tfops::set_transpose);
  module.def("set_loop_variable_type", [](pybind11::type type) {
    tfops::loop_variable_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  });
  void (*recycle)(const at::Tensor*) = [](auto* tensor) { tfops::Recycler::get().supply(*tensor); };
  module.attr("recycler") = reinterpret_cast<uintptr_t>(recycle);
  module.def("release_kept_memory", [] { return tfops::Recycler::get().release(); });
  static PyMethodDef quick[] = {
      {"is_ordinary", tfops::is_ordinary, METH_O}, {"copy_of", tfops::copy_of, METH_O}, {}};
  PyModule_AddFunctions(module.ptr(), quick);
}
