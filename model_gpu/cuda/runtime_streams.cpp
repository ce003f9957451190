// The CUDA runtime: streams and events. No stream waits implicitly for the default one, as none of PyTorch's
// does.
#include "machine.h"

using namespace model_gpu;

namespace {

constexpr int kGreatestPriority = -5;
constexpr int kPollsUntilReached = 5;

Milestone& milestone_of(cudaEvent_t event) { return *reinterpret_cast<Milestone*>(event); }

// Computing mode ignores the time, so that a test sees the same answers on every run.
bool is_reached(Machine& machine, const Milestone& milestone) {
  if (settings().is_computing) return machine.ordering.host_knows(milestone.clock);
  return milestone.reached_seconds <= machine.host.now_seconds();
}

cudaError_t poll(Machine& machine, Milestone& milestone) {
  if (is_reached(machine, milestone)) return cudaSuccess;
  if (!settings().is_computing || ++milestone.failed_polls < kPollsUntilReached) return cudaErrorNotReady;
  milestone.failed_polls = 0;
  machine.wait_for(milestone);
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = kGreatestPriority;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = reinterpret_cast<cudaStream_t>(&LockedMachine()->add_stream(current_device_index));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  LockedMachine machine;
  machine->counts.stream_syncs++;
  machine->wait_for(machine->stream(stream).end);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  LockedMachine machine;
  return poll(*machine, machine->stream(stream).end);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  LockedMachine machine;
  machine->stream(stream).end.follow(milestone_of(event));
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new Milestone);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &milestone_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  LockedMachine machine;
  const Milestone& end = machine->stream(stream).end;
  milestone_of(event) = {std::max(machine->host.now_seconds(), end.reached_seconds), end.clock};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  LockedMachine machine;
  return poll(*machine, milestone_of(event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  LockedMachine machine;
  machine->counts.event_syncs++;
  machine->wait_for(milestone_of(event));
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  LockedMachine machine;
  if (!is_reached(*machine, milestone_of(start)) || !is_reached(*machine, milestone_of(end))) {
    return cudaErrorNotReady;
  }
  *milliseconds = 1e3 * (milestone_of(end).reached_seconds - milestone_of(start).reached_seconds);
  return cudaSuccess;
}

// Graphs aren't modelled, so no stream is ever capturing.

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return fail(cudaErrorNotSupported);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
