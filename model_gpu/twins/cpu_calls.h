// Ways to run an op on the CPU once its arguments are lowered. Each replaces them with its results.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <ATen/ops/empty_like.h>

#include "randomness.h"

namespace model_gpu {

using torch::jit::Stack;
using CpuCall = void (*)(const c10::OperatorHandle& op, Stack& stack, Randomness& randomness);

inline void call_same_op(const c10::OperatorHandle& op, Stack& stack, Randomness&) {
  op.callBoxed(stack);
}

// The CPU's kernel takes no generator, and would draw from the CPU's global one.
inline void call_dropout(const c10::OperatorHandle& op, Stack& stack, Randomness& randomness) {
  bool is_training = stack[2].toOptional<bool>().value_or(true);
  if (!is_training) return op.callBoxed(stack);
  at::Tensor input = stack[0].toTensor();
  double kept_share = 1 - stack[1].toDouble();
  at::Tensor mask = at::empty_like(input, input.options().dtype(at::kBool));
  mask.bernoulli_(kept_share, randomness.cpu_generator(std::nullopt));
  stack = {input.mul(mask).mul_(kept_share ? 1 / kept_share : 0), mask};
}

// Only CUDA's kernel can take float16 and give float32.
inline void call_softmax(const c10::OperatorHandle& op, Stack& stack, Randomness&) {
  c10::IValue& input = stack[0];
  c10::IValue& is_half_to_float = stack[2];
  if (is_half_to_float.toBool()) {
    input = input.toTensor().to(at::kFloat);
    is_half_to_float = false;
  }
  op.callBoxed(stack);
}

inline void call_softmax_backward(const c10::OperatorHandle& op, Stack& stack, Randomness&) {
  const c10::IValue& gradient = stack[0];
  c10::IValue& input_type = stack[3];
  at::ScalarType result_type = input_type.toScalarType();
  input_type = gradient.toTensor().scalar_type();
  op.callBoxed(stack);
  stack = {stack[0].toTensor().to(result_type)};
}

// CUDA's kernel rounds alike in any layout, but the CPU gives contiguous tensors to another library.
inline void call_gelu(const c10::OperatorHandle& op, Stack& stack, Randomness&) {
  Stack dense = stack;
  for (c10::IValue& each : dense) {
    if (each.isTensor()) each = each.toTensor().clone(at::MemoryFormat::Contiguous);
  }
  op.callBoxed(dense);
  op.callBoxed(stack);
  stack[0].toTensor().copy_(dense[0].toTensor());
}

inline CpuCall cpu_call_for(const std::string& full_name) {
  if (full_name == "native_dropout") return call_dropout;
  if (full_name.starts_with("gelu")) return call_gelu;
  if (full_name == "_softmax" || full_name == "_log_softmax") return call_softmax;
  if (full_name == "_softmax_backward_data" || full_name == "_log_softmax_backward_data") {
    return call_softmax_backward;
  }
  return call_same_op;
}

}  // namespace model_gpu
