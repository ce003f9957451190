// The rest of the CUDA driver, and the little of NVML that PyTorch asks for.
#include <cuda.h>
#include <dlfcn.h>

#include "machine.h"

using namespace model_gpu;

namespace {

constexpr int kNvmlSuccess = 0;
constexpr int kNvmlNoPermission = 4;

CUresult unsupported_driver_call() { return CUDA_ERROR_NOT_SUPPORTED; }

// What was current on this thread before each context that it has pushed.
struct CoveredContext {
  int device_index = 0;
  bool exists = false;
};

thread_local std::vector<CoveredContext> covered_contexts;

// A context's handle is the address of its device.
CUcontext context_of(int index) { return reinterpret_cast<CUcontext>(&LockedMachine()->devices[index]); }

std::optional<int> device_of(CUcontext context) {
  for (int index = 0; index < settings().device_count; index++) {
    if (context_of(index) == context) return index;
  }
  return std::nullopt;
}

}  // namespace

// PyTorch looks up many functions that it never calls, and insists on finding them all.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported_driver_call);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "an error of the model GPU";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return static_cast<CUresult>(cudaDriverGetVersion(version)); }

CUresult cuDeviceGetCount(int* count) { return static_cast<CUresult>(cudaGetDeviceCount(count)); }

CUresult cuDeviceGet(CUdevice* device, int index) {
  if (!is_device(index)) return CUDA_ERROR_INVALID_DEVICE;
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) {
    *value = settings().has_virtual_memory;
  } else {
    // The runtime numbers its attributes as the driver does.
    cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device);
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  *flags = 0;
  *is_active = LockedMachine()->devices[device].is_started;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context ? context_of(current_device_index) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return as_driver([&] { return cudaGetDevice(device); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context) return has_context ? cuCtxPopCurrent(nullptr) : CUDA_SUCCESS;
  std::optional<int> index = device_of(context);
  if (!index) return CUDA_ERROR_INVALID_CONTEXT;
  current_device_index = *index;
  has_context = true;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  LockedMachine()->devices[device].start();
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (!device_of(context)) return CUDA_ERROR_INVALID_CONTEXT;
  covered_contexts.push_back({current_device_index, has_context});
  return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = context_of(current_device_index);
  if (covered_contexts.empty()) covered_contexts.emplace_back();
  current_device_index = covered_contexts.back().device_index;
  has_context = covered_contexts.back().exists;
  covered_contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() { return as_driver(cudaDeviceSynchronize); }

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return as_driver([&] { return cudaDeviceEnablePeerAccess(device_of(peer).value_or(-1), flags); });
}

CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) { return CUDA_SUCCESS; }

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

// NVML's header isn't among torch's dependencies. Parameters that the model doesn't read are left out.
extern "C" {

int nvmlInit() { return kNvmlSuccess; }
int nvmlInit_v2() { return kNvmlSuccess; }
int nvmlSystemGetCudaDriverVersion_v2() { return kNvmlSuccess; }
int nvmlDeviceGetHandleByPciBusId_v2() { return kNvmlSuccess; }
int nvmlDeviceGetGpuFabricInfoV() { return kNvmlSuccess; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlSuccess; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlSuccess; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = settings().device_count;
  return kNvmlSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
  *count = 0;
  return from_environment("MODEL_GPU_LISTS_PROCESSES", 1) ? kNvmlSuccess : kNvmlNoPermission;
}
}
