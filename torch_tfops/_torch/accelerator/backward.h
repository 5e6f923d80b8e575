// The one autograd node of all primitives. It holds a call's saved fields, and knows no formula:
// it calls the primitive's declared transpose, or else its `vjp`.
#pragma once

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <mutex>

#include "values.h"

namespace tfops {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

// A bit for each argument, or for each field.
using Flags = uint64_t;

inline void call_kernel(const Primitive& primitive, Stack& stack) {
  at::AutoDispatchBelowAutograd below_autograd;
  primitive.op.callBoxed(stack);
}

inline void record(const Primitive&, const Stack& arguments, const Stack& results);

inline variable_list call_transpose(const Primitive& primitive, const Stack& saved,
                                    const Tensor& grad) {
  const Primitive& transpose = *primitive.transpose;
  Stack stack;
  stack.reserve(transpose.parameters.size());
  for (const Operand& operand : primitive.operands) {
    if (const size_t* field = std::get_if<size_t>(&operand)) {
      stack.push_back(saved[*field]);
    } else {
      stack.push_back(std::holds_alternative<Gradient>(operand) ? grad : std::get<IValue>(operand));
    }
  }
  if (!is_plain(stack)) {
    transpose.op.callBoxed(stack);
  } else if (records(transpose, stack)) {
    const Stack arguments = stack;
    call_kernel(transpose, stack);
    record(transpose, arguments, stack);
  } else {
    call_kernel(transpose, stack);
  }
  return c10::fmap(stack, [](const IValue& result) { return result.toTensor(); });
}

inline variable_list call_vjp(const Primitive& primitive, const Stack& saved, Flags needs,
                              const variable_list& grads) {
  pybind11::gil_scoped_acquire gil;
  static PyObject* const kVjp = PyUnicode_InternFromString("vjp");
  static PyObject* const kArguments = PyUnicode_InternFromString("Arguments");  // a named tuple
  const auto rules = reinterpret_cast<PyTypeObject*>(primitive.rules);
  THPObjectPtr self = owned(rules->tp_new(rules, owned(PyTuple_New(0)), nullptr));
  for (size_t index = 0; index < saved.size(); ++index) {
    const Field& field = primitive.fields[index];
    THPObjectPtr value = field.aspect == Aspect::kDtype
                             ? owned(Py_NewRef(torch::getTHPDtype(saved[index].toScalarType())))
                             : to_python(saved[index]);
    if (PyObject_SetAttr(self, field.name, value) < 0) owned(nullptr);
  }
  THPObjectPtr arguments = tuple_of(1 + grads.size(), [&](size_t index) {
    if (index > 0) return to_python(grads[index - 1]);
    const auto flag = [&](size_t argument) { return to_python(bool(needs >> argument & 1)); };
    THPObjectPtr type = owned(PyObject_GetAttr(primitive.rules, kArguments));
    THPObjectPtr flags =
        tuple_of(1, [&](size_t) { return tuple_of(primitive.parameters.size(), flag); });
    return owned(PyTuple_Type.tp_new(reinterpret_cast<PyTypeObject*>(type.get()), flags, nullptr));
  });
  return tensors_from(
      owned(PyObject_Call(owned(PyObject_GetAttr(self, kVjp)), arguments, nullptr)));
}

// Returns `count` gradients, for the first arguments.
inline variable_list gradients(const Primitive& primitive, Stack saved, Flags needs, size_t count,
                               const variable_list& grads) {
  variable_list found;
  const bool has_later = std::any_of(grads.begin() + 1, grads.end(), std::mem_fn(&Tensor::defined));
  if (primitive.transpose && needs & 1 && grads[0].defined() && !has_later) {
    found = call_transpose(primitive, saved, grads[0]);
  } else if (needs && (grads[0].defined() || has_later)) {
    found = call_vjp(primitive, saved, needs, grads);
  }
  found.resize(count);
  for (size_t index = 0; index < count; ++index) {
    if (!(needs >> index & 1)) found[index].reset();
  }
  return found;
}

class Backward : public autograd::Node {
 public:
  Backward(const Primitive& primitive, autograd::edge_list&& edges)
      : Node(std::move(edges)), primitive_(primitive), constants_(primitive.fields.size()) {}

  void save(size_t index, const IValue& value, bool is_result) {
    if (!value.isTensor()) {
      constants_[index] = value;
      return;
    }
    const Tensor& tensor = value.toTensor();
    switch (primitive_.fields[index].aspect) {
      case Aspect::kRows:
        constants_[index] = tensor.size(0);
        break;
      case Aspect::kShape:
        constants_[index] = tensor.sizes();
        break;
      case Aspect::kDtype:
        constants_[index] = tensor.scalar_type();
        break;
      case Aspect::kWhole:
        is_result &= tensor.requires_grad();
        tensors_.push_back({index, is_result, autograd::SavedVariable(tensor, is_result)});
    }
  }

  std::string name() const override { return primitive_.node_name; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (Saved& saved : tensors_) saved.variable.reset_data();
  }

  // Compiled autograd sees one opaque call, which is specialised to the constants.
  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    args.collect(c10::str(name(), c10::ArrayRef(constants_), needs()));
    for (const Saved& saved : tensors_) {
      args.collect(saved.index);
      args.collect(saved.variable, saved.is_result);
    }
  }

  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& swap) override {
    Stack tensors;
    std::vector<size_t> places;
    for (Saved& saved : tensors_) {
      swap.before(saved.variable);
      tensors.emplace_back(saved.variable.unpack(getptr()));
      swap.after(saved.variable);
      places.push_back(saved.index);
    }
    auto run = [&primitive = primitive_, constants = constants_, places, needs = needs(),
                count = num_outputs()](const variable_list& grads, const Stack& tensors) {
      Stack saved = constants;
      for (size_t index = 0; index < places.size(); ++index) saved[places[index]] = tensors[index];
      return gradients(primitive, std::move(saved), needs, count, grads);
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string bound =
        compiler->bind_function(swap.get_py_compiler(), name(), run,
                                std::vector<at::TypePtr>(tensors.size(), at::TensorType::get()),
                                /*is_custom_function=*/true, /*is_traceable=*/false);
    auto metadata = compiled::get_input_metadata(next_edges());
    return compiler->call_function(swap.get_py_compiler(), "apply_functional", bound, grads,
                                   tensors,
                                   compiled::IValuePacker<decltype(metadata)>::pack(metadata));
  }

 private:
  struct Saved {
    size_t index;
    bool is_result;
    autograd::SavedVariable variable;
  };

  Flags needs() const {
    Flags needs = 0;
    for (size_t index = 0; index < num_outputs(); ++index) {
      needs |= Flags{task_should_compute_output(index)} << index;
    }
    return needs;
  }

  variable_list apply(variable_list&& grads) override {
    Stack saved = constants_;
    {
      const std::lock_guard lock(mutex_);
      for (const Saved& tensor : tensors_) saved[tensor.index] = tensor.variable.unpack(getptr());
    }
    return gradients(primitive_, std::move(saved), needs(), num_outputs(), grads);
  }

  const Primitive& primitive_;
  Stack constants_;
  std::vector<Saved> tensors_;
};

// Torch 2.11 holds nodes in shared_ptr, and 2.13 in intrusive_ptr.
template <class Node>
auto new_node(const Primitive& primitive, autograd::edge_list&& edges) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(primitive, std::move(edges));
  } else {
    return std::shared_ptr<Node>(new Node(primitive, std::move(edges)),
                                 [](auto* node) { deleteNode(node); });
  }
}

inline Flags unused_fields(const Primitive& primitive, const Stack& arguments) {
  if (!primitive.unused) return 0;
  pybind11::gil_scoped_acquire gil;
  THPObjectPtr objects =
      tuple_of(arguments.size(), [&](size_t at) { return to_python(arguments[at]); });
  THPObjectPtr names = owned(PyObject_Call(primitive.unused, objects, nullptr));
  Flags unused = 0;
  for (size_t index = 0; index < primitive.fields.size(); ++index) {
    unused |= Flags{PySequence_Contains(names, primitive.fields[index].name) == 1} << index;
  }
  return unused;
}

inline void record(const Primitive& primitive, const Stack& arguments, const Stack& results) {
  const Flags unused = unused_fields(primitive, arguments);
  autograd::edge_list edges;
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (!arguments[index].isTensor() || !arguments[index].toTensor().requires_grad()) continue;
    edges.resize(index + 1);
    edges[index] = autograd::impl::gradient_edge(arguments[index].toTensor());
  }
  const auto node = new_node<Backward>(primitive, std::move(edges));
  for (const IValue& result : results) {
    const bool differentiates = autograd::isDifferentiableType(result.toTensor().scalar_type());
    autograd::set_history(differentiates ? result.toTensor() : Tensor(), node);
  }
  for (size_t index = 0; index < primitive.fields.size(); ++index) {
    if (unused >> index & 1) continue;
    const size_t position = primitive.fields[index].position;
    const bool is_result = position >= arguments.size();
    node->save(index, is_result ? results[position - arguments.size()] : arguments[position],
               is_result);
  }
}

}  // namespace tfops
