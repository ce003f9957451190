// Knows what Python says of each op, and passes an op's arguments to and from Python.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include "tensors.h"

namespace superneurons {
using Arguments = c10::ArrayRef<c10::IValue>;
using Tensors = c10::SmallVector<at::Tensor, 6>;
using torch::jit::Stack;

inline void add_tensors(const c10::IValue& item, Tensors& found) {
  if (item.isTensor() && item.toTensor().defined() && !is_number(item.toTensor()))
    found.push_back(item.toTensor());
  if (item.isList())
    for (const c10::IValue& each : item.toListRef()) add_tensors(each, found);
}

inline Tensors tensors_in(Arguments items) {
  Tensors found;
  for (const c10::IValue& item : items) add_tensors(item, found);
  return found;
}

// Holds a copy of Python's `Op`, where its fields are documented.
struct Op {
  c10::OperatorHandle handle;
  Object python, name = python["name"_];
  size_t argument_count = handle.schema().arguments().size();
  bool is_replayable{python["is_replayable"_]}, is_tuned{python["is_tuned"_]},
      is_autotuned{python["is_autotuned"_]};
  bool is_blank{python["is_blank"_]}, reads_only_shape{python["reads_only_shape"_]};
  bool may_write{python["may_write"_]}, is_in_place{python["is_in_place"_]},
      overwrites{python["overwrites"_]};
  bool is_random{python["is_random"_]}, is_attention{python["is_attention"_]},
      is_product{python["is_product"_]};
  bool is_convolution{python["is_convolution"_]}, is_listwise{python["is_listwise"_]};
  bool is_collective{python["is_collective"_]}, is_aten{python["is_aten"_]}, is_copy{python["is_copy"_]};
  std::vector<size_t> written = positions_of("written"_), statistics = positions_of("statistics"_);
  std::optional<int> training = position_of("training"), generator = position_of("generator");
  std::optional<int> dropout = position_of("dropout_p");
  std::vector<bool> takes_tensor = positions_of_tensors();

  std::vector<bool> positions_of_tensors() const {
    std::vector<bool> found;
    for (const c10::Argument& argument : handle.schema().arguments())
      found.push_back(argument.type()->isSubtypeOf(*c10::OptionalType::ofTensor()));
    return found;
  }

  // Autotuned plans are cached per thread, and backward runs on another one.
  bool varies_on(c10::Device device) const {
    return is_autotuned && device.is_cuda() && at::globalContext().benchmarkCuDNN();
  }

  std::optional<int> position_of(const char* argument) const {
    return handle.schema().argumentIndexWithName(argument);
  }

  std::vector<size_t> positions_of(Name arguments) const {
    std::vector<size_t> found;
    for (const Object& each : python[arguments].items())
      found.push_back(python["positions"_].get(each).integer());
    return found;
  }

  c10::ArrayRef<size_t> updated_statistics(Arguments arguments) const {
    return statistics.empty() || (training && !arguments[*training].toBool()) ? c10::ArrayRef<size_t>()
                                                                              : statistics;
  }

  Arguments read_among(Arguments arguments) const { return reads_only_shape ? Arguments() : arguments; }

  Tensors written_tensors(Arguments arguments) const {
    Tensors found;
    for (size_t position : written) add_tensors(arguments[position], found);
    for (size_t position : updated_statistics(arguments)) add_tensors(arguments[position], found);
    return found;
  }
};

// Remembers each op until it is deregistered, since it may be defined anew to write other arguments.
class Ops : public c10::OpRegistrationListener {
 public:
  // Returns null for an op that touches no bytes. It takes the GIL only when it first meets an op.
  const Op* find(const c10::OperatorHandle& handle) {
    {
      std::lock_guard lock(lists_mutex);
      if (auto found = known_.find(handle); found != known_.end()) return found->second;
    }
    py::gil_scoped_acquire gil;
    Object full_name = py::str(c10::toString(handle.operator_name()));
    Object python = package->ops.call("describe"_, package->torch_private.call("find_op"_, full_name));
    // Recorded calls point at it, so it is never freed.
    const Op* op = python ? new Op{handle, python} : nullptr;
    std::lock_guard lock(lists_mutex);
    return known_[handle] = op;
  }

  const Op& find(const Object& python) {
    auto full_name = python["full_name"_].python().cast<std::string>();
    size_t dot = full_name.find('.');
    std::string overload = dot == std::string::npos ? "" : full_name.substr(dot + 1);
    return *find(
        c10::Dispatcher::singleton().findSchemaOrThrow(full_name.substr(0, dot).c_str(), overload.c_str()));
  }

  void onOperatorRegistered(const c10::OperatorHandle&) override {}
  void onOperatorDeregistered(const c10::OperatorHandle& handle) override {
    std::lock_guard lock(lists_mutex);
    known_.erase(handle);
  }

 private:
  ska::flat_hash_map<c10::OperatorHandle, const Op*> known_;
};

inline Ops* ops;

// Arguments and results

inline Object to_python(const c10::Argument& argument, const c10::IValue& value) {
  c10::TypePtr type = argument.real_type();
  if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  if (value.isInt() && type->kind() == c10::TypeKind::ScalarTypeType) return wrap(value.toScalarType());
  if (value.isInt() && type->kind() == c10::TypeKind::LayoutType)
    return reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout()));
  if (value.isInt() && type->kind() == c10::TypeKind::MemoryFormatType)
    return torch::utils::getTHPMemoryFormat(value.toMemoryFormat());
  return torch::jit::toPyObject(value);
}

// Holds arguments as a kernel written in Python would get them, which is without trailing defaults.
struct PythonArguments {
  Object args, kwargs = py::dict();

  PythonArguments(const Op& op, Arguments values) {
    const auto& arguments = op.handle.schema().arguments();
    auto is_default = [&](size_t at) { return arguments[at].default_value() == values[at]; };
    size_t count = arguments.size();
    for (; count && (arguments[count - 1].kwarg_only() || is_default(count - 1)); count--) {
    }
    py::tuple positional(count);
    for (size_t at = 0; at < arguments.size(); at++) {
      if (at < count)
        positional[at] = to_python(arguments[at], values[at]).python();
      else if (!is_default(at))
        kwargs.put(py::str(arguments[at].name()), to_python(arguments[at], values[at]));
    }
    args = positional;
  }
};

inline Stack from_python(const Op& op, const Object& args, const Object& kwargs) {
  torch::jit::ToIValueAllowNumbersAsTensors numbers(true);
  Stack stack;
  for (const c10::Argument& argument : op.handle.schema().arguments()) {
    PyObject* value = int64_t(stack.size()) < args.size()
                          ? PyTuple_GET_ITEM(args.ptr(), stack.size())
                          : PyDict_GetItemString(kwargs.ptr(), argument.name().c_str());
    stack.push_back(value ? torch::jit::toIValue(value, argument.real_type(), argument.N())
                          : argument.default_value().value());
  }
  return stack;
}

// Replaces the arguments on a stack by what Python has returned for the op.
inline void return_from_python(const Op& op, const Object& result, Stack& stack) {
  const auto& returns = op.handle.schema().returns();
  torch::jit::drop(stack, op.handle.schema().arguments().size());
  for (size_t at = 0; at < returns.size(); at++)
    stack.push_back(
        torch::jit::toIValue((returns.size() > 1 ? result.at(at) : result).ptr(), returns[at].real_type()));
}

}  // namespace superneurons
