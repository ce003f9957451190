// Random twins draw from CUDA's generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

#include <mutex>
#include <optional>

namespace model_gpu {

// One step of SplitMix64. The CPU's generator keeps only the low half of a seed, which this fills.
inline uint64_t scramble(uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

// Takes a seed and an offset as a real kernel does, and returns a CPU generator that depends on nothing else.
inline at::Generator draw_cpu_generator(const std::optional<at::Generator>& given, c10::Device device) {
  // Philox makes four numbers at a time, so this is the least that a kernel takes.
  constexpr uint64_t kOffsetStep = 4;
  const at::Generator& fallback = at::cuda::detail::getDefaultCUDAGenerator(device.index());
  auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(given, fallback);
  std::lock_guard lock(generator->mutex_);
  at::PhiloxCudaState state = generator->philox_cuda_state(kOffsetStep);
  return at::detail::createCPUGenerator(scramble(scramble(state.seed_.val) + state.offset_.val));
}

}  // namespace model_gpu
