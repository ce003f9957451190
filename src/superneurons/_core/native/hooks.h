// Serves autograd's saves and loads with no call of Python, where our hooks are the innermost.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/engine.h>

#include <variant>

#include "kernel.h"
#include "saves.h"

namespace superneurons {

// The parts of the store that is in force have been looked up already. Graphs can outlive that.
inline std::shared_ptr<const Store> store_for(const Object& python) {
  auto observer = Observer::current();
  if (observer && observer->store.python.is(python)) return {observer, &observer->store};
  return std::shared_ptr<const Store>(new Store{python});
}

// Holds one saved tensor.
class Hooks final : public torch::autograd::SavedVariableHooks {
 public:
  explicit Hooks(std::shared_ptr<const Observer> observer) : held_(std::move(observer)) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    py::gil_scoped_acquire gil;
    auto observer = std::get<std::shared_ptr<const Observer>>(std::move(held_));
    const Object &saver = observer->saver, &steps = observer->steps, follower = steps["follower"_];
    const Store* store = &observer->store;
    bool is_plain = store->is_plain(tensor);
    bool is_weight = (tensor.is_leaf() && tensor.requires_grad()) || !parameter_of(tensor).is_none();
    Object capsule;
    if (is_plain && follower && steps["streak_saves"_] && !was_abandoned(follower) && store->is_on_main()) {
      if (follower["folding"_].is_none()) follower.set("folding"_, capsule_for(std::make_unique<Folding>()));
      Folding::in(capsule = follower["folding"_])
          ->count_save(tensor, is_weight, steps["streak_saves"_].integer());
    }
    version_ = tensor._version();
    if (is_weight) return void(held_ = tensor);
    Folding* folding = Folding::in(capsule);
    if (!folding || !folding->is_on || !is_small(tensor.nbytes()))
      return void(held_ = share(new_tuple(saver, pack(*store, saver, wrap(tensor)))));
    if (!is_small(tensor.storage().nbytes())) {
      // A part of a large tensor is left off the tape, or that would depend on the length of the loop.
      Object saved = new_saved(wrap(tensor));
      auto lock = store->lock();
      hold(*store, saved);
      return void(held_ = share(new_tuple(saver, saved)));
    }
    auto& small = held_.emplace<Small>(Layout::of(tensor), tensor.unsafeGetTensorImpl()->version_counter());
    if (!tensor.requires_grad()) small.leaf = tensor.getIntrusivePtr();
    small.member = folding->add_save(*store, saver, follower, tensor.storage());
  }

  at::Tensor call_unpack_hook() override {
    auto* weight = std::get_if<at::Tensor>(&held_);
    if (weight && weight->_version() == version_) return *weight;
    py::gil_scoped_acquire gil;
    if (weight) raise_modified(*weight);
    Small* small = std::get_if<Small>(&held_);
    if (small) return switch_folding(true), unpack_small(*small);
    const Object& pair = *std::get<SharedObject>(held_);
    if (!pair.at(1)["step"_].is_none()) switch_folding(false);
    return tensor_of(unpack(*store_for(pair.at(0)["store"_]), pair.at(0), pair.at(1)));
  }

  // Compiled autograd and a node's `_raw_saved` attributes ask for what Python's hooks would hold.
  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data() const override {
    py::gil_scoped_acquire gil;
    auto safe = [](const Object& object) {
      return c10::SafePyObject(Py_NewRef(object.ptr()), getPyInterpreter());
    };
    if (auto* pair = std::get_if<SharedObject>(&held_))
      return std::pair(safe(package->partial((*pair)->at(0)["core"_]["unpack"_], (*pair)->at(0))),
                       safe((*pair)->at(1)));
    auto* weight = std::get_if<at::Tensor>(&held_);
    Object saved = new_saved(wrap(weight ? *weight : unpack_small(std::get<Small>(held_))));
    saved.set("version"_, version_);
    return std::pair(safe(package->saver["tensor_unless_modified"_]), safe(saved));
  }

 private:
  struct Small {
    Layout layout;
    c10::VariableVersion counter;
    std::shared_ptr<Member> member;
    // Autograd saves a leaf itself, so assigning to its `.data` changes what backward reads.
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> leaf;
  };

  static void switch_folding(bool is_on) {
    if (auto observer = Observer::current())
      if (Folding* folding = Folding::in(Folding::capsule_of(observer->steps))) folding->is_on = is_on;
  }

  [[noreturn]] void raise_modified(const at::Tensor& tensor) const {
    Object saved = new_saved(wrap(tensor));
    saved.set("version"_, version_);
    raise(package->saver.call("modified_error"_, saved));
  }

  at::Tensor unpack_small(const Small& small) const {
    Member& member = *small.member;
    // Only PyTorch's own nodes are known to leave a saved tensor alone, and not to look at its storage.
    bool is_only_read = !c10::GradMode::is_enabled() && is_in_builtin_backward();
    c10::Storage storage = member.storage;
    size_t offset = 0;
    if (SharedObject bundle = member.bundle) {
      storage = load_bundle(bundle->at(0), bundle->at(1)), offset = member.offset;
      if (!is_only_read) {
        storage = copy_of(storage, std::exchange(offset, 0), member.size_bytes);
        member = {storage};
      }
    }
    at::Tensor tensor = small.layout.over(std::move(storage));
    tensor.unsafeGetTensorImpl()->set_storage_offset(small.layout.offset + offset / tensor.itemsize());
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->set_version_counter(small.counter);
    if (small.counter.current_version() != version_) raise_modified(tensor);
    if (auto leaf = small.leaf ? small.leaf->lock() : nullptr) return at::Tensor(std::move(leaf));
    return tensor;
  }

  static c10::Storage load_bundle(const Object& saver, const Object& saved) {
    auto store = store_for(saver["store"_]);
    if (!saved["was_loaded"_]) {
      auto observer = Observer::current();
      Folding* folding = observer ? Folding::in(Folding::capsule_of(observer->steps)) : nullptr;
      saver.call("on_bundle_load"_, saved, folding ? std::exchange(folding->seconds, 0) : 0.0);
    }
    return storage_of(restore_saved(*store, saver, saved["entry"_]));
  }

  // It has the observer until the tensor is packed, and then a weight, a `Saver` and a `Saved`, or a member.
  std::variant<std::shared_ptr<const Observer>, at::Tensor, SharedObject, Small> held_;
  uint32_t version_ = 0;
};

// Has autograd's engine give out those hooks where it would have called our pair in Python.
inline void take_over_hooks() {
  using torch::autograd::Engine;
  using Maker = std::unique_ptr<torch::autograd::SavedVariableHooks> (*)(Engine*);
  static Maker as_before;
  Maker ours = [](Engine* engine) -> std::unique_ptr<torch::autograd::SavedVariableHooks> {
    const auto& state = at::SavedTensorDefaultHooks::get_tls_state();
    auto observer = state.stack.empty() || state.is_tracing ? nullptr : Observer::current();
    if (!observer || !observer->pack_hook.is(state.stack.top().first.ptr(getPyInterpreter())))
      return as_before(engine);
    return std::make_unique<Hooks>(std::move(observer));
  };
  // The engine gets a copy of its table of virtual functions. In the Itanium ABI two words precede that, and
  // a pointer to a method holds its offset there.
  constexpr size_t kPrefixWords = 2;
  static void* table[32];
  auto method = &Engine::get_default_saved_variable_hooks;
  size_t index = kPrefixWords + std::bit_cast<std::array<size_t, 2>>(method)[0] / sizeof(void*);
  auto& virtuals = *reinterpret_cast<void***>(&Engine::get_default_engine());
  std::copy_n(virtuals - kPrefixWords, std::size(table), table);
  as_before = reinterpret_cast<Maker>(std::exchange(table[index], reinterpret_cast<void*>(ours)));
  virtuals = table + kPrefixWords;
}

}  // namespace superneurons
