// Computing mode's rules for memory. Kernels run when they are launched and copies run as late as they may,
// so a missing wait for a copy gives wrong data. Vector clocks catch the other missing waits.
#pragma once

#include <cstring>
#include <functional>
#include <list>
#include <optional>
#include <string_view>

#include "access_history.h"
#include "counts.h"
#include "streams.h"

namespace model_gpu {

class Ordering {
 public:
  explicit Ordering(Counts& counts) : counts_(counts) {}

  // New work follows everything that the host has seen finish.
  Tick issue(Stream& stream) {
    stream.end.clock.join(host_clock_);
    return stream.end.clock.advance(stream.number);
  }

  // Prepares for work on `stream` that uses `range` at once.
  void touch(Stream& stream, Range range, bool is_write) {
    if (!range.size_bytes()) return;
    Tick tick = issue(stream);
    land_copies_before(stream.end.clock);
    // Writing under another stream's read harms only the reader, as it would on a GPU.
    if (note_use(range, is_write, tick, stream.end.clock).with_write) poison(range);
  }

  void start_copy(Stream& stream, Range target, Range source, bool is_from_host) {
    if (!target.size_bytes()) return;
    LateCopy copy{issue(stream), target, source};
    Conflicts at_source = note_use(source, false, copy.tick, stream.end.clock);
    Conflicts at_target = note_use(target, true, copy.tick, stream.end.clock);
    // Overwriting what another copy reads spoils that copy. A kernel has run already, and it is too late to
    // spoil its result, so this copy takes the harm instead.
    bool overtakes_kernel = at_target.with_read && !has_pending_copy(target);
    copy.is_spoiled = at_source.with_write || at_target.with_write || overtakes_kernel;
    // The host's own reads and writes can't be seen, so they are caught by their effects. Memory that an
    // earlier copy has yet to use is exempt, since its bytes are still needed or have still to arrive.
    if (is_from_host && !has_pending_copy(source)) copy.source_hash = hash_of(source);
    if (!has_pending_copy(target)) poison(target);
    pending_.push_back(copy);
  }

  // All host threads share one clock, since the locks and queues that order them can't be seen from here.
  void host_learns(const VectorClock& finished) {
    host_clock_.join(finished);
    land_copies_before(host_clock_);
  }

  bool host_knows(const VectorClock& finished) const { return host_clock_.follows(finished); }

  // Prepares for the host to unmap or unpin `range`.
  void release(Range range) {
    if (!history_.forget(range, host_clock_).any()) return;
    counts_.races++;
    std::erase_if(pending_, [&](const LateCopy& copy) {
      if (copy.uses(range)) poison(copy.target);
      return copy.uses(range);
    });
  }

 private:
  // Every floating-point type reads this byte, repeated, as NaN.
  static constexpr int kPoisonByte = 0xFF;

  struct LateCopy {
    Tick tick;
    Range target;
    Range source;
    bool is_spoiled = false;
    std::optional<size_t> source_hash = std::nullopt;

    bool uses(Range range) const { return target.overlaps(range) || source.overlaps(range); }
  };

  static void poison(Range range) { std::memset(range.begin, kPoisonByte, range.size_bytes()); }

  static size_t hash_of(Range range) {
    return std::hash<std::string_view>()({range.begin, range.size_bytes()});
  }

  // A use that has conflicts spoils the pending copies that it races with.
  Conflicts note_use(Range range, bool is_write, Tick tick, const VectorClock& clock) {
    Conflicts conflicts = is_write ? history_.write(range, tick, clock) : history_.read(range, tick, clock);
    if (!conflicts.any()) return conflicts;
    counts_.races++;
    for (LateCopy& copy : pending_) {
      bool is_affected = is_write ? copy.uses(range) : copy.target.overlaps(range);
      copy.is_spoiled |= is_affected && !clock.follows(copy.tick);
    }
    return conflicts;
  }

  bool has_pending_copy(Range range) const {
    return std::ranges::any_of(pending_, [&](const LateCopy& copy) { return copy.uses(range); });
  }

  // The list is in the order of issue, so each copy lands after those that it follows.
  void land_copies_before(const VectorClock& clock) {
    std::erase_if(pending_, [&](const LateCopy& copy) {
      if (clock.follows(copy.tick)) land(copy);
      return clock.follows(copy.tick);
    });
  }

  void land(const LateCopy& copy) {
    if (copy.is_spoiled) {
      poison(copy.target);
    } else if (copy.source_hash && *copy.source_hash != hash_of(copy.source)) {
      counts_.races++;
      poison(copy.target);
    } else {
      std::memmove(copy.target.begin, copy.source.begin, copy.target.size_bytes());
    }
  }

  Counts& counts_;
  VectorClock host_clock_;
  AccessHistory history_;
  std::list<LateCopy> pending_;
};

}  // namespace model_gpu
