// Does as many extensions do: it takes its operand's address, and only then allocates its result.
#include <ATen/ops/empty.h>

extern "C" bool moves_during_the_call(c10::TensorImpl* given, int64_t result_bytes) {
  at::Tensor operand(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(given));
  void* address = operand.data_ptr();
  at::Tensor result = at::empty({result_bytes}, operand.options().dtype(at::kByte));
  return operand.data_ptr() != address;
}
