// What CUDA keeps for each of the host's threads.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace model_gpu {

inline thread_local int current_device_index = 0;
// A new thread has no context. The runtime gives it the current device's on demand, but the driver doesn't.
inline thread_local bool has_context = false;
inline thread_local cudaError_t pending_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// A thread is taken to serve the disk once it has used that, unless it is the main one or launches kernels.
enum class Role { kUnknown, kServesDisk, kLaunches };
inline thread_local Role role = Role::kUnknown;

// As in CUDA, a failure stays pending on its thread until `cudaGetLastError` collects it.
inline cudaError_t fail(cudaError_t error) { return pending_error = error; }

// Serves a call of the driver with one of the runtime. The two number their errors alike, but the driver
// leaves none pending.
template <typename Call>
CUresult as_driver(Call call, bool needs_context = true) {
  bool had_context = has_context;
  if (needs_context && !had_context) return CUDA_ERROR_INVALID_CONTEXT;
  cudaError_t earlier = pending_error;
  cudaError_t result = call();
  pending_error = earlier;
  has_context = had_context;
  return static_cast<CUresult>(result);
}

}  // namespace model_gpu
