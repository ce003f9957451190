// Streams and events.
#pragma once

#include <algorithm>
#include <cstddef>

#include "vector_clock.h"

namespace model_gpu {

// A point in the device's work, which is all that an event is.
struct Milestone {
  double reached_seconds = 0;
  VectorClock clock;
  int failed_polls = 0;

  void follow(const Milestone& other) {
    reached_seconds = std::max(reached_seconds, other.reached_seconds);
    clock.join(other.clock);
  }
};

struct Stream {
  size_t number;
  int device_index;
  Milestone end;
};

}  // namespace model_gpu
