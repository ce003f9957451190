// The CUDA runtime: devices, versions and errors.
#include <cstdio>
#include <utility>

#include "disk.h"
#include "machine.h"

using namespace model_gpu;

namespace {

constexpr int kBusBits = 5120;

cudaDeviceProp card_properties() {
  cudaDeviceProp card{};
  std::snprintf(card.name, sizeof card.name, "Model GPU");
  card.major = kComputeCapabilityMajor;
  card.totalGlobalMem = settings().device_bytes;
  card.l2CacheSize = 50 * kMiB;
  card.memoryBusWidth = kBusBits;
  card.unifiedAddressing = 1;
  card.multiProcessorCount = 132;
  card.warpSize = 32;
  card.maxThreadsPerBlock = 1024;
  card.maxThreadsPerMultiProcessor = 2048;
  card.maxBlocksPerMultiProcessor = 32;
  card.regsPerBlock = 65536;
  card.regsPerMultiprocessor = 65536;
  card.sharedMemPerBlock = 48 * kKiB;
  card.sharedMemPerBlockOptin = 227 * kKiB;
  card.sharedMemPerMultiprocessor = 227 * kKiB;
  card.maxThreadsDim[0] = 1024;
  card.maxThreadsDim[1] = 1024;
  card.maxThreadsDim[2] = 64;
  card.maxGridSize[0] = std::numeric_limits<int>::max();
  card.maxGridSize[1] = 65535;
  card.maxGridSize[2] = 65535;
  return card;
}

int card_attribute(cudaDeviceAttr attribute) {
  static const cudaDeviceProp card = card_properties();
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return card.major;
    case cudaDevAttrMultiProcessorCount: return card.multiProcessorCount;
    case cudaDevAttrWarpSize: return card.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return card.maxThreadsPerBlock;
    case cudaDevAttrMaxGridDimX: return card.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock: return card.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card.sharedMemPerMultiprocessor;
    case cudaDevAttrClockRate: return kCyclesPerSecond / 1000;
    case cudaDevAttrMaxRegistersPerBlock: return card.regsPerBlock;
    case cudaDevAttrGlobalMemoryBusWidth: return kBusBits;
    // The clock is in kilohertz, and bits move on both of its edges.
    case cudaDevAttrMemoryClockRate: return settings().memory_bytes_per_second * 8 / kBusBits / 2 / 1000;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrCanUseHostPointerForRegisteredMem: return 1;
    default: return 0;
  }
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) {
  *count = settings().device_count;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  *index = current_device_index;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (!is_device(index)) return fail(cudaErrorInvalidDevice);
  current_device_index = index;
  LockedMachine()->use_device();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  if (!is_device(index)) return fail(cudaErrorInvalidDevice);
  *properties = card_properties();
  properties->pciBusID = index;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = card_attribute(attribute);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size_bytes, int index) {
  std::snprintf(text, size_bytes, "0000:%02x:00.0", index);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int index, int peer) {
  if (!is_device(index) || !is_device(peer)) return fail(cudaErrorInvalidDevice);
  *can_access = index != peer && settings().peer_bytes_per_second > 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
  if (!is_device(peer) || peer == current_device_index) return fail(cudaErrorInvalidDevice);
  if (settings().peer_bytes_per_second <= 0) return fail(cudaErrorPeerAccessUnsupported);
  bool is_new = LockedMachine()->devices[current_device_index].peers.insert(peer).second;
  return is_new ? cudaSuccess : fail(cudaErrorPeerAccessAlreadyEnabled);
}

cudaError_t cudaDeviceSynchronize() {
  let_disk_threads_catch_up();
  LockedMachine machine;
  machine->use_device();
  if (cudaError_t error = machine->captures.check_wait_for_device(current_device_index)) return error;
  machine->wait_for_device(current_device_index);
  return machine->status();
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaPeekAtLastError() {
  LockedMachine()->status();
  return pending_error;
}

cudaError_t cudaGetLastError() {
  cudaPeekAtLastError();
  return std::exchange(pending_error, cudaSuccess);
}
