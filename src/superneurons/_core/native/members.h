// Keeps small storages for autograd, first by themselves and then side by side in a bundle.
#pragma once

#include <ATen/ops/_foreach_copy.h>

#include <bit>

#include "runner.h"

namespace superneurons {
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// Maps storages to items without keeping their memory. No other storage can take a listed one's identity.
template <typename Item>
class ByStorage {
 public:
  Item* find(const c10::Storage& storage) {
    auto found = items_.find(storage.unsafeGetStorageImpl());
    return found == items_.end() ? nullptr : &found->second.second;
  }
  Item& operator[](const c10::Storage& storage) {
    if (Item* item = find(storage)) return *item;
    auto added = items_.emplace(storage.unsafeGetStorageImpl(), Listed(storage.getWeakStorageImpl(), Item()));
    return added.first->second.second;
  }
  void erase(const c10::Storage& storage) { items_.erase(storage.unsafeGetStorageImpl()); }
  void clear() { items_.clear(); }

 private:
  using Listed = std::pair<WeakStorage, Item>;
  ska::flat_hash_map<c10::StorageImpl*, Listed> items_;
};

// Gives tensors that differ only in their offsets one layout. A loop has few of them.
class Layouts {
 public:
  const std::shared_ptr<const Layout>& of(const at::Tensor& tensor) {
    size_t hash = c10::get_hash(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    auto& known = by_hash_[hash % std::size(by_hash_)];
    if (known && tensor.sizes().equals(known->shape) && tensor.strides().equals(known->strides) &&
        tensor.scalar_type() == known->dtype && tensor.is_conj() == known->conjugate &&
        tensor.is_neg() == known->negative)
      return known;
    return known = std::make_shared<Layout>(Layout::of(tensor));
  }

 private:
  std::shared_ptr<const Layout> by_hash_[1021];
};

// Views a member's storage, or the bundle that has it from `start_bytes` on.
struct View {
  std::shared_ptr<const Layout> layout;
  int64_t offset;

  static View of(const at::Tensor& tensor) {
    static auto& layouts = *new Layouts;
    return {layouts.of(tensor), tensor.storage_offset()};
  }

  at::Tensor over(c10::Storage storage, size_t start_bytes) const {
    at::Tensor tensor = layout->over(std::move(storage));
    tensor.unsafeGetTensorImpl()->set_storage_offset(offset + start_bytes / tensor.itemsize());
    return tensor;
  }
};

// Pairs a `Saved` with the `Saver` that can load it.
struct Packed {
  Object saver, saved;
  // A bundle's other members are read from here for as long as the store keeps it.
  WeakStorage loaded{c10::intrusive_ptr<c10::StorageImpl>()};
};

// Stands for one storage, however many saves and recorded ops read it. A large one is never copied. If the
// store takes that, it counts as a bundle with one member, and is no save of any step.
struct Member {
  c10::Storage storage;  // It is empty once there is a bundle.
  std::shared_ptr<Packed> bundle;
  size_t offset = 0, size_bytes = 0;

  // Returns where its bytes were last seen, and needs no GIL. The reference is weak, since making a strong
  // one can take the GIL, and whoever holds that may be waiting for the lock.
  std::pair<WeakStorage, size_t> find(bool may_be_in_bundle) const {
    std::lock_guard lock(lists_mutex);
    return {bundle && may_be_in_bundle ? bundle->loaded : storage.getWeakStorageImpl(), offset};
  }

  void replace(Member other) {
    std::lock_guard lock(lists_mutex);
    std::swap(*this, other);
  }

  // Says whether nothing else holds the storage. A Python object that it was once given stays with it.
  bool is_idle() const {
    PyObject* python = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj();
    return storage.use_count() == 1 + !!python && (!python || Py_REFCNT(python) == 1);
  }
};
using Members = std::vector<std::shared_ptr<Member>>;

// Lists the members that aren't in a bundle yet.
class LooseMembers {
 public:
  std::shared_ptr<Member> of(const c10::Storage& storage) {
    std::weak_ptr<Member>& known = by_storage_[storage];
    if (auto member = known.lock(); member && member->storage) return member;
    auto member = std::make_shared<Member>(storage);
    // Freeing memory that was borrowed, or that NumPy has borrowed, might free nothing.
    if (storage.resizable()) oldest_first_.push_back(member);
    added_bytes += aligned(storage.nbytes(), storage.device());
    known = member;
    return member;
  }

  // Takes the oldest idle ones out, up to about so many bytes. The program may let go of the rest later.
  Members take_idle(size_t wanted_bytes) {
    Members idle;
    size_t taken_bytes = added_bytes = 0;
    by_storage_.clear();
    for (const auto& reference : std::exchange(oldest_first_, {})) {
      auto member = reference.lock();
      if (!member) continue;
      if (taken_bytes < wanted_bytes && member->is_idle()) {
        taken_bytes += member->storage.nbytes();
        idle.push_back(std::move(member));
      } else {
        by_storage_[member->storage] = oldest_first_.emplace_back(member);
      }
    }
    return idle;
  }

  // Kernels choose their code by alignment, so a member is aligned as the device's allocator would have it.
  static size_t aligned(size_t size_bytes, c10::Device device) {
    size_t unit = device.is_cpu() ? 64 : 512;
    return (size_bytes + unit - 1) / unit * unit;
  }

  size_t added_bytes = 0;

 private:
  ByStorage<std::weak_ptr<Member>> by_storage_;
  std::vector<std::weak_ptr<Member>> oldest_first_;
};

inline at::Tensor bytes_of(const c10::Storage& storage, size_t offset, size_t size_bytes) {
  return Layout{at::kByte, {int64_t(size_bytes)}, {1}, int64_t(offset)}.over(storage);
}

inline c10::Storage copy_of(const c10::Storage& storage, size_t offset, size_t size_bytes) {
  OnlyKernels only_kernels;
  return bytes_of(storage, offset, size_bytes).clone().storage();
}

// Copies storages into a new one, side by side, and says where each went. It may raise a `BudgetError`.
inline c10::Storage gather(const Store& store, const Object& runner, const std::vector<c10::Storage>& parts,
                           std::vector<size_t>& offsets) {
  offsets = {0};
  for (const c10::Storage& part : parts)
    offsets.push_back(offsets.back() + LooseMembers::aligned(part.nbytes(), store.where));
  // Allocators reuse memory best among few sizes.
  size_t unit = std::bit_ceil(offsets.back() / 8), size_bytes = (offsets.back() + unit - 1) / unit * unit;
  c10::Storage bundle = storage_of(runner.call("allocate"_, size_bytes));
  std::vector<at::Tensor> targets, sources;
  for (size_t index = 0; index < parts.size(); index++) {
    size_t part_bytes = parts[index].nbytes(),
           end = index + 1 < parts.size() ? offsets[index + 1] : size_bytes;
    if (store.where.is_cpu()) {
      // A replay is checked against a sample of these bytes, so the gaps have to repeat too.
      char* start = static_cast<char*>(bundle.mutable_data());
      std::fill(
          std::copy_n(static_cast<const char*>(parts[index].data()), part_bytes, start + offsets[index]),
          start + end, 0);
      continue;
    }
    if (store.has_side_streams.is_set()) store.share(wrap(parts[index]));
    targets.push_back(bytes_of(bundle, offsets[index], part_bytes));
    sources.push_back(bytes_of(parts[index], 0, part_bytes));
  }
  if (OnlyKernels only_kernels; !targets.empty()) at::_foreach_copy_(targets, sources);
  return bundle;
}

}  // namespace superneurons
