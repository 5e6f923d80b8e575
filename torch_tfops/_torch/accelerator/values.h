// Between Python's objects and the dispatcher's values.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/autograd/python_variable.h>

#include <optional>

#include "primitive.h"

namespace tfops {

inline std::optional<int64_t> exact_integer(PyObject* object) {
  if (!PyLong_CheckExact(object)) return {};
  int overflows;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflows);
  return overflows ? std::nullopt : std::optional(value);
}

// The class of an eager loop's variables, which differs from Tensor only in `+=` and its kin.
inline PyTypeObject* loop_variable_type = nullptr;

inline bool has_plain_tensor_type(PyObject* object) {
  return THPVariable_CheckExact(object) || Py_TYPE(object) == loop_variable_type;
}

// Takes only the very type that the schema names. Python's rules know what to do with any other.
inline bool push(Stack& stack, Parameter parameter, PyObject* object) {
  if (object == Py_None) return stack.emplace_back(), parameter.is_optional;
  switch (parameter.kind) {
    case c10::TypeKind::TensorType:
      if (!has_plain_tensor_type(object)) return false;
      return stack.emplace_back(THPVariable_Unpack(object)), true;
    case c10::TypeKind::IntType: {
      const auto value = exact_integer(object);
      return stack.emplace_back(value), value.has_value();
    }
    case c10::TypeKind::FloatType:
      if (!PyFloat_CheckExact(object)) return false;
      return stack.emplace_back(PyFloat_AS_DOUBLE(object)), true;
    case c10::TypeKind::BoolType:
      return stack.emplace_back(object == Py_True), PyBool_Check(object);
    case c10::TypeKind::StringType:
      if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_ASCII(object)) return false;
      return stack.emplace_back(
                 std::string(PyUnicode_AsUTF8(object), PyUnicode_GET_LENGTH(object))),
             true;
    case c10::TypeKind::ListType: {
      if (!PyList_CheckExact(object)) return false;
      c10::List<int64_t> list;
      list.reserve(PyList_GET_SIZE(object));
      for (Py_ssize_t index = 0; index < PyList_GET_SIZE(object); ++index) {
        const auto value = exact_integer(PyList_GET_ITEM(object, index));
        if (!value) return false;
        list.push_back(*value);
      }
      return stack.emplace_back(std::move(list)), true;
    }
    default:
      return false;
  }
}

// Fills `stack`, and tells whether the call is plain.
inline bool push_all(Stack& stack, const Primitive& primitive, c10::ArrayRef<PyObject*> objects) {
  if (objects.size() != primitive.parameters.size()) return false;
  stack.reserve(objects.size());
  for (size_t index = 0; index < objects.size(); ++index) {
    if (!push(stack, primitive.parameters[index], objects[index])) return false;
  }
  return !at::impl::torch_function_mode_enabled() && is_plain(stack);
}

template <class Item>
THPObjectPtr tuple_of(size_t size, const Item& item) {
  THPObjectPtr tuple = owned(PyTuple_New(size));
  for (size_t index = 0; index < size; ++index) {
    PyTuple_SET_ITEM(tuple.get(), index, item(index).release());
  }
  return tuple;
}

inline THPObjectPtr to_python(const IValue& value) {
  if (value.isTensor()) return owned(THPVariable_Wrap(value.toTensor()));
  if (value.isNone()) return owned(Py_NewRef(Py_None));
  if (value.isInt()) return owned(PyLong_FromLongLong(value.toInt()));
  if (value.isDouble()) return owned(PyFloat_FromDouble(value.toDouble()));
  if (value.isBool()) return owned(PyBool_FromLong(value.toBool()));
  if (value.isString()) return owned(PyUnicode_FromString(value.toStringRef().c_str()));
  const auto items = value.toListRef();
  return owned(
      PySequence_List(tuple_of(items.size(), [&](size_t i) { return to_python(items[i]); })));
}

// The tensor, or the tuple of tensors and None, that a rule returned.
inline std::vector<Tensor> tensors_from(PyObject* result) {
  const bool is_tuple = PyTuple_Check(result);
  std::vector<Tensor> tensors(is_tuple ? PyTuple_GET_SIZE(result) : 1);
  for (size_t index = 0; index < tensors.size(); ++index) {
    PyObject* item = is_tuple ? PyTuple_GET_ITEM(result, index) : result;
    if (item == Py_None) continue;
    TORCH_CHECK_TYPE(THPVariable_Check(item), "a rule returned ", Py_TYPE(item)->tp_name);
    tensors[index] = THPVariable_Unpack(item);
  }
  return tensors;
}

}  // namespace tfops
