// Passes tensors and storages to and from Python, and makes tensors without running an op.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>

#include "object.h"

namespace superneurons {
using c10::DispatchKey;
using c10::DispatchKeySet;

inline Object wrap(const at::Tensor& tensor) { return Object::own(THPVariable_Wrap(tensor)); }
inline Object wrap(const c10::Storage& storage) { return Object::own(THPStorage_Wrap(storage)); }
inline Object wrap(c10::ScalarType dtype) { return reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)); }
inline const at::Tensor& tensor_of(const Object& tensor) { return THPVariable_Unpack(tensor.ptr()); }
inline const c10::Storage& storage_of(const Object& storage) { return THPStorage_Unpack(storage.ptr()); }

// Gives the number by which Python knows a storage. A tensor without one has zero.
inline intptr_t identity_of(const c10::Storage& storage) {
  return reinterpret_cast<intptr_t>(storage.unsafeGetStorageImpl());
}
inline intptr_t identity_of(const at::Tensor& tensor) {
  return identity_of(tensor.unsafeGetTensorImpl()->unsafe_storage());
}

// Python sees such a tensor as the number that it wraps.
inline bool is_number(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

inline DispatchKey backend_of(c10::Device device) {
  return device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA;
}

// Says whether a tensor is dense and on this device, and its bytes are its own storage's, and exist.
inline bool is_plain(const at::Tensor& tensor, c10::Device device) {
  constexpr DispatchKeySet kHarmless{
      DispatchKey::AutogradFunctionality, DispatchKey::ADInplaceOrView, DispatchKey::AutocastCPU,
      DispatchKey::AutocastCUDA,          DispatchKey::Conjugate,       DispatchKey::Negative};
  return (tensor.key_set().raw_repr() & ~kHarmless.raw_repr()) ==
             DispatchKeySet(backend_of(device)).raw_repr() &&
         (device.is_cpu() || tensor.device() == device) && !is_number(tensor) &&
         !(PyDict_GET_SIZE(package->hollow.ptr()) && package->hollow.get(identity_of(tensor)));
}

// Returns the parameter that a tensor is, or is a view of, and otherwise None.
inline Object parameter_of(const at::Tensor& tensor) {
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  PyObject* object = base.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (!object || package->tensor.is(reinterpret_cast<PyObject*>(Py_TYPE(object)))) return {};
  bool is_usual = package->parameter.is(reinterpret_cast<PyObject*>(Py_TYPE(object)));
  return is_usual || PyObject_IsInstance(object, package->parameter.ptr()) > 0 ? object : Py_None;
}

// Describes how a tensor views its storage, as its namesake in Python does.
struct Layout {
  c10::ScalarType dtype = at::kByte;
  c10::SmallVector<int64_t, 5> shape{0}, strides{1};
  int64_t offset = 0;
  bool conjugate = false, negative = false;

  static Layout of(const at::Tensor& tensor) {
    auto shape = tensor.sizes(), strides = tensor.strides();
    return {tensor.scalar_type(),
            {shape.begin(), shape.end()},
            {strides.begin(), strides.end()},
            tensor.storage_offset(),
            tensor.is_conj(),
            tensor.is_neg()};
  }

  static Layout of(const Object& layout) {
    auto numbers = [](const Object& tuple) {
      c10::SmallVector<int64_t, 5> found;
      for (const Object& each : tuple.items()) found.push_back(each.integer());
      return found;
    };
    auto dtype = reinterpret_cast<THPDtype*>(layout.at(0).ptr())->scalar_type;
    return {dtype,          numbers(layout.at(1)), numbers(layout.at(2)), layout.at(3).integer(),
            !!layout.at(4), !!layout.at(5)};
  }

  Object python() const {
    auto numbers = [](c10::IntArrayRef values) {
      Object tuple = Object::own(PyTuple_New(values.size()));
      for (size_t index = 0; index < values.size(); index++)
        PyTuple_SET_ITEM(tuple.ptr(), index, Py_NewRef(Object(values[index]).ptr()));
      return tuple;
    };
    Object fields =
        new_tuple(new_tuple(wrap(dtype), numbers(shape), numbers(strides), offset, conjugate, negative));
    auto* type = reinterpret_cast<PyTypeObject*>(package->layout.ptr());
    return Object::own(PyTuple_Type.tp_new(type, fields.ptr(), nullptr));
  }

  at::Tensor over(c10::Storage storage) const {
    DispatchKeySet keys(backend_of(storage.device()));
    auto tensor =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
    tensor._set_conj(conjugate);
    tensor._set_neg(negative);
    return tensor;
  }
};

// Returns an empty tensor that shares this one's version counter, and not its memory.
inline Object counter_of(const at::Tensor& tensor) {
  static auto& nothing =
      *new c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, c10::kCPU));
  c10::InferenceMode with_versions(false);
  at::Tensor counter = Layout().over(nothing);
  counter.unsafeGetTensorImpl()->set_version_counter(tensor.unsafeGetTensorImpl()->version_counter());
  return wrap(counter);
}

// Runs ops as they run below our key: with no autograd, autocast, transform or mode.
struct OnlyKernels {
  c10::impl::ForceDispatchKeyGuard guard{{DispatchKeySet::RAW, package->kernel_included_bits},
                                         {DispatchKeySet::RAW, package->kernel_excluded_bits}};
};

}  // namespace superneurons
