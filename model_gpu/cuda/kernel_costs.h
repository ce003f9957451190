// How long a kernel takes: a rough roofline from its mangled name, its grid and a few of its arguments.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "machine.h"

namespace model_gpu {

struct Launch {
  std::string_view name;
  dim3 grid;
  dim3 block;
  void** arguments;

  bool is(std::string_view part) const { return name.find(part) != name.npos; }

  // Reads a template argument out of the name.
  int number_after(std::string_view part, int fallback) const {
    return is(part) ? std::atoi(name.data() + name.find(part) + part.size()) : fallback;
  }

  template <typename Value>
  const Value& argument(int position) const {
    return *static_cast<const Value*>(arguments[position]);
  }

  double block_count() const { return 1.0 * grid.x * grid.y * grid.z; }
  double element_bytes() const { return is("BFloat16") || is("Half") ? 2 : 4; }
  bool is_sleep() const { return is("spin_kernel"); }
};

// These come just before a count in a mangled name.
constexpr std::string_view kOperandCountMark = "arrayIPcLm";
constexpr std::string_view kListCountMark = "MetadataILi";
constexpr std::string_view kHeadSizeMark = "kernel_traitsILi";

// The number of tiles along the sequence is the grid's width, and a causal mask halves the work.
inline double attention_seconds(const Launch& launch, int product_count) {
  constexpr double kTileElements = 128 * 128;
  constexpr double kShareOfPeak = 0.4;
  double tile_flops = product_count * kTileElements * launch.number_after(kHeadSizeMark, 64);
  return launch.block_count() * launch.grid.x * tile_flops / (settings().flops_per_second * kShareOfPeak);
}

inline double elements_moved(const Launch& launch) {
  constexpr int kSoftmaxPasses = 3;
  constexpr int kForeachChunkElements = 65536;
  constexpr int kGuessedElementsPerThread = 16;
  double blocks = launch.block_count();
  if (launch.is("cunn_SoftMaxBackward")) return blocks * launch.argument<int>(3) * kSoftmaxPasses;
  if (launch.is("cunn_SoftMaxForward")) return blocks * launch.argument<int>(2) * kSoftmaxPasses;
  if (launch.is("multi_tensor_apply")) {
    // Each list is taken to be both read and written.
    return blocks * kForeachChunkElements * 2 * launch.number_after(kListCountMark, 2);
  }
  if (launch.is("elementwise_kernel") && !launch.is("distribution")) {
    return 1.0 * launch.argument<int>(0) * launch.number_after(kOperandCountMark, 3);
  }
  return blocks * launch.block.x * launch.block.y * launch.block.z * kGuessedElementsPerThread;
}

// Only these kernels keep their operands' addresses at a known place among their arguments.
inline double link_seconds(Machine& machine, const Launch& launch, double size_bytes) {
  if (launch.is("multi_tensor_apply")) return machine.use_in_place(launch.argument<void*>(0), size_bytes);
  if (!launch.is("vectorized_elementwise_kernel") && !launch.is("unrolled_elementwise_kernel")) return 0;
  int operand_count = launch.number_after(kOperandCountMark, 0);
  void* const* operands = &launch.argument<void*>(2);
  double seconds = 0;
  for (int index = 0; index < operand_count; index++) {
    seconds += machine.use_in_place(operands[index], size_bytes / operand_count);
  }
  return seconds;
}

inline double kernel_seconds(Machine& machine, const Launch& launch) {
  if (launch.is_sleep()) return launch.argument<int64_t>(0) / kCyclesPerSecond;
  if (launch.is("flash_fwd_kernel")) return attention_seconds(launch, /*product_count=*/2);
  if (launch.is("flash_bwd_dq_dk_dv")) return attention_seconds(launch, /*product_count=*/5);
  double size_bytes = elements_moved(launch) * launch.element_bytes();
  return size_bytes / settings().memory_bytes_per_second + link_seconds(machine, launch, size_bytes);
}

}  // namespace model_gpu
