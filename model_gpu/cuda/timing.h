// Simulated time: the host's clock, and the queues that a device works through.
#pragma once

#include <time.h>

#include <algorithm>
#include <deque>
#include <map>

#include "calling_thread.h"
#include "settings.h"
#include "streams.h"

namespace model_gpu {

// The host's time is its CPU time plus its waits, so that other processes don't disturb it. A thread that
// serves the disk waits by itself, and so can be ahead of the rest.
class HostTime {
 public:
  double shared_seconds() const {
    timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (used.tv_sec + used.tv_nsec * 1e-9) / settings().host_speed + waited_seconds_;
  }

  double now_seconds() const { return std::max(shared_seconds(), own_seconds_); }
  void wait_for(double seconds) { waited_seconds_ += seconds; }

  void wait_until(double seconds) {
    if (role == Role::kServesDisk) {
      own_seconds_ = std::max(own_seconds_, seconds);
    } else {
      wait_for(std::max(0.0, seconds - now_seconds()));
    }
  }

 private:
  double waited_seconds_ = 0;
  static inline thread_local double own_seconds_ = 0;
};

// Holds the periods in which a link or a disk is busy. Threads book out of order, so later work fills gaps.
class Timeline {
 public:
  // Returns when the work ends. Nothing will be booked before `past_seconds` any more.
  double book(double start_seconds, double seconds, double past_seconds) {
    while (!ends_.empty() && ends_.begin()->second < past_seconds) ends_.erase(ends_.begin());
    auto next = ends_.upper_bound(start_seconds);
    if (next != ends_.begin() && std::prev(next)->second >= start_seconds) start_seconds = (--next)->first;
    double end_seconds = start_seconds + seconds;
    for (; next != ends_.end() && next->first <= end_seconds; next = ends_.erase(next)) {
      end_seconds += next->second - next->first;
    }
    return ends_[start_seconds] = end_seconds;
  }

 private:
  std::map<double, double> ends_;
};

enum class Engine { kCompute, kCopyIn, kCopyOut, kPeerIn, kPeerOut, kCount };

// A device's engines work side by side, and each does one thing at a time.
class Engines {
 public:
  void enqueue(Engine engine, Stream& stream, double seconds, HostTime& host) {
    auto finish = [&](double start_seconds) {
      if (engine == Engine::kCompute) return start_seconds + kLaunchSeconds + seconds;
      return links_[static_cast<int>(engine)].book(start_seconds, kLaunchSeconds + seconds, last_now_seconds_);
    };
    // In simulated time, this thread has yet to get here. So its work holds up nothing of the others'.
    if (role == Role::kServesDisk) {
      stream.end.reached_seconds = finish(std::max(host.now_seconds(), stream.end.reached_seconds));
      return;
    }
    if (queued_end_seconds_.size() == kQueueDepth) {
      host.wait_until(queued_end_seconds_.front());
      queued_end_seconds_.pop_front();
    }
    double& free_seconds = free_seconds_[static_cast<int>(engine)];
    last_now_seconds_ = host.now_seconds();
    free_seconds = finish(std::max({last_now_seconds_, stream.end.reached_seconds, free_seconds}));
    stream.end.reached_seconds = free_seconds;
    queued_end_seconds_.push_back(free_seconds);
  }

 private:
  static constexpr double kLaunchSeconds = 2e-6;
  // The host blocks once it is this many launches ahead.
  static constexpr size_t kQueueDepth = 1024;

  double free_seconds_[static_cast<int>(Engine::kCount)] = {};
  Timeline links_[static_cast<int>(Engine::kCount)];
  double last_now_seconds_ = 0;
  std::deque<double> queued_end_seconds_;
};

}  // namespace model_gpu
