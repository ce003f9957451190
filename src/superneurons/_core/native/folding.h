// Folds a step's long runs of small ops into segments, and their saved tensors into bundles.
//
// Python then sees one op and one save for a few hundred of the program's. A run is told by its saves alone,
// so that it begins at the same save in every step, whichever ops the core looks at.
#pragma once

#include "saves.h"

namespace superneurons {

// Belongs to one step's follower, and dies with it.
class Folding {
 public:
  // The capsule has to be held for as long as the result is used.
  static Folding* in(const Object& capsule) {
    return capsule.is_none() ? nullptr : static_cast<Folding*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  }

  static Object capsule_of(const Object& steps) {
    Object follower = steps["follower"_];
    return follower.is_none() ? follower : follower["folding"_];
  }

  // Says whether small ops are folded just now. In backward, that goes by the latest load.
  static inline std::atomic<bool> is_on;
  // Folded kernels have taken this long since Python last heard of it.
  double seconds = 0;
  int64_t ops = 0;

  // A step of large tensors, or one that goes through many weights, is better planned op by op.
  void count_save(const Store& store, const at::Tensor& tensor, bool is_weight, int64_t streak_saves) {
    size_t size_bytes = tensor.storage().nbytes();
    bool is_large = is_weight ? size_bytes >= store.least_lone_bytes : !is_small(size_bytes);
    bool is_new = is_large && !large_.find(tensor.storage());
    if (is_new) large_[tensor.storage()] = {};
    streak_ = std::clamp<int64_t>(streak_ + (is_new ? -package->large_save_worth : 1), 0, streak_saves);
    is_in_streak_ = streak_ == streak_saves || (is_in_streak_ && streak_);
    is_on.store(is_in_streak_, std::memory_order_relaxed);
  }

  std::shared_ptr<Member> add_save(const Store& store, const Object& saver, const Object& follower,
                                   const c10::Storage& storage) {
    if (!is_small(storage.nbytes())) return member_for_parts(store, saver, storage);
    auto member = loose_.of(storage);
    largest_bytes_ = std::max(largest_bytes_, storage.nbytes());
    saves_++;
    wanted_bytes_ = follower["bundle_bytes"_].integer();
    if (loose_.added_bytes + largest_bytes_ > wanted_bytes_) close_segment(store, saver);
    return member;
  }

  int before_write(const c10::Storage& storage) { return segment_->before_write(storage, loose_); }

  void add_op(const Store& store, const Op& op, Arguments arguments, const Tensors& results, int rewritten,
              double op_seconds) {
    // Ops that lead to no save, as in a long evaluation, mustn't pile up, and nor must their sources.
    if (segment_->op_count() >= kMostOps || loose_.added_bytes > 2 * (wanted_bytes_ + largest_bytes_)) {
      segment_ = std::make_unique<Segment>();
      return void(loose_.take_idle(0));
    }
    segment_->add(store, loose_, op, arguments, results, rewritten, op_seconds);
  }

 private:
  static constexpr size_t kMostOps = 1 << 16;

  // Its parts are left off the tape, or that would depend on the length of the loop.
  std::shared_ptr<Member> member_for_parts(const Store& store, const Object& saver,
                                           const c10::Storage& storage) {
    if (auto member = large_[storage].lock()) return member;
    auto member = std::make_shared<Member>(storage);
    hold_whole(store, saver, *member);
    large_[storage] = member;
    return member;
  }

  // Makes up to two bundles: one that the segment can rebuild, and one of the rest, its sources among them.
  void close_segment(const Store& store, const Object& saver) {
    Booking booking;
    std::unique_ptr<Segment> segment = std::exchange(segment_, std::make_unique<Segment>());
    Members kept = loose_.take_idle(2 * wanted_bytes_), made = segment->claim(kept);
    std::erase_if(kept, [](const auto& member) { return member.use_count() == 1; });
    segment->add_sources_to(kept);
    try {
      if (!kept.empty()) bundle(store, saver, kept, nullptr, made.empty());
      if (!made.empty()) bundle(store, saver, made, std::move(segment), true);
    } catch (const py::error_already_set& error) {
      // They stay where they are, and an op of the program's will report the shortage.
      if (!error.matches(package->budget_error.python())) throw;
    }
    booking.close("overhead"_);
  }

  void bundle(const Store& store, const Object& saver, const Members& members,
              std::unique_ptr<Segment> segment, bool is_last) {
    std::vector<c10::Storage> parts;
    std::vector<size_t> offsets;
    for (const auto& member : members) parts.push_back(member->storage);
    c10::Storage storage = gather(store, saver["restorer"_]["runner"_], parts, offsets);
    Object call;
    if (segment) {
      seconds -= segment->seconds();
      call = package->bundles.call("segment_call"_, ++store.clock, segment->seconds(), storage.nbytes(),
                                   segment->settings(), segment->take_inputs());
      call.set("arguments"_, capsule_for(std::move(segment), Segment::kName));
    }
    Object saved =
        saver.call("pack_bundle"_, as_saved_tensor(storage), call, is_last ? std::exchange(seconds, 0) : 0.0,
                   is_last ? new_tuple(std::exchange(saves_, 0), largest_bytes_) : Object());
    auto packed = share(new Packed{saver, saved});
    for (size_t index = 0; index < members.size(); index++)
      members[index]->replace({{}, packed, offsets[index], parts[index].nbytes()});
  }

  LooseMembers loose_;
  std::unique_ptr<Segment> segment_ = std::make_unique<Segment>();
  ByStorage<std::weak_ptr<Member>> large_;
  int64_t streak_ = 0, saves_ = 0;
  size_t largest_bytes_ = 0, wanted_bytes_ = 0;
  bool is_in_streak_ = false;
};

}  // namespace superneurons
