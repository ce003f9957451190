// Shows CUDA tensors to a CPU kernel, and carries its results back to the device.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <unordered_map>

namespace model_gpu {

// The operands of one call.
class Operands {
 public:
  // Replaces CUDA tensors with CPU tensors over the same memory, and CUDA devices with the CPU.
  c10::IValue lower(const c10::IValue& argument, bool is_written);

  // Gives each written operand the shape and the bytes of its alias, if the kernel resized that.
  void write_back();

  // Replaces aliases with the tensors they stand for, and copies other tensors into the allocator's memory.
  c10::IValue lift(const c10::IValue& result);

  // That of the first CUDA argument.
  c10::Device device() const;

  size_t moved_bytes() const { return moved_bytes_; }

 private:
  struct Operand {
    at::Tensor original;
    at::Tensor alias;
    bool is_written;
  };

  at::Tensor lower_tensor(const at::Tensor& tensor, bool is_written);
  at::Tensor dense_alias(const at::Tensor& tensor);
  at::Tensor lift_tensor(const at::Tensor& tensor);
  void write_back_dense(const at::Tensor& original, const at::Tensor& alias);
  void write_back_sparse(const at::Tensor& original, const at::Tensor& alias);
  void fill(const at::Tensor& on_device, const at::Tensor& on_host);
  void touch(const at::Tensor& tensor, bool is_write);

  // Kernels check whether operands are the same tensor or share a storage, so their aliases must agree.
  std::unordered_map<const c10::TensorImpl*, Operand> operands_;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> storages_;
  std::optional<c10::Device> device_;
  size_t moved_bytes_ = 0;
};

}  // namespace model_gpu
