// Lets the commonest ops pass as they were called. Boxing them for the fallback takes as long as a small
// kernel.
#pragma once

#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/mean_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/rsqrt_ops.h>
#include <ATen/ops/sigmoid_backward_ops.h>
#include <ATen/ops/sigmoid_ops.h>
#include <ATen/ops/silu_backward_ops.h>
#include <ATen/ops/silu_ops.h>
#include <ATen/ops/slice_backward_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/tanh_backward_ops.h>
#include <ATen/ops/tanh_ops.h>
#include <torch/library.h>

#include "kernel.h"

namespace superneurons {

// Their kernels may fail halfway through a write.
constexpr DispatchKeySet kUnusual{DispatchKey::Python, DispatchKey::Sparse, DispatchKey::SparseCsr,
                                  DispatchKey::NestedTensor};

template <typename Operator, typename Schema = typename Operator::schema>
struct Unboxed;

template <typename Operator, typename Result, typename... Parameters>
struct Unboxed<Operator, Result(Parameters...)> {
  static Result call(DispatchKeySet keys, Parameters... arguments) {
    static auto handle =
        c10::Dispatcher::singleton().findSchemaOrThrow(Operator::name, Operator::overload_name);
    static const Op& op = *ops->find(handle);
    const at::Tensor* operands[] = {address_if_tensor(arguments)...};
    if (auto observer = Observer::current(); observer && observer->can_pass(op) &&
                                             !(keys.raw_repr() & kUnusual.raw_repr()) &&
                                             !observer->may_load(op, *operands[0])) {
      c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
      Running running({}, operands);
      observer->store.clock++;
      try {
        return Operator::redispatch(keys & kBelowKey, arguments...);
      } catch (const c10::Error&) {
        // These ops allocate before they write, so the fallback can try again and deal with the failure.
      }
    }
    return c10::impl::BoxedKernelWrapper<Result(Parameters...)>::call(
        c10::BoxedKernel::makeFromFunction<&on_op>(), handle, keys, arguments...);
  }

  static const at::Tensor* address_if_tensor(const at::Tensor& tensor) { return &tensor; }
  static const at::Tensor* address_if_tensor(const auto&) { return nullptr; }
};

template <typename... Operators>
void register_unboxed(torch::Library& library) {
  auto name = [](const std::string& op, const std::string& overload) {
    return overload.empty() ? op : op + "." + overload;
  };
  (library.impl(name(Operators::name, Operators::overload_name).c_str(), TORCH_FN(Unboxed<Operators>::call)),
   ...);
}

inline void register_commonest_ops(torch::Library& library) {
  using namespace at::_ops;
  register_unboxed<add_Tensor, add__Tensor, sub_Tensor, mul_Tensor, mul__Tensor, mul_Scalar, div_Tensor,
                   div_Scalar, neg, pow_Tensor_Scalar, sum_dim_IntList, mm, addmm, bmm, at::_ops::clone,
                   _to_copy, at::_ops::tanh, tanh_, tanh_backward, sigmoid, sigmoid_, sigmoid_backward,
                   mean_dim, at::_ops::rsqrt, silu, silu_backward, slice_backward>(library);
}

}  // namespace superneurons
