// Keeps the threads that serve the disk in step with the rest.
#pragma once

#include <unistd.h>

#include <atomic>

#include "calling_thread.h"

namespace model_gpu {

// Counts the calls that such threads have made.
inline std::atomic<size_t> disk_calls = 0;

// A simulated wait takes no real time, so those threads would get to their queued work only after it.
inline void let_disk_threads_catch_up() {
  constexpr int kQuietMicroseconds = 400;
  if (role == Role::kServesDisk) return;
  for (size_t seen = 0; seen != disk_calls;) {
    seen = disk_calls;
    usleep(kQuietMicroseconds);
  }
}

}  // namespace model_gpu
