// All of the model's state, behind one lock.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <deque>
#include <limits>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "calling_thread.h"
#include "captures.h"
#include "counts.h"
#include "mappings.h"
#include "ordering.h"
#include "ranges.h"
#include "settings.h"
#include "streams.h"
#include "timing.h"

namespace model_gpu {

struct Device {
  Engines engines;
  // What is allocated or mapped here.
  RangeSet addresses;
  size_t free_bytes = settings().device_bytes;
  // The devices whose memory this one has been given access to.
  std::set<int> peers;
  bool is_started = false;
  std::set<const void*> loaded_code;

  // Makes the device's context, unless it has one.
  void start() {
    if (!std::exchange(is_started, true)) free_bytes -= std::min(free_bytes, settings().context_bytes);
  }

  bool take(size_t size_bytes) {
    if (size_bytes > free_bytes) return false;
    free_bytes -= size_bytes;
    return true;
  }

  // A kernel or a library is loaded on its first use, and stays. Returns false if there is no room for it.
  bool load(const void* code, size_t size_bytes) {
    if (loaded_code.contains(code)) return true;
    return take(size_bytes) && loaded_code.insert(code).second;
  }
};

class Machine {
 public:
  Counts counts;
  HostTime host;
  Timeline disk;
  Ordering ordering{counts};
  std::vector<Device> devices;
  Captures captures;
  VirtualMemory virtual_memory;
  std::unordered_map<cudaEvent_t, std::unique_ptr<Event>> events;
  RangeSet pinned;
  size_t pinning_limit_bytes = std::numeric_limits<size_t>::max();
  // As in CUDA, a kernel's fault is never cleared.
  cudaError_t fault = cudaSuccess;

  Machine() : devices(settings().device_count) {
    for (int index = 0; index < settings().device_count; index++) add_stream(index);
  }

  Stream& add_stream(int device_index, bool is_blocking = false) {
    streams_.push_back({streams_.size(), device_index, is_blocking});
    return streams_.back();
  }

  // Gives the thread the current device's context, as most of the runtime's calls do.
  Device& use_device() {
    has_context = true;
    devices[current_device_index].start();
    return devices[current_device_index];
  }

  Stream& stream(cudaStream_t handle) {
    use_device();
    return is_default(handle) ? streams_[current_device_index] : *reinterpret_cast<Stream*>(handle);
  }

  Event* event(cudaEvent_t handle) {
    auto entry = events.find(handle);
    return entry == events.end() ? nullptr : entry->second.get();
  }

  void add_allocated_bytes(int device_index, int64_t change_bytes) {
    devices[device_index].free_bytes -= change_bytes;
    counts.device_bytes += change_bytes;
  }

  bool overlaps_device_memory(Range range) const {
    auto overlaps = [&](const Device& device) { return device.addresses.overlaps(range); };
    return std::ranges::any_of(devices, overlaps);
  }

  // Says whether `range` is in a reservation, and not all mapped with the access that this device needs.
  bool is_inaccessible(Range range, int device_index, bool is_write) {
    if (!range.size_bytes() || !virtual_memory.reservations.contains(range.begin)) return false;
    auto mappings = virtual_memory.covering(range);
    auto allows = [&](const Mapping& mapping) { return mapping.allows(device_index, is_write); };
    return mappings.empty() || !std::ranges::all_of(mappings, allows);
  }

  void raise_fault(const void* address) {
    if (!fault) std::fprintf(stderr, "A kernel on the model GPU has no access to address %p.\n", address);
    fault = cudaErrorIllegalAddress;
  }

  // Launches and waits return this.
  cudaError_t status() const { return fault ? fail(fault) : cudaSuccess; }

  std::optional<int> device_holding(const void* address) const {
    for (size_t index = 0; index < devices.size(); index++) {
      if (devices[index].addresses.contains(address)) return index;
    }
    return std::nullopt;
  }

  void enqueue(Engine engine, Stream& stream, double seconds) {
    devices[stream.device_index].engines.enqueue(engine, stream, seconds, host);
  }

  void run_kernel(Stream& stream, double seconds) {
    role = Role::kLaunches;
    counts.kernels++;
    counts.busy_seconds += seconds;
    enqueue(Engine::kCompute, stream, seconds);
  }

  // Runs a kernel that only takes time, or records it if the stream is capturing.
  cudaError_t launch(cudaStream_t handle, double seconds);

  bool is_on_peer_of(int device_index, const void* address) const {
    auto holds = [&](int peer) { return devices[peer].addresses.contains(address); };
    return std::ranges::any_of(devices[device_index].peers, holds);
  }

  // An operand in pinned memory or on a peer crosses a link while its kernel waits. Returns that time.
  double use_in_place(const void* operand, double size_bytes) {
    if (is_inaccessible(Range::at(operand, 1), current_device_index, false)) raise_fault(operand);
    bool is_on_peer = is_on_peer_of(current_device_index, operand);
    if (!is_on_peer && !pinned.contains(operand)) return 0;
    counts.bytes_in_place += size_bytes;
    return size_bytes / (is_on_peer ? settings().peer_bytes_per_second : settings().link_bytes_per_second);
  }

  void wait_for(const Milestone& milestone) {
    host.wait_until(milestone.reached_seconds);
    ordering.host_learns(milestone.clock);
  }

  void wait_for_device(int device_index) {
    counts.device_syncs++;
    for (const Stream& stream : streams_) {
      if (stream.device_index == device_index) wait_for(stream.end);
    }
  }

 private:
  // The first are the devices' default streams. A deque never moves them, so a handle is an address.
  std::deque<Stream> streams_;
};

// Holds the lock for as long as it lives.
class LockedMachine {
 public:
  Machine* operator->() const { return &shared().machine; }
  Machine& operator*() const { return shared().machine; }

 private:
  struct Shared {
    std::recursive_mutex mutex;
    Machine machine;
  };

  // It is never destroyed, because other libraries call in from their static destructors.
  static Shared& shared() {
    static Shared* instance = new Shared;
    return *instance;
  }

  std::lock_guard<std::recursive_mutex> guard_{shared().mutex};
};

inline cudaError_t Machine::launch(cudaStream_t handle, double seconds) {
  Stream& target = stream(handle);
  if (cudaError_t error = captures.check_use_of(target)) return error;
  if (target.capture) {
    auto node = [=](cudaStream_t later) { return LockedMachine()->launch(later, seconds); };
    return target.capture->add(target, node);
  }
  if (settings().is_computing) ordering.issue(target);
  run_kernel(target, seconds);
  return cudaSuccess;
}

}  // namespace model_gpu
