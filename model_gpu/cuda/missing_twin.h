// In computing mode a kernel that is really launched would leave garbage, so it is refused instead.
#pragma once

#include <cstdio>

namespace model_gpu {

inline void report_missing_twin(const char* kernel_name) {
  std::fprintf(stderr,
               "The model GPU can't compute %.200s.\n"
               "Call model_gpu.prepare_torch() first. If that was done, this op has no CPU twin.\n",
               kernel_name);
}

}  // namespace model_gpu
