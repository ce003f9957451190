// Serves autograd's saves and loads with no call of Python, where our hooks are the innermost.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/engine.h>

#include <variant>

#include "kernel.h"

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
    SampledBooking booking;
    save(tensor);
    booking.close();
  }

  at::Tensor call_unpack_hook() override {
    if (OfMember* save = std::get_if<OfMember>(&held_)) {
      Folding::is_on.store(true, std::memory_order_relaxed);
      return unpack_member(*save);
    }
    if (auto* weight = std::get_if<at::Tensor>(&held_))
      return check_version(*weight, weight->_version()), *weight;
    Folding::is_on.store(false, std::memory_order_relaxed);
    py::gil_scoped_acquire gil;
    SampledBooking booking;
    const Packed& packed = *std::get<std::shared_ptr<Packed>>(held_);
    at::Tensor tensor = tensor_of(unpack(*store_for(packed.saver["store"_]), packed.saver, packed.saved));
    booking.close();
    return tensor;
  }

  // Compiled autograd and a node's `_raw_saved` attributes ask for what Python's hooks would hold.
  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data() const override {
    py::gil_scoped_acquire gil;
    auto safe = [](const Object& object) {
      return c10::SafePyObject(Py_NewRef(object.ptr()), getPyInterpreter());
    };
    if (auto* packed = std::get_if<std::shared_ptr<Packed>>(&held_)) {
      const Object& saver = (*packed)->saver;
      return std::pair(safe(package->partial(saver["core"_]["unpack"_], saver)), safe((*packed)->saved));
    }
    auto* weight = std::get_if<at::Tensor>(&held_);
    Object saved = new_saved(wrap(weight ? *weight : unpack_member(std::get<OfMember>(held_))));
    saved.set("version"_, version_);
    return std::pair(safe(package->saver["tensor_unless_modified"_]), safe(saved));
  }

 private:
  struct OfMember {
    View view;
    c10::VariableVersion counter;
    std::shared_ptr<Member> member;
    // Autograd saves a leaf itself, so assigning to its `.data` changes what backward reads.
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> leaf;
  };

  void save(const at::Tensor& tensor) {
    auto observer = std::get<std::shared_ptr<const Observer>>(std::move(held_));
    const Object &saver = observer->saver, &steps = observer->steps, follower = steps["follower"_];
    const Store* store = &observer->store;
    bool is_plain = store->is_plain(tensor);
    bool is_weight = (tensor.is_leaf() && tensor.requires_grad()) || !parameter_of(tensor).is_none();
    bool is_in_step = is_plain && follower && !was_abandoned(follower) && store->is_on_main();
    Object capsule;
    if (int64_t streak_saves = is_in_step ? steps["streak_saves"_].integer() : 0) {
      if (follower["folding"_].is_none()) follower.set("folding"_, capsule_for(std::make_unique<Folding>()));
      Folding::in(capsule = follower["folding"_])->count_save(*store, tensor, is_weight, streak_saves);
    }
    version_ = tensor._version();
    if (is_weight) return void(held_ = tensor);
    std::shared_ptr<Member> member;
    if (!capsule.is_none() && Folding::is_on && is_small(tensor.nbytes()))
      member = Folding::in(capsule)->add_save(*store, saver, follower, tensor.storage());
    else if (is_in_step && store->python["expects_to_fit"_])
      member = Unheld::add(saver, follower, tensor);
    if (!member) return void(held_ = share(new Packed{saver, pack(*store, saver, wrap(tensor))}));
    auto& save =
        held_.emplace<OfMember>(View::of(tensor), tensor.unsafeGetTensorImpl()->version_counter(), member);
    if (!tensor.requires_grad()) save.leaf = tensor.getIntrusivePtr();
  }

  void check_version(const at::Tensor& tensor, uint32_t version) const {
    if (version == version_) return;
    py::gil_scoped_acquire gil;
    Object saved = new_saved(wrap(tensor));
    saved.set("version"_, version_);
    raise(package->saver.call("modified_error"_, saved));
  }

  at::Tensor unpack_member(const OfMember& save) const {
    // Only PyTorch's own nodes are known to leave a saved tensor alone, and not to look at its storage.
    bool is_only_read = !c10::GradMode::is_enabled() && is_in_builtin_backward();
    auto [reference, offset] = save.member->find(is_only_read);
    c10::Storage storage = reference.lock();
    if (!storage) std::tie(storage, offset) = load(*save.member, is_only_read);
    at::Tensor tensor = save.view.over(std::move(storage), offset);
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->set_version_counter(save.counter);
    check_version(tensor, save.counter.current_version());
    auto leaf = save.leaf ? save.leaf->lock() : nullptr;
    return leaf ? at::Tensor(std::move(leaf)) : tensor;
  }

  // Returns the storage that has a member's bytes, and where they start in it.
  static std::pair<c10::Storage, size_t> load(Member& member, bool is_only_read) {
    py::gil_scoped_acquire gil;
    Member was = member;
    if (!was.bundle) return {was.storage, 0};
    const Object &saver = was.bundle->saver, &saved = was.bundle->saved;
    auto store = store_for(saver["store"_]);
    bool is_whole = saved["step"_].is_none();
    if (!is_whole && !saved["was_loaded"_]) {
      Folding* folding = Folding::in(Folding::capsule_of(saver["steps"_]));
      saver.call("on_bundle_load"_, saved, folding ? std::exchange(folding->seconds, 0) : 0.0);
    }
    c10::Storage storage = storage_of(restore_saved(*store, saver, saved["entry"_]));
    if (!is_only_read && !is_whole) {
      c10::Storage copy = copy_of(storage, was.offset, was.size_bytes);
      if (is_in_builtin_backward()) return {copy, 0};
      // Later loads have to see any edits. If the graph is kept, so is the copy, and it must be able to
      // leave.
      member.replace({copy});
      if (torch::autograd::get_current_graph_task_keep_graph()) hold_whole(*store, saver, member);
      return {copy, 0};
    }
    if (!is_only_read) {
      saver.call("unpack"_, saved);
    } else if (!store->has_side_streams.is_set()) {
      auto loaded = storage.getWeakStorageImpl();
      std::lock_guard lock(lists_mutex);
      was.bundle->loaded.swap(loaded);
    }
    return {storage, was.offset};
  }

  // It has the observer until the tensor is packed, and then a weight, a `Saved` or a member.
  std::variant<std::shared_ptr<const Observer>, at::Tensor, std::shared_ptr<Packed>, OfMember> held_;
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
