// Drops entries, and rebuilds them by replaying the calls that made them.
#pragma once

#include <ATen/record_function.h>

#include <unordered_set>

#include "segments.h"

namespace superneurons {

inline Object sample(const c10::Storage& storage) {
  size_t words = storage.device().is_cpu() ? storage.nbytes() / 8 : 0;
  // An odd stride doesn't fall into step with rows whose length is a power of two.
  size_t stride = words / std::clamp<size_t>(words / 64, 16, 256) | 1;
  std::string found;
  for (size_t word = 0; word < words; word += stride)
    found.append(static_cast<const char*>(storage.data()) + 8 * word, 8);
  return py::bytes(found);
}

// Lists the nearest ancestors that the store holds or that can't be replayed, and adds up the calls between.
inline std::optional<double> find_sources(const Object& target, std::vector<Object>& sources) {
  if (!target["call"_] || target["call"_]["op"_]["is_blank"_]) return {};
  std::vector<Object> calls{target["call"_]};
  auto add = [](std::vector<Object>& list, const Object& item) {
    if (std::ranges::none_of(list, [&](const Object& each) { return each.is(item); })) list.push_back(item);
  };
  double seconds = 0;
  for (size_t index = 0; index < calls.size(); index++) {
    seconds += calls[index]["cost"_]["seconds"_].real();
    for (const Object& version : calls[index]["inputs"_].items()) {
      Object maker = version["call"_];
      bool lasts = !maker || version["is_weight"_];
      if (live_entry(version) || (lasts && !live_storage(version).is_none()))
        add(sources, version);
      else if (!maker || calls.size() >= package->max_recipe_ops)
        return {};
      else
        add(calls, maker);
    }
  }
  return seconds;
}

inline int64_t drop(const Store& store, const Object& entry) {
  bool is_away = entry["location"_].is(package->on_tier);
  if (entry["locks"_] || entry["codec"_]) return 0;
  if (!is_away && !(store.is_idle(entry) && entry["spill"_].is_none())) return 0;
  std::vector<Object> versions;
  std::optional<double> seconds = find_sources(entry["version"_], versions);
  if (!seconds) return 0;
  Object sources = new_list();
  for (const Object& version : versions) {
    Object storage = live_storage(version);
    if (!live_entry(version) && storage.is_none()) return 0;  // Another thread let go of it just now.
    sources.append(store.activation_of(version, storage));
  }
  for (const Object& source : sources.items()) {
    Object dependents = new_list();
    for (const Object& reference : source["dependents"_].items())
      if (reference.referent()) dependents.append(reference);
    dependents.append(weak(entry));
    source.set("dependents"_, dependents);
  }
  if (!is_away) store.share(entry["storage"_]);
  entry.set("sample"_, is_away ? Object(py::bytes()) : sample(storage_of(entry["storage"_])));
  entry.set("spill"_, {});
  entry.set("replay_seconds"_, *seconds);
  entry.set("sources"_, sources);
  entry.set("location"_, package->nowhere);
  entry.set("storage"_, {});
  return entry["size_bytes"_].integer();
}

inline Tensors replay(const Store& store, const Object& runner, const Object& call, const Object& storages) {
  OnlyKernels only_kernels;
  c10::AutoGradMode as_in_forward(true);
  const Segment* segment = Segment::of(call);
  std::optional<Finally> settings;
  if (!call["settings"_].is(current_settings(store.where, segment || Recorded::of(call).op.is_tuned)))
    settings.emplace(call["settings"_].call("restore"_)["close"_]);
  Tensors results =
      segment ? Tensors{segment->replay(store, runner, storages)} : replay_op(store, runner, call, storages);
  if (settings) settings->now();
  return results;
}

inline Object restore(const Store& store, const Object& restorer, const Object& entry);

// Replays a chain of calls once, in their first order. It loops, since chains can be very long.
class Rebuild {
 public:
  Rebuild(const Store& store, const Object& restorer, const Object& target)
      : store_(store), restorer_(restorer), target_(target) {}

  ~Rebuild() {
    for (auto& [version, need] : needs_)
      if (need.source) need.source.add("locks"_, -1);
  }

  Object run() {
    RECORD_USER_SCOPE("superneurons::replay");
    Booking booking;
    Object version = target_["version"_];
    // The lock is free while kernels run, since their worker threads may need to evict.
    for (const Object& call : find_calls(version)) {
      replay_and_accept(call);
      for (const Object& input : call["inputs"_].items()) finish_use(needs_[input.ptr()]);
    }
    Object storage = storage_for(version);  // Another thread may have rebuilt it first.
    booking.close("replays"_);
    return storage;
  }

 private:
  // Says how a version that the chain reads is come by.
  struct Need {
    int uses = 0;
    Object source, storage;
    bool is_scratch = false;  // The storage is ours alone, and so free to overwrite.
  };

  std::vector<Object> find_calls(const Object& target) {
    auto lock = store_.lock();
    std::vector<Object> calls, pending{target};
    std::unordered_set<PyObject*> seen;
    while (!pending.empty()) {
      Object version = pending.back(), entry = live_entry(version), call = version["call"_];
      pending.pop_back();
      Need& need = needs_[version.ptr()];
      if (need.uses++) continue;
      if (entry && !entry["location"_].is(package->nowhere)) {
        entry.add("locks"_, 1);
        need.source = entry;
        continue;
      }
      TORCH_CHECK(call, "A tensor needed to recompute ", target["op_name"_].python().cast<std::string>(),
                  " is gone.");
      if (!seen.insert(call.ptr()).second) continue;
      calls.push_back(call);
      for (const Object& input : call["inputs"_].items()) pending.push_back(input);
    }
    std::ranges::sort(calls, {}, [](const Object& call) { return call["order"_].integer(); });
    return calls;
  }

  void finish_use(Need& need) {
    if (--need.uses) return;
    if (need.source) need.source.add("locks"_, -1);
    need = {};
  }

  Object storage_for(const Object& version) {
    const Need& need = needs_[version.ptr()];
    TORCH_CHECK(need.source || !need.storage.is_none(), "A replay has come before that of its operand.");
    if (!need.source) return need.storage;
    Object storage = restore(store_, restorer_, need.source);
    version.set("was_replayed_from"_, true);
    if (!version["fingerprint"_].is_none()) restorer_.call("check_source"_, version, storage);
    return storage;
  }

  void replay_and_accept(const Object& call) {
    const Segment* segment = Segment::of(call);
    bool is_blank{call["op"_]["is_blank"_]};
    auto inputs = call["inputs"_].items();
    Object runner = restorer_["runner"_], tally = restorer_["tally"_], storages = py::dict();
    Tensors results;
    if (!is_blank) {
      for (const Object& version : inputs) storages.put(version, storage_for(version));
      if (call["op"_]["is_in_place"_]) {
        const Need& need = needs_[inputs[0].ptr()];
        int own_uses = std::ranges::count(inputs, inputs[0].ptr(), &Object::ptr);
        if (!need.is_scratch || need.uses > own_uses)
          storages.put(inputs[0], restorer_.call("copy_of"_, storages.get(inputs[0])));
      }
      results = replay(store_, runner, call, storages);
      tally.add("replayed_ops"_, segment ? segment->op_count() : 1);
      tally.set("replay_seconds"_, tally["replay_seconds"_].real() + call["cost"_]["seconds"_].real());
    }
    for (const Object& reference : call["outputs"_].items()) {
      Object version = reference.referent();
      if (!version) continue;
      if (is_blank) {
        accept(version, runner.call("allocate"_, version["size_bytes"_]), {});
        continue;
      }
      int64_t position = version["result"_].integer();
      const at::Tensor& result = results[position == package->in_place ? 0 : position];
      accept(version, wrap(result.storage()), result);
    }
  }

  void accept(const Object& version, const Object& storage, const at::Tensor& result) {
    auto found = needs_.find(version.ptr());
    Need* need = found != needs_.end() && found->second.uses ? &found->second : nullptr;
    if (need && need->source) return;
    Object entry = live_entry(version);
    bool stays = false;
    if (entry && entry["location"_].is(package->nowhere)) {
      int64_t size_bytes = version["size_bytes"_].integer();
      if (int64_t(result.storage().nbytes()) != size_bytes ||
          !sample(result.storage()).python().equal(entry["sample"_].python()))
        restorer_.call("check_replay"_, entry, wrap(result));
      Object totals = restorer_["tally"_]["rebuilt_bytes"_];
      Object origin = package->shared_origin(version["module"_], version["op_name"_]),
             total = totals.get(origin);
      totals.put(origin, (total ? total.integer() : 0) + size_bytes);
      stays = entry.is(target_) || !entry["is_dropped_each_time"_];
    }
    if (stays) {
      auto lock = store_.lock();
      store_.install(entry, storage);
    }
    if (need) need->storage = storage, need->is_scratch = !stays;
  }

  const Store& store_;
  Object restorer_, target_;
  // The calls keep these versions alive.
  std::unordered_map<PyObject*, Need> needs_;
};

// Returns an entry's bytes. Only one that is on a tier, or is encoded, takes Python.
inline Object restore(const Store& store, const Object& restorer, const Object& entry) {
  Object location, storage;
  {
    auto lock = store.lock();
    location = entry["location"_];
    if (location.is(package->on_device) && !entry["codec"_]) storage = entry["storage"_];
  }
  if (location.is(package->nowhere)) return Rebuild(store, restorer, entry).run();
  if (storage.is_none()) return restorer.call("restore"_, entry);
  store.share(storage);
  return storage;
}

}  // namespace superneurons
