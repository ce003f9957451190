// Takes saved tensors from autograd, checks them against the step's tape, and gives them back.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <bit>

#include "replays.h"

namespace superneurons {

inline Object hold(const Store& store, const Object& saved) {
  Object python = saved["tensor"_];
  const at::Tensor& tensor = tensor_of(python);
  Object entry = store.activation_of(store.track(tensor), wrap(tensor.storage()));
  entry.set("last_used"_, store.clock.load());
  if (Object origin = saved["origin"_]) {
    entry["version"_].set("module"_, origin.at(0));
    entry["version"_].set("op_name"_, origin.at(1));
  }
  saved.set("layout"_, Layout::of(tensor).python());
  if (!tensor.requires_grad()) saved.set("leaf"_, weak(python));
  saved.set("entry"_, entry);
  saved.set("tensor"_, counter_of(tensor));
  return entry;
}

inline Object view(const Object& saved, const Object& storage, bool is_only_read) {
  if (Object leaf = saved["leaf"_].referent(); !leaf.is_none()) return leaf;
  at::Tensor tensor = Layout::of(saved["layout"_]).over(storage_of(storage));
  // Sharing the counter matters if backward edits this, or is itself differentiated and saves it again.
  if (!is_only_read && !tensor.is_inference())
    tensor.unsafeGetTensorImpl()->set_version_counter(
        tensor_of(saved["tensor"_]).unsafeGetTensorImpl()->version_counter());
  return wrap(tensor);
}

// Ticks

// Returns the entry that one of a plan's held or saved values has in this step, or None.
inline Object entry_of(const Object& moves, const Object& value) {
  if (Object version = moves["held"_].get(value)) return live_entry(version);
  Object saves = moves["saves"_];
  for (const Object& number : moves["saves_of"_].get(value).items())
    if (Object saved = saves.get(number).referent()) return saved["entry"_];
  return {};
}

// Follows the plan up to the tick of this save or load, if it has one. Python holds, copies and encodes.
inline void reach(const Store& store, const Object& moves, Name ticks, const Object& number) {
  Object found = moves ? moves[ticks].get(number) : Object();
  if (found.is_none()) return;
  if (moves["unencoded"_]) return void(moves.call("reach"_, found));
  int64_t tick = found.integer();
  moves.set("tick"_, std::max(tick, moves["tick"_].integer()));
  for (Object instructions = moves["instructions"_]; moves["next"_].integer() < instructions.size();) {
    Object instruction = instructions.at(moves["next"_].integer()), verb = instruction.at(1);
    if (instruction.at(0).integer() > tick) break;
    if (verb.is(package->fetch)) {
      moves["fetches"_].put(instruction.at(2), {});
    } else if (!verb.is(package->drop) && !verb.is(package->drop_each_time)) {
      moves.call("run_to_drop"_, found);
      continue;
    } else if (Object entry = entry_of(moves, instruction.at(2))) {
      entry.set("is_dropped_each_time"_, verb.is(package->drop_each_time));
      drop(store, entry);
    }
    moves.add("next"_, 1);
  }
  if (moves["fetches"_]) moves.call("prefetch"_);
}

// Saves

inline Object new_saved(const Object& tensor) {
  Object saved = new_record(package->blank_saved);
  saved.set("tensor"_, tensor);
  saved.set("version"_, tensor_of(tensor)._version());
  return saved;
}

inline Object as_saved_tensor(const c10::Storage& storage) {
  c10::InferenceMode with_versions(false);
  return wrap(bytes_of(storage, 0, storage.nbytes()));
}

inline bool was_abandoned(const Object& follower) {
  int64_t unread = follower["deaths"_].size() - follower["loads"_].integer();
  return 2 * unread > PyDict_GET_SIZE(follower["saved"_].ptr());
}

// Adds a save to the tape of a step that goes on as it has, with the same plan. Otherwise it returns false.
inline bool follow(const Object& follower, const at::Tensor& tensor) {
  Object saves = follower["saves"_], kind = follower["kind"_];
  char save = std::bit_width(tensor.itemsize()) << 5 | tensor.dim() % 16 << 1 | tensor.requires_grad();
  int64_t number = saves.size(), size_bytes = tensor.nbytes();
  if (was_abandoned(follower) || number > package->max_saves) return false;
  if (kind) {
    Object tape = kind["saves"_];
    if (number >= tape.size() || PyBytes_AS_STRING(tape.ptr())[number] != save) return false;
    int64_t scaling_bytes =
        follower["scaling_bytes"_].integer() + (kind["scales"_].at(number) ? size_bytes : 0);
    double traced_bytes = kind["scaling_bytes_so_far"_].at(number).real();
    double scale = traced_bytes ? std::max<int64_t>(scaling_bytes, 1) / traced_bytes : 1;
    if (std::abs(follower["scale"_].real() / scale - 1) >= package->scale_drift) return false;
    follower.set("scaling_bytes"_, scaling_bytes);
  }
  check(!PyByteArray_Resize(saves.ptr(), number + 1));
  PyByteArray_AS_STRING(saves.ptr())[number] = save;
  follower["sizes"_].append(size_bytes);
  return true;
}

// Hands a whole storage to the store, off the tape, for the saves that share a member.
inline Object hold_whole(const Store& store, const Object& saver, Member& member, const Object& origin = {}) {
  Object saved = new_saved(as_saved_tensor(member.storage));
  saved.set("origin"_, origin);
  auto lock = store.lock();
  Object entry = hold(store, saved);
  member.replace({{}, share(new Packed{saver, saved})});
  return entry;
}

// Lists what a step that is expected to fit has saved, for the store to take if room runs short after all.
class Unheld {
 public:
  // Returns null for a save that has to be held. Some are in any case, to show when the step is over.
  static std::shared_ptr<Member> add(const Object& saver, const Object& follower, const at::Tensor& tensor) {
    constexpr int64_t kSavesPerHeld = 8;
    int64_t number = follower["saves"_].size();
    if (number % kSavesPerHeld == 0 || !follower["kind"_] || !follow(follower, tensor)) return nullptr;
    auto member = std::make_shared<Member>(tensor.storage());
    all_.emplace_back(member, follower["kind"_]["origins"_].at(number));
    saver_ = saver;
    return member;
  }

  static void hold_all(const Store& store) {
    Object saver = std::exchange(saver_, {});
    auto unheld = std::exchange(all_, {});
    for (int64_t age = unheld.size(); const auto& [reference, origin] : unheld)
      if (auto member = (age--, reference.lock()))
        hold_whole(store, saver, *member, origin).set("last_used"_, store.clock - age);
  }

 private:
  static inline auto& all_ = *new std::vector<std::pair<std::weak_ptr<Member>, Object>>;
  static inline Object& saver_ = *new Object;
};

inline Object pack(const Store& store, const Object& saver, const Object& python) {
  const at::Tensor& tensor = tensor_of(python);
  if ((tensor.is_leaf() && tensor.requires_grad()) || !parameter_of(tensor).is_none())
    return new_saved(python);
  if (Object steps = saver["steps"_]; steps["follower"_] && store.is_on_main()) {
    // Holding an op's own output would tie it and its node in a cycle.
    if (!store.is_plain(tensor)) return new_saved(tensor.is_leaf() ? python : wrap(tensor.detach()));
    auto lock = store.lock();
    Object follower = steps["follower"_], saved = new_saved(python);
    if (follower && !steps["sees_every_save"_] && follow(follower, tensor)) {
      int64_t number = follower["saves"_].size() - 1;
      saved.set("step"_, follower["token"_]);
      saved.set("number"_, number);
      follower["saved"_].put(number, weak(saved, follower["on_death"_]));
      store.clock++;
      store.collect();
      if (Object kind = follower["kind"_]) saved.set("origin"_, kind["origins"_].at(number));
      hold(store, saved);
      reach(store, follower["moves"_], "save_ticks"_, saved["number"_]);
      return saved;
    }
  }
  return saver.call("pack"_, python);
}

// Loads

// It takes the GIL only when it first meets a type of node.
inline bool is_in_builtin_backward() {
  static auto& verdicts = *new ska::flat_hash_map<const std::type_info*, bool>;
  auto node = torch::autograd::get_current_node();
  if (!node) return false;
  const std::type_info* type = &typeid(*node.get());
  {
    std::lock_guard lock(lists_mutex);
    if (auto found = verdicts.find(type); found != verdicts.end()) return found->second;
  }
  py::gil_scoped_acquire gil;
  bool verdict{package->torch_private.call("is_in_builtin_backward"_)};
  std::lock_guard lock(lists_mutex);
  return verdicts[type] = verdict;
}

// Counts a load in the middle of a backward pass that isn't being recorded. Otherwise it returns false.
inline bool count_load(const Store& store, const Object& steps, const Object& saved) {
  auto lock = store.lock();
  Object follower = steps["follower"_];
  if (!follower || !follower["loads"_] || steps["recording"_]) return false;
  store.clock++;
  store.collect();
  if (saved["step"_].is(follower["token"_]) && !saved["was_loaded"_]) {
    saved.set("was_loaded"_, true);
    follower.add("loads"_, 1);
    reach(store, follower["moves"_], "load_ticks"_, saved["number"_]);
  }
  if (steps["reclaimer"_]["unplanned"_]["offloads"_]) steps["executor"_].call("prefetch_unplanned"_);
  return true;
}

inline Object restore_saved(const Store& store, const Object& saver, const Object& entry) {
  Object steps = saver["steps"_], restorer = saver["restorer"_];
  entry.set("last_used"_, store.clock.load());
  if (entry["storage"_].is_none() &&
      restorer["tally"_]["replayed_ops"_].integer() > steps["most_replayed_ops"_].integer())
    steps.call("check_for_thrashing"_);
  return restore(store, restorer, entry);
}

inline Object unpack(const Store& store, const Object& saver, const Object& saved) {
  Object tensor = saved["tensor"_];
  bool is_unchanged = tensor_of(tensor)._version() == saved["version"_].integer();
  bool is_on_tape = !saved["step"_].is_none();
  if (is_unchanged && !is_on_tape && !saved["entry"_]) return tensor;
  if (!is_unchanged || !is_in_builtin_backward() ||
      (is_on_tape && !count_load(store, saver["steps"_], saved)))
    return saver.call("unpack"_, saved);
  Object entry = saved["entry"_];
  return entry ? view(saved, restore_saved(store, saver, entry), !c10::GradMode::is_enabled()) : tensor;
}

}  // namespace superneurons
