#include "operands.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "model_gpu.h"

namespace model_gpu {
namespace {

// Unlike `data_ptr`, this works on a storage that has been emptied by hand.
char* first_byte(const at::Tensor& tensor) {
  char* base = static_cast<char*>(const_cast<void*>(tensor.storage().data()));
  return base + tensor.storage_offset() * tensor.itemsize();
}

// From the first element to the last, with any gaps between them.
size_t span_bytes(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// The longest run of bytes from the first element that has no gap.
size_t first_run_bytes(const at::Tensor& tensor) {
  int64_t run_elements = 1;
  for (bool has_grown = true; has_grown;) {
    has_grown = false;
    for (int64_t dim = 0; dim < tensor.dim(); dim++) {
      if (tensor.size(dim) > 1 && tensor.stride(dim) == run_elements) {
        run_elements *= tensor.size(dim);
        has_grown = true;
      }
    }
  }
  return run_elements * tensor.itemsize();
}

void copy_lazy_bits(const at::Tensor& target, const at::Tensor& source) {
  target._set_conj(source.is_conj());
  target._set_neg(source.is_neg());
}

c10::DataPtr borrow(const c10::Storage& storage, c10::Device device) {
  return {const_cast<void*>(storage.data()), device};
}

// Returns a tensor with the layout of `model`.
at::Tensor laid_over(c10::Storage storage, const at::Tensor& model, c10::DispatchKey key) {
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  copy_lazy_bits(tensor, model);
  return tensor;
}

at::SparseTensorImpl& sparse_parts(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

at::Tensor sparse_like(const at::Tensor& model, const at::Tensor& indices, const at::Tensor& values) {
  return at::_sparse_coo_tensor_with_dims_and_tensors(model.sparse_dim(), model.dense_dim(), model.sizes(),
                                                      indices, values, values.options().layout(at::kSparse),
                                                      model.is_coalesced());
}

template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) mapped.push_back(map_tensors(element, function));
  return mapped;
}

}  // namespace

c10::Device device_of(const std::vector<c10::IValue>& arguments) {
  std::optional<c10::Device> found;
  for (auto argument = arguments.begin(); argument != arguments.end() && !found; ++argument) {
    if (argument->isDevice() && argument->toDevice().is_cuda()) found = argument->toDevice();
    map_tensors(*argument, [&](const at::Tensor& tensor) {
      if (!found && tensor.defined() && tensor.is_cuda()) found = tensor.device();
      return tensor;
    });
  }
  return found && found->has_index() ? *found : c10::Device(c10::kCUDA, c10::cuda::current_device());
}

c10::IValue Freezer::freeze(const c10::IValue& argument) {
  if (argument.isGenerator()) return {};
  return map_tensors(argument, [&](const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    if (!tensor.is_cuda()) return tensor.clone();
    TORCH_CHECK(!tensor.is_sparse(), "The model GPU can't capture an op on sparse tensors.");
    const c10::Storage& original = tensor.storage();
    c10::Storage& storage = storages_[original.unsafeGetStorageImpl()];
    if (!storage) {
      storage = {c10::Storage::use_byte_size_t(), original.nbytes(), borrow(original, tensor.device())};
    }
    at::Tensor& frozen = tensors_[tensor.unsafeGetTensorImpl()];
    if (!frozen.defined()) frozen = laid_over(storage, tensor, c10::DispatchKey::CUDA);
    return frozen;
  });
}

Operands Operands::of_stand_ins(int value) {
  Operands operands;
  operands.stand_in_value_ = value;
  return operands;
}

Operands Operands::with_results(std::vector<at::Tensor> results) {
  Operands operands;
  operands.results_ = std::move(results);
  return operands;
}

c10::IValue Operands::lower(const c10::IValue& argument, bool is_written) {
  if (argument.isDevice() && argument.toDevice().is_cuda()) return c10::Device(c10::kCPU);
  return map_tensors(argument, [&](const at::Tensor& tensor) { return lower_tensor(tensor, is_written); });
}

at::Tensor Operands::lower_tensor(const at::Tensor& tensor, bool is_written) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  at::Tensor alias;
  if (tensor.is_sparse()) {
    at::Tensor indices = lower_tensor(sparse_parts(tensor).indices(), /*is_written=*/false);
    alias = sparse_like(tensor, indices, lower_tensor(sparse_parts(tensor).values(), /*is_written=*/false));
  } else {
    // A real kernel asks for a writable address, which gives a copy-on-write storage memory of its own.
    if (is_written) tensor.storage().mutable_data();
    alias = dense_alias(tensor);
    touch(tensor, is_written);
  }
  Operand& operand =
      operands_.try_emplace(tensor.unsafeGetTensorImpl(), Operand{tensor, alias, false}).first->second;
  operand.is_written |= is_written;
  return operand.alias;
}

at::Tensor Operands::dense_alias(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(),
              "The model GPU computes only on dense and COO tensors.");
  const c10::Storage& original = tensor.storage();
  c10::Storage& storage = storages_[original.unsafeGetStorageImpl()];
  if (!storage) {
    // If the kernel grows this storage it moves to the heap, and `write_back` brings the bytes home.
    c10::Allocator* heap = c10::GetCPUAllocator();
    c10::DataPtr bytes = stand_in_value_ ? heap->allocate(original.nbytes()) : borrow(original, c10::kCPU);
    storage = c10::Storage(c10::Storage::use_byte_size_t(), original.nbytes(), std::move(bytes), heap,
                           /*resizable=*/true);
  }
  at::Tensor alias = laid_over(storage, tensor, c10::DispatchKey::CPU);
  if (stand_in_value_) alias.fill_(*stand_in_value_);
  return alias;
}

void Operands::write_back() {
  for (const auto& [identity, operand] : operands_) {
    if (!operand.is_written) continue;
    if (operand.original.is_sparse()) {
      write_back_sparse(operand.original, operand.alias);
    } else {
      write_back_dense(operand.original, operand.alias);
    }
  }
}

void Operands::write_back_dense(const at::Tensor& original, const at::Tensor& alias) {
  bool is_reshaped = original.sizes() != alias.sizes() || original.strides() != alias.strides();
  if (is_reshaped) {
    original.resize_({static_cast<int64_t>(span_bytes(alias) / alias.itemsize())});
    original.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
  }
  if (is_reshaped || first_byte(original) != first_byte(alias)) fill(original, alias);
  copy_lazy_bits(original, alias);
}

void Operands::write_back_sparse(const at::Tensor& original, const at::Tensor& alias) {
  at::Tensor indices = lift_tensor(sparse_parts(alias).indices());
  at::Tensor values = lift_tensor(sparse_parts(alias).values());
  sparse_parts(original).raw_resize_(alias.sparse_dim(), alias.dense_dim(), alias.sizes());
  sparse_parts(original).set_indices_and_values_unsafe(indices, values);
  sparse_parts(original).set_coalesced(alias.is_coalesced());
}

c10::IValue Operands::lift(const c10::IValue& result) {
  return map_tensors(result, [&](const at::Tensor& tensor) {
    for (const auto& [identity, operand] : operands_) {
      if (operand.alias.is_same(tensor)) return operand.original;
    }
    return lift_tensor(tensor);
  });
}

at::Tensor Operands::lift_tensor(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (tensor.is_sparse()) {
    at::Tensor indices = lift_tensor(sparse_parts(tensor).indices());
    return sparse_like(tensor, indices, lift_tensor(sparse_parts(tensor).values()));
  }
  if (lifted_count_ == results_.size()) {
    at::TensorOptions options = tensor.options().device(c10::kCUDA);
    results_.push_back(at::empty_strided(tensor.sizes(), tensor.strides(), options));
  }
  at::Tensor lifted = results_[lifted_count_++];
  TORCH_CHECK(lifted.sizes() == tensor.sizes(), "A result's shape has changed since it was captured.");
  fill(lifted, tensor);
  copy_lazy_bits(lifted, tensor);
  return lifted;
}

// Both have the same sizes and strides.
void Operands::fill(const at::Tensor& on_device, const at::Tensor& on_host) {
  if (!on_device.numel() || stand_in_value_) return;
  touch(on_device, /*is_write=*/true);
  std::memmove(first_byte(on_device), first_byte(on_host), span_bytes(on_host));
}

// Another stream may rightly be using the gaps of a strided tensor, so only its first and last runs count.
void Operands::touch(const at::Tensor& tensor, bool is_write) {
  if (!tensor.numel()) return;
  size_t run_bytes = first_run_bytes(tensor);
  size_t last_run_offset = span_bytes(tensor) - run_bytes;
  size_t end_offset = tensor.storage_offset() * tensor.itemsize() + span_bytes(tensor);
  TORCH_CHECK(end_offset <= tensor.storage().nbytes(), "A kernel would reach byte ", end_offset,
              " of a storage that has ", tensor.storage().nbytes(), ".");
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  char* first = first_byte(tensor);
  C10_CUDA_CHECK(model_gpu_touch(stream, first, run_bytes, is_write));
  if (last_run_offset) C10_CUDA_CHECK(model_gpu_touch(stream, first + last_run_offset, run_bytes, is_write));
  moved_bytes_ += tensor.nbytes();
}

}  // namespace model_gpu
