// The rest of the CUDA driver, and the little of NVML that PyTorch asks for.
#include <cuda.h>
#include <dlfcn.h>

#include "machine.h"

using namespace model_gpu;

namespace {

constexpr int kNvmlSuccess = 0;

CUresult unsupported_driver_call() { return CUDA_ERROR_NOT_SUPPORTED; }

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

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "an error of the model GPU";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&LockedMachine()->devices[current_device_index]);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }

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
  return kNvmlSuccess;
}
}
