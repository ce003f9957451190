// Says which work is certain to come before which, whatever the timing.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace model_gpu {

// One piece of work: its stream, and its place in that stream, counted from one.
struct Tick {
  size_t stream_number = 0;
  uint64_t count = 0;
};

// For each stream, how much of its work comes before some point in the program.
class VectorClock {
 public:
  bool follows(Tick tick) const { return count_of(tick.stream_number) >= tick.count; }

  bool follows(const VectorClock& other) const {
    for (size_t number = 0; number < other.counts_.size(); number++) {
      if (count_of(number) < other.counts_[number]) return false;
    }
    return true;
  }

  void join(const VectorClock& other) {
    cover(other.counts_.size());
    for (size_t number = 0; number < other.counts_.size(); number++) {
      counts_[number] = std::max(counts_[number], other.counts_[number]);
    }
  }

  Tick advance(size_t stream_number) {
    cover(stream_number + 1);
    return {stream_number, ++counts_[stream_number]};
  }

 private:
  uint64_t count_of(size_t number) const { return number < counts_.size() ? counts_[number] : 0; }
  void cover(size_t stream_count) { counts_.resize(std::max(counts_.size(), stream_count)); }

  std::vector<uint64_t> counts_;
};

}  // namespace model_gpu
