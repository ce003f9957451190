// The card that is modelled. Its size and speeds are near an H100's, and the rest was measured on an H200.
#pragma once

#include <cstddef>
#include <cstdlib>

namespace model_gpu {

constexpr size_t kKiB = 1 << 10;
constexpr size_t kMiB = 1 << 20;
constexpr size_t kGiB = 1 << 30;

constexpr int kComputeCapabilityMajor = 9;
constexpr double kCyclesPerSecond = 1.98e9;
constexpr size_t kPageBytes = 2 * kMiB;

inline double from_environment(const char* name, double fallback) {
  const char* text = std::getenv(name);
  return text && *text ? std::atof(text) : fallback;
}

struct Settings {
  bool is_computing = from_environment("MODEL_GPU_COMPUTING", 0) != 0;
  int device_count = from_environment("MODEL_GPU_COUNT", 1);
  size_t device_bytes = from_environment("MODEL_GPU_GIB", 79) * kGiB;
  double flops_per_second = from_environment("MODEL_GPU_TFLOPS", 600) * 1e12;
  double memory_bytes_per_second = from_environment("MODEL_GPU_HBM_GBS", 2500) * 1e9;
  double link_bytes_per_second = from_environment("MODEL_GPU_LINK_GBS", 50) * 1e9;
  // Reads and writes share this speed. Zero means that files are the real disk's affair.
  double disk_bytes_per_second = from_environment("MODEL_GPU_DISK_GBS", 3) * 1e9;
  size_t disk_bytes = from_environment("MODEL_GPU_DISK_GIB", 2000) * kGiB;
  // Zero means that the devices have no peer access.
  double peer_bytes_per_second = from_environment("MODEL_GPU_PEER_GBS", 0) * 1e9;
  bool has_virtual_memory = from_environment("MODEL_GPU_VIRTUAL_MEMORY", 1) != 0;
  // Each of these is for one physical allocation, whatever its size.
  double create_seconds = from_environment("MODEL_GPU_CREATE_US", 12) * 1e-6;
  double map_seconds = from_environment("MODEL_GPU_MAP_US", 2) * 1e-6;
  double access_seconds = from_environment("MODEL_GPU_ACCESS_US", 28) * 1e-6;
  double unmap_seconds = from_environment("MODEL_GPU_UNMAP_US", 18) * 1e-6;
  double release_seconds = from_environment("MODEL_GPU_RELEASE_US", 12) * 1e-6;
  double pinning_bytes_per_second = from_environment("MODEL_GPU_PIN_GBS", 2) * 1e9;
  // These take device memory that no allocator sees.
  size_t context_bytes = from_environment("MODEL_GPU_CONTEXT_MIB", 527) * kMiB;
  size_t kernel_bytes = from_environment("MODEL_GPU_KERNEL_MIB", 0.5) * kMiB;
  size_t library_bytes = from_environment("MODEL_GPU_LIBRARY_MIB", 2) * kMiB;
  size_t handle_bytes = from_environment("MODEL_GPU_HANDLE_MIB", 64) * kMiB;
  double host_speed = from_environment("MODEL_GPU_HOST_SPEED", 1);
  double largest_real_copy_bytes = from_environment("MODEL_GPU_COPY_BYTES", 64 * kKiB);
};

// Other libraries call in from their static constructors, so this can't be a global variable.
inline const Settings& settings() {
  static const Settings instance;
  return instance;
}

inline bool is_device(int index) { return 0 <= index && index < settings().device_count; }

}  // namespace model_gpu
