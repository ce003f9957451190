// Copies and fills.
#include <cstring>

#include "machine.h"

using namespace model_gpu;

namespace {

// The driver moves pageable memory through a pinned buffer of its own.
constexpr double kPageableSlowdown = 10;
// A pageable copy to the device returns at once if it fits in that buffer.
constexpr size_t kStagingBytes = 64 * kKiB;

bool is_pageable(Machine& machine, Range range) {
  return !machine.device_holding(range.begin) && !machine.pinned.contains(range.begin);
}

// A copy needs only the access of the memory's own device, since the driver can take it through the host.
bool can_copy(Machine& machine, Range range, bool is_write) {
  return !machine.is_inaccessible(range, machine.device_holding(range.begin).value_or(-1), is_write);
}

void move_bytes(Machine& machine, Stream& stream, Range target, Range source) {
  if (!settings().is_computing) {
    if (target.size_bytes() > settings().largest_real_copy_bytes) return;
  } else if (is_pageable(machine, target)) {
    machine.ordering.touch(stream, source, /*is_write=*/false);
  } else if (is_pageable(machine, source)) {
    machine.ordering.touch(stream, target, /*is_write=*/true);
  } else {
    machine.ordering.start_copy(stream, target, source, machine.pinned.contains(source.begin));
    return;
  }
  std::memmove(target.begin, source.begin, target.size_bytes());
}

cudaMemcpyKind direction_of(Machine& machine, Range target, Range source) {
  bool is_to_device = machine.device_holding(target.begin).has_value();
  if (machine.device_holding(source.begin)) {
    return is_to_device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
  }
  return is_to_device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

void spend_time_between_devices(Machine& machine, Stream& stream, Range target, Range source) {
  size_t size_bytes = target.size_bytes();
  if (machine.device_holding(target.begin) == machine.device_holding(source.begin)) {
    machine.run_kernel(stream, 2 * size_bytes / settings().memory_bytes_per_second);
    return;
  }
  bool is_inward = machine.device_holding(target.begin) == stream.device_index;
  if (machine.is_on_peer_of(stream.device_index, is_inward ? source.begin : target.begin)) {
    (is_inward ? machine.counts.bytes_from_peer : machine.counts.bytes_to_peer) += size_bytes;
    double seconds = size_bytes / settings().peer_bytes_per_second;
    machine.enqueue(is_inward ? Engine::kPeerIn : Engine::kPeerOut, stream, seconds);
    return;
  }
  // Without peer access, the driver takes the bytes through the host.
  machine.counts.bytes_out += size_bytes;
  machine.counts.bytes_in += size_bytes;
  double seconds = 2 * size_bytes / settings().link_bytes_per_second;
  machine.enqueue(is_inward ? Engine::kCopyIn : Engine::kCopyOut, stream, seconds);
}

// CUDA makes a copy within the host fully synchronous, even between pinned buffers.
void spend_time_within_host(Machine& machine, Stream& stream, size_t size_bytes) {
  machine.counts.stream_syncs++;
  machine.wait_for(stream.end);
  machine.host.wait_for(size_bytes / settings().link_bytes_per_second * kPageableSlowdown);
}

void spend_time_on_link(Machine& machine, Stream& stream, Range target, Range source) {
  size_t size_bytes = target.size_bytes();
  bool is_inward = machine.device_holding(target.begin).has_value();
  bool is_pinned = machine.pinned.contains(is_inward ? source.begin : target.begin);
  double seconds = size_bytes / settings().link_bytes_per_second * (is_pinned ? 1 : kPageableSlowdown);
  (is_inward ? machine.counts.bytes_in : machine.counts.bytes_out) += size_bytes;
  machine.enqueue(is_inward ? Engine::kCopyIn : Engine::kCopyOut, stream, seconds);
  if (is_pinned) return;
  if (!is_inward) {
    machine.wait_for(stream.end);
  } else if (size_bytes > kStagingBytes) {
    // The host is held up, but CUDA doesn't promise that the bytes have arrived when the call returns.
    machine.host.wait_until(stream.end.reached_seconds);
  }
}

}  // namespace

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size_bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
  LockedMachine machine;
  Stream& stream = machine->stream(handle);
  Range target = Range::at(to, size_bytes);
  Range source = Range::at(from, size_bytes);
  if (!can_copy(*machine, target, /*is_write=*/true) || !can_copy(*machine, source, /*is_write=*/false)) {
    return fail(cudaErrorInvalidValue);
  }
  cudaMemcpyKind direction = direction_of(*machine, target, source);
  if (cudaError_t error = machine->captures.check_use_of(stream)) return error;
  if (stream.capture) {
    return stream.capture->add(stream, [=](cudaStream_t later) {
      LockedMachine machine;
      // Memory that was freed since the capture looks like the host's.
      if (direction_of(*machine, target, source) != direction) machine->raise_fault(to);
      return machine->fault ? machine->status() : cudaMemcpyAsync(to, from, size_bytes, kind, later);
    });
  }
  // CUDA leaves such a copy undefined. The model goes by the addresses, as drivers are reported to.
  if (size_bytes && kind != cudaMemcpyDefault && kind != direction) machine->counts.misdirected_copies++;
  move_bytes(*machine, stream, target, source);
  if (direction == cudaMemcpyDeviceToDevice) {
    spend_time_between_devices(*machine, stream, target, source);
  } else if (direction == cudaMemcpyHostToHost) {
    spend_time_within_host(*machine, stream, size_bytes);
  } else {
    spend_time_on_link(*machine, stream, target, source);
  }
  return cudaSuccess;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size_bytes, CUstream stream) {
  auto pointer = [](CUdeviceptr address) { return reinterpret_cast<void*>(address); };
  return as_driver(
      [&] { return cudaMemcpyAsync(pointer(to), pointer(from), size_bytes, cudaMemcpyDefault, stream); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size_bytes, cudaMemcpyKind kind) {
  if (cudaError_t error = cudaMemcpyAsync(to, from, size_bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size_bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDeviceToDevice, stream);
}

// Only kernels read symbols, and none runs.
cudaError_t cudaMemcpyToSymbol(const void*, const void*, size_t, size_t, cudaMemcpyKind) {
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size_bytes, cudaStream_t handle) {
  LockedMachine machine;
  Stream& stream = machine->stream(handle);
  Range range = Range::at(address, size_bytes);
  if ((size_bytes && is_pageable(*machine, range)) || !can_copy(*machine, range, /*is_write=*/true)) {
    return fail(cudaErrorInvalidValue);
  }
  if (cudaError_t error = machine->captures.check_use_of(stream)) return error;
  if (stream.capture) {
    auto node = [=](cudaStream_t later) { return cudaMemsetAsync(address, value, size_bytes, later); };
    return stream.capture->add(stream, node);
  }
  if (settings().is_computing) {
    machine->ordering.touch(stream, range, /*is_write=*/true);
    std::memset(address, value, size_bytes);
  }
  machine->run_kernel(stream, size_bytes / settings().memory_bytes_per_second);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* address, int value, size_t size_bytes) {
  return cudaMemsetAsync(address, value, size_bytes, nullptr);
}
