// Keeps the store's lists of versions and entries. Each method does what its namesake in Python does.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "tensors.h"

namespace superneurons {

inline Object live_storage(const Object& version) { return version["storage"_].referent(); }
inline Object live_entry(const Object& version) { return version["entry"_].referent(); }

struct Store {
  Object python, device = python["device"_], streams = device["streams"_];
  Object acquire = python["lock"_]["acquire"_], release = python["lock"_]["release"_];
  Object tracker = python["tracker"_], versions = tracker["by_identity"_], watched = tracker["watched"_];
  Object dead_storages = tracker["deaths"_], on_storage_death = tracker["on_death"_];
  Object table = python["table"_], activations = table["activations"_], maybe_resident = table["maybe_resident"_];
  Object dead_entries = table["deaths"_], on_entry_death = table["on_death"_];
  c10::Device where = c10::kCPU;

  // That of the budget in force is kept, since every op needs it.
  static inline auto& in_force = *new std::shared_ptr<Store>;

  static std::shared_ptr<const Store> of(const Object& python) {
    auto store = in_force && in_force->python.is(python) ? in_force : std::make_shared<Store>(Store{python});
    // A budget that named no GPU may have moved to another.
    store->where = reinterpret_cast<THPDevice*>(store->device["torch_device"_].ptr())->device;
    return store;
  }

  [[nodiscard]] Finally lock() const { return acquire(), Finally(release); }

  int64_t clock() const { return python["clock"_].integer(); }
  bool is_plain(const at::Tensor& tensor) const { return superneurons::is_plain(tensor, where); }

  // Streams

  bool is_on_main() const {
    if (where.is_cpu()) return true;
    bool is_default = c10::impl::getDeviceGuardImpl(where.type())->getStream(where).id() == 0;
    return is_default ? !!streams["is_default_main"_] : !!streams.call("is_on_main"_);
  }

  void share(const Object& storage) const {
    if (streams["has_side_streams"_] || !is_on_main()) streams.call("share"_, storage);
  }

  // Versions

  // It gives no storage a Python object, which autograd would count as a second owner.
  Object find(const at::Tensor& tensor) const {
    Object version = versions.get(identity_of(tensor));
    Object storage = version ? live_storage(version) : Object();
    return !storage.is_none() && identity_of(storage_of(storage)) == identity_of(tensor) ? version : Object();
  }

  Object track(const at::Tensor& tensor) const {
    if (Object version = find(tensor)) return version;
    if (!tensor.storage().resizable()) return tracker.call("adopt"_, wrap(tensor.storage()));
    Object version = new_record(package->blank_version);
    version.set("size_bytes"_, tensor.storage().nbytes());
    bind(version, wrap(tensor.storage()));
    return version;
  }

  void bind(const Object& version, const Object& storage) const {
    version.set("storage"_, weak(storage, on_storage_death));
    list(version, storage);
  }

  void list(const Object& version, const Object& storage) const {
    Object identity = identity_of(storage_of(storage));
    watched.put(version["storage"_], new_tuple(identity, version));
    versions.put(identity, version);
  }

  Object succeed(const Object& old, const Object& storage, const Object& op_name) const {
    Object version = new_record(package->blank_version);
    for (Name name : {"size_bytes"_, "storage"_, "module"_, "exposure"_, "owns_memory"_, "name"_})
      version.set(name, old[name]);
    version.set("op_name"_, op_name);
    list(version, storage);
    old.set("storage"_, {});
    return version;
  }

  // Forgets what has died. A step that is being recorded has Python do this, to write the deaths down.
  void collect() const {
    while (dead_storages.size()) {
      Object item = watched.pop(dead_storages.call("popleft"_));
      if (!item) continue;
      Object identity = item.at(0), version = item.at(1), storage = live_storage(version);
      bool is_reused = !storage.is_none() && identity_of(storage_of(storage)) == identity.integer();
      if (versions.get(identity).is(version) && !is_reused) versions.pop(identity);
    }
    while (dead_entries.size()) {
      Object reference = dead_entries.call("popleft"_);
      maybe_resident.pop(reference);
      if (!activations.pop(reference)) table["page_references"_].pop(reference);
    }
  }

  // Entries

  Object activation_of(const Object& version, const Object& storage) const {
    if (Object entry = live_entry(version)) return entry;
    Object entry = new_record(package->blank_entry), reference = weak(entry, on_entry_death);
    entry.set("version"_, version);
    entry.set("size_bytes"_, version["size_bytes"_]);
    entry.set("storage"_, storage);
    version.set("entry"_, reference);
    maybe_resident.put(reference, {});
    activations.put(reference, version);
    return entry;
  }

  bool is_idle(const Object& entry) const {
    Object storage = entry["storage"_];
    // The two references are the entry's and this one.
    if (storage.is_none() || Py_REFCNT(storage.ptr()) != 2 || storage_of(storage).use_count() != 1) return false;
    Object page = package->pages.get(identity_of(storage_of(storage)));
    return entry["version"_]["owns_memory"_] && !(page && page["is_away"_]);
  }

  void install(const Object& entry, const Object& storage) const {
    share(storage);
    maybe_resident.put(entry["version"_]["entry"_], {});
    bind(entry["version"_], storage);
    entry.set("size_bytes"_, storage_of(storage).nbytes());
    entry.set("location"_, package->on_device);
    entry.set("storage"_, storage);
    entry.set("sources"_, {});
  }
};

}  // namespace superneurons
