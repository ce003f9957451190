// The CUDA runtime: streams and events. No stream waits implicitly for the default one, as none of PyTorch's
// does.
#include "disk.h"
#include "machine.h"

using namespace model_gpu;

namespace {

constexpr int kGreatestPriority = -5;
constexpr int kPollsUntilReached = 5;

// Computing mode ignores the time, so that a test sees the same answers on every run.
bool is_reached(Machine& machine, const Milestone& milestone) {
  if (settings().is_computing) return machine.ordering.host_knows(milestone.clock);
  return milestone.reached_seconds <= machine.host.now_seconds();
}

cudaError_t poll(Machine& machine, Milestone& milestone) {
  if (machine.fault) return machine.status();
  if (is_reached(machine, milestone)) return cudaSuccess;
  if (!settings().is_computing || ++milestone.failed_polls < kPollsUntilReached) return cudaErrorNotReady;
  milestone.failed_polls = 0;
  machine.wait_for(milestone);
  return cudaSuccess;
}

cudaError_t check_host_can_see(Machine& machine, Stream& stream) {
  if (stream.capture) return stream.capture->refuse(cudaErrorStreamCaptureUnsupported);
  if (cudaError_t error = machine.captures.check_use_of(stream)) return error;
  return machine.captures.check_unsafe_call();
}

cudaError_t check_host_can_see(Machine& machine, Event* event) {
  if (!event) return fail(cudaErrorInvalidResourceHandle);
  if (!event->capture) return machine.captures.check_unsafe_call();
  if (event->capture->has_ended()) return fail(cudaErrorInvalidValue);
  return event->capture->refuse(cudaErrorCapturedEvent);
}

// A stream that waits for a captured event becomes part of its capture.
cudaError_t wait_within_capture(Stream& stream, const Event& event) {
  Capture& capture = *event.capture;
  if (capture.has_ended()) return fail(cudaErrorInvalidValue);
  if (stream.is_default()) return capture.refuse(cudaErrorStreamCaptureImplicit);
  if (stream.capture && stream.capture != event.capture) {
    stream.capture->refuse(cudaErrorStreamCaptureMerge);
    return capture.refuse(cudaErrorStreamCaptureMerge);
  }
  if (!std::exchange(stream.capture, event.capture)) capture.streams.push_back(&stream);
  stream.captured.join(event.captured);
  return capture.status();
}

}  // namespace

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = kGreatestPriority;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  LockedMachine machine;
  machine->use_device();
  bool is_blocking = !(flags & cudaStreamNonBlocking);
  *stream = reinterpret_cast<cudaStream_t>(&machine->add_stream(current_device_index, is_blocking));
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  let_disk_threads_catch_up();
  LockedMachine machine;
  Stream& stream = machine->stream(handle);
  if (cudaError_t error = check_host_can_see(*machine, stream)) return error;
  machine->counts.stream_syncs++;
  machine->wait_for(stream.end);
  return machine->status();
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  LockedMachine machine;
  Stream& stream = machine->stream(handle);
  if (cudaError_t error = check_host_can_see(*machine, stream)) return error;
  return poll(*machine, stream.end);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t handle, unsigned flags) {
  LockedMachine machine;
  Event* event = machine->event(handle);
  Stream& stream = machine->stream(stream_handle);
  if (!event) return fail(cudaErrorInvalidResourceHandle);
  if (cudaError_t error = machine->captures.check_use_of(stream)) return error;
  if (stream.capture && (flags & cudaEventWaitExternal)) {
    auto node = [=](cudaStream_t later) { return cudaStreamWaitEvent(later, handle); };
    return stream.capture->add(stream, node);
  }
  if (event->capture) return wait_within_capture(stream, *event);
  if (!event->is_recorded) return cudaSuccess;
  if (stream.capture) return stream.capture->refuse(cudaErrorStreamCaptureIsolation);
  stream.end.follow(event->milestone);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  bool is_timed = !(flags & cudaEventDisableTiming);
  if (is_timed && (flags & cudaEventInterprocess)) return fail(cudaErrorInvalidValue);
  LockedMachine machine;
  machine->use_device();
  auto event = std::make_unique<Event>(current_device_index, flags);
  *handle = reinterpret_cast<cudaEvent_t>(event.get());
  machine->events[*handle] = std::move(event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return LockedMachine()->events.erase(handle) ? cudaSuccess : fail(cudaErrorInvalidResourceHandle);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream_handle, unsigned flags) {
  LockedMachine machine;
  Event* event = machine->event(handle);
  Stream& stream = machine->stream(stream_handle);
  if (!event || event->device_index != stream.device_index) return fail(cudaErrorInvalidResourceHandle);
  if (cudaError_t error = machine->captures.check_use_of(stream)) return error;
  if (stream.capture && (flags & cudaEventRecordExternal)) {
    return stream.capture->add(stream, [=](cudaStream_t later) { return cudaEventRecord(handle, later); });
  }
  event->is_recorded = true;
  event->milestone = {std::max(machine->host.now_seconds(), stream.end.reached_seconds), stream.end.clock};
  event->capture = stream.capture;
  event->captured = stream.captured;
  return stream.capture ? stream.capture->status() : cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  LockedMachine machine;
  Event* event = machine->event(handle);
  if (cudaError_t error = check_host_can_see(*machine, event)) return error;
  return poll(*machine, event->milestone);
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  let_disk_threads_catch_up();
  LockedMachine machine;
  Event* event = machine->event(handle);
  if (cudaError_t error = check_host_can_see(*machine, event)) return error;
  machine->counts.event_syncs++;
  machine->wait_for(event->milestone);
  return machine->status();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start_handle, cudaEvent_t end_handle) {
  LockedMachine machine;
  Event* start = machine->event(start_handle);
  Event* end = machine->event(end_handle);
  if (!start || !end || ((start->flags | end->flags) & cudaEventDisableTiming)) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  for (Event* event : {start, end}) {
    if (event->capture) return check_host_can_see(*machine, event);
  }
  if (!is_reached(*machine, start->milestone)) return cudaErrorNotReady;
  if (!is_reached(*machine, end->milestone)) return cudaErrorNotReady;
  *milliseconds = 1e3 * (end->milestone.reached_seconds - start->milestone.reached_seconds);
  return cudaSuccess;
}
