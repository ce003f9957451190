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
  Object table = python["table"_], activations = table["activations"_],
         maybe_resident = table["maybe_resident"_];
  Object dead_entries = table["deaths"_], on_entry_death = table["on_death"_];
  Object next_dead_storage = dead_storages["popleft"_], next_dead_entry = dead_entries["popleft"_];
  Object counter = python["counter"_];
  std::atomic<int64_t>& clock =
      *reinterpret_cast<std::atomic<int64_t>*>(PyByteArray_AS_STRING(counter["obj"_].ptr()));
  size_t least_lone_bytes = table["least_lone_bytes"_].integer();
  bool calls_back{device["calls_back"_]};
  Slot is_default_main{streams, "is_default_main"_}, has_side_streams{streams, "has_side_streams"_};
  c10::Device where = reinterpret_cast<THPDevice*>(device["torch_device"_].ptr())->device;

  [[nodiscard]] Finally lock() const { return acquire(), Finally(release); }

  bool is_plain(const at::Tensor& tensor) const { return superneurons::is_plain(tensor, where); }

  // Streams

  // It needs no GIL.
  bool is_on_default_main() const {
    return is_default_main.is_set() &&
           (where.is_cpu() || !c10::impl::getDeviceGuardImpl(where.type())->getStream(where).id());
  }

  bool is_on_main() const { return is_on_default_main() || streams.call("is_on_main"_); }

  void share(const Object& storage) const {
    if (has_side_streams.is_set() || !is_on_main()) streams.call("share"_, storage);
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
      Object item = watched.pop(next_dead_storage());
      if (!item) continue;
      Object identity = item.at(0), version = item.at(1), storage = live_storage(version);
      bool is_reused = !storage.is_none() && identity_of(storage_of(storage)) == identity.integer();
      if (versions.get(identity).is(version) && !is_reused) versions.pop(identity);
    }
    while (dead_entries.size()) {
      Object reference = next_dead_entry();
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
    if (storage.is_none() || Py_REFCNT(storage.ptr()) != 2 || storage_of(storage).use_count() != 1)
      return false;
    Object page = package->pages.get(identity_of(storage_of(storage)));
    bool is_away =
        page && (page["location"_].is(package->on_tier) || page["location"_].is(package->arriving));
    return entry["version"_]["owns_memory"_] && !is_away;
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
