// Remembers which work last wrote and read each byte, to tell whether a new use is ordered after it.
#pragma once

#include <map>
#include <vector>

#include "ranges.h"
#include "vector_clock.h"

namespace model_gpu {

// The earlier uses of some memory that a new use isn't ordered after.
struct Conflicts {
  bool with_write = false;
  bool with_read = false;

  bool any() const { return with_write || with_read; }
};

class AccessHistory {
 public:
  Conflicts read(Range range, Tick tick, const VectorClock& clock) {
    split_at(range.begin);
    split_at(range.end);
    Conflicts conflicts;
    for (char* next = range.begin; next < range.end;) {
      Piece& piece = piece_from(next, range.end);
      conflicts.with_write |= !clock.follows(piece.write);
      // Whatever follows this read also follows the reads before it, so they can be dropped.
      std::erase_if(piece.reads, [&](Tick earlier) { return clock.follows(earlier); });
      piece.reads.push_back(tick);
      next = piece.end;
    }
    return conflicts;
  }

  Conflicts write(Range range, Tick tick, const VectorClock& clock) {
    Conflicts conflicts = forget(range, clock);
    pieces_[range.begin] = {range.end, tick, {}};
    return conflicts;
  }

  // Returns what a write at `clock` would conflict with.
  Conflicts forget(Range range, const VectorClock& clock) {
    split_at(range.begin);
    split_at(range.end);
    Conflicts conflicts;
    auto entry = pieces_.lower_bound(range.begin);
    while (entry != pieces_.end() && entry->first < range.end) {
      conflicts.with_write |= !clock.follows(entry->second.write);
      for (Tick read : entry->second.reads) conflicts.with_read |= !clock.follows(read);
      entry = pieces_.erase(entry);
    }
    return conflicts;
  }

 private:
  // A run of bytes with the same history.
  struct Piece {
    char* end;
    Tick write;
    std::vector<Tick> reads;
  };

  void split_at(char* address) {
    auto after = pieces_.lower_bound(address);
    if (after == pieces_.begin()) return;
    Piece& before = std::prev(after)->second;
    if (before.end <= address) return;
    pieces_.emplace_hint(after, address, before);
    before.end = address;
  }

  // Bytes that were never used get a blank piece, which ends at `limit` or before.
  Piece& piece_from(char* begin, char* limit) {
    auto next = pieces_.lower_bound(begin);
    if (next != pieces_.end() && next->first == begin) return next->second;
    char* end = next == pieces_.end() ? limit : std::min(next->first, limit);
    return pieces_.emplace_hint(next, begin, Piece{end, {}, {}})->second;
  }

  std::map<char*, Piece> pieces_;
};

}  // namespace model_gpu
