// Sees every op. It notes the writes and records the calls of most, and hands the rest to Python's observer.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <chrono>
#include <unordered_set>

#include "folding.h"

namespace superneurons {

constexpr DispatchKey kKey = DispatchKey::Fake;
constexpr DispatchKeySet kBelowKey(DispatchKeySet::FULL_AFTER, kKey);

// Holds those parts of Python's observer that every op looks at.
struct Observer {
  Object python, pack_hook, saver = pack_hook["args"_].at(0);
  Object steps = python["steps"_], runner = python["runner"_], pager = python["pager"_];
  Store store{python["store"_]};
  c10::SmallVector<Object, 4> marks = python["marks"_].items();
  bool may_recompute{python["may_recompute"_]}, is_exact{runner["is_exact"_]}, may_page{pager["is_enabled"_]};
  Slot recording{steps, "recording"_}, is_paging{pager, "is_active"_}, is_slicing{runner, "is_slicing"_};
  Slot records_calls{store.python, "records_calls"_}, tier_failure{runner["tiers"_], "failure"_};
  std::optional<Slot> overflows =
      runner["encoder"_] ? std::optional(Slot(runner["encoder"_], "overflows"_)) : std::nullopt;
  // These threads are known to have had their library readied for matrix products.
  mutable std::atomic<std::thread::id> blas_threads[2];

  // With grad off, unseen code may be at work. Under a mode, the op may not be what really runs.
  bool may_replay(const Op& op) const {
    return op.is_replayable && may_recompute && records_calls.is_set() && c10::GradMode::is_enabled() &&
           !c10::impl::TorchDispatchModeTLS::stack_len();
  }

  // Says whether a copy may be loading a weight from a mapped checkpoint, which paging has to hear of.
  bool may_load(const Op& op, const at::Tensor& source) const {
    return op.is_copy && may_page && source.is_cpu() && source.has_storage() && !source.storage().resizable() &&
           (store.where.is_cuda() || !c10::GradMode::is_enabled() || !source.requires_grad());
  }

  // Says whether there is nothing to do for an op but run it, as for most of backward. It needs no GIL.
  bool can_pass(const Op& op) const {
    if ((op.may_write && Replayable::count) || op.is_collective || may_replay(op) ||
        (op.is_convolution && !is_exact))
      return false;
    if (recording.is_set() || is_paging.is_set() || is_slicing.is_set()) return false;
    if (overflows && (overflows->is_set() || tier_failure.is_set())) return false;
    std::thread::id thread = std::this_thread::get_id();
    if (op.is_product && blas_threads[0].load() != thread && blas_threads[1].load() != thread) return false;
    auto is_empty = [](const Object& dictionary) { return !PyDict_GET_SIZE(dictionary.ptr()); };
    return std::ranges::all_of(marks, is_empty) && store.calls_back && store.is_on_default_main();
  }

  // Another thread may end the budget while a kernel runs, so each op takes a share in it.
  static std::shared_ptr<const Observer> current() {
    std::lock_guard lock(lists_mutex);
    return in_force;
  }

  static void set_current(const Object& python, const Object& pack_hook) {
    auto observer = python ? share(new const Observer{python, pack_hook}) : nullptr;
    std::lock_guard lock(lists_mutex);
    in_force.swap(observer);
  }

  static inline auto& in_force = *new std::shared_ptr<const Observer>;
};

// Hashes what a call's cost depends on, which is what Python's table of costs goes by.
inline size_t signature(size_t seed, const c10::IValue& item) {
  if (item.isTensor() && item.toTensor().defined()) {
    const at::Tensor& tensor = item.toTensor();
    return c10::get_hash(seed, tensor.sizes(), tensor.scalar_type(), tensor.device());
  }
  if (item.isList())
    for (const c10::IValue& each : item.toListRef()) seed = signature(seed, each);
  if (item.isDevice()) return c10::get_hash(seed, item.toDevice());
  if (item.isInt()) return c10::get_hash(seed, item.toInt());
  return c10::get_hash(seed, item.isBool() ? item.toBool() : item.isDouble() && item.toDouble() != 0);
}

// Takes one op through the core. It holds the GIL, except while the kernel runs.
class Observation {
 public:
  Observation(const Observer& observer, const Op& op, Arguments arguments, Stack& stack, size_t stack_bottom,
              SampledBooking& booking)
      : booking_(booking),
        observer_(&observer),
        op_(op),
        arguments_(arguments),
        stack_(stack),
        stack_bottom_(stack_bottom) {}

  void run(const auto& kernel) {
    int rewritten = Segment::kNoSlot;
    for (const at::Tensor& tensor : written_tensors_)
      if (folding_ && store_.is_plain(tensor)) rewritten = folding_->before_write(tensor.storage());
    if ((is_folded_ = can_fold())) recording_ = {};
    if (needs_observer()) return hand_over();
    std::exception_ptr failure = start(kernel);
    if (failure) return recover(failure);
    finish();
    if (is_folded_) fold(rewritten);
  }

  std::exception_ptr start(const auto& kernel) {
    // Folded ops count only now and then, to order the uses of pages. The ranking of victims ages by the
    // clock.
    store_.clock += !is_folded_ || (observer_->is_paging.is_set() && ++folding_->ops % 16 == 0);
    if (op_.is_product && store_.is_plain(operands_[0])) note_blas_thread();
    Running running(op_.read_among(arguments_));  // Preparing for a write may evict, too.
    auto is_tracked = [&](const at::Tensor& each) { return !!store_.find(each); };
    if (recording_ || may_replay_ || std::ranges::any_of(written_tensors_, is_tracked)) before();
    bool is_in_forward = c10::GradMode::is_enabled();
    if ((recording_ || (observer_->is_paging.is_set() && is_in_forward)) && steps_["follower"_])
      note_weights();
    return booking_.without([&] {
      py::gil_scoped_release without_gil;
      if (!is_folded_) return attempt(kernel);
      auto started = std::chrono::steady_clock::now();
      std::exception_ptr failure = attempt(kernel);
      seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
      return failure;
    });
  }

  void finish() {
    after(results());
    if (observer_->is_paging.is_set()) list_for_paging();
  }

  void recover(std::exception_ptr failure) {
    Object shortage = shortage_from(failure, runner_, op_, arguments_);
    stack_.resize(stack_bottom_);
    stack_.insert(stack_.end(), arguments_.begin(), arguments_.end());
    // A list may yet fit in parts.
    hand_over(op_.is_listwise && !op_.may_write ? Object() : shortage);
  }

  void list_for_paging() const {
    if (Object follower = steps_["follower"_]; follower && follower["moves"_] && !is_folded_) return;
    Object large = new_list();
    for (const at::Tensor& tensor : results())
      if (store_.is_plain(tensor) && tensor.storage().nbytes() >= package->table["MIN_PAGE_BYTES"_].real())
        large.append(wrap(tensor));
    if (!large) return;
    auto lock = store_.lock();
    observer_->python.call("list_results"_, op_.python, large);
  }

 private:
  Tensors results() const { return tensors_in(Arguments(stack_).slice(stack_bottom_)); }

  // Remembers the two threads that ran products last. As a rule, they are those of forward and backward.
  void note_blas_thread() const {
    auto& [latest, earlier] = observer_->blas_threads;
    if (latest.load() != std::this_thread::get_id()) earlier = latest.exchange(std::this_thread::get_id());
  }

  // Choosing who takes the op

  // With grad off nothing is replayed, so an op of any size can do without a record.
  bool can_fold() const {
    if (!folding_ || !Folding::is_on) return false;
    auto is_small_part = [](const at::Tensor& each) { return is_small(each.numel() * each.itemsize()); };
    auto is_small_whole = [&](const at::Tensor& each) {
      return store_.is_plain(each) && is_small(each.storage().nbytes());
    };
    auto is_foldable = [&](const at::Tensor& each) {
      return is_small_part(each) || !parameter_of(each).is_none();
    };
    return !c10::GradMode::is_enabled() || (std::ranges::all_of(operands_, is_foldable) &&
                                            std::ranges::all_of(written_tensors_, is_small_whole));
  }

  bool needs_observer() {
    if (op_.is_collective || has_marked_operand()) return true;
    if (!operands_.empty() && observer_->may_load(op_, operands_.back())) return true;
    if (recording_ && observer_->is_paging.is_set()) return true;
    if (observer_->is_slicing.is_set() && (op_.is_listwise || might_be_sliced())) return true;
    may_replay_ = !is_folded_ && observer_->may_replay(op_);
    if (may_replay_ || recording_) cost_ = find_cost();
    may_replay_ = may_replay_ && cost_;
    if (recording_ && (!cost_ || cost_["timed_runs"_].integer() < package->timed_runs)) return true;
    if (may_replay_ && op_.is_attention && !cost_["repeats_under"_].is(current_settings(store_.where, true)))
      return true;
    if (needs_runner(store_, runner_, op_, operands_)) return true;
    return needs_pager(store_, runner_, op_, operands_) && (op_.may_write || !op_.is_aten || !page_in());
  }

  // Has Python bring back the operands, which takes far less than handing it the op.
  bool page_in() const {
    Object used = new_list();
    for (const at::Tensor& tensor : operands_)
      if (Object page = package->pages.get(identity_of(tensor))) used.append(page);
    Running running(arguments_);
    return !!observer_->python.call("page_in"_, used);
  }

  bool has_marked_operand() const {
    for (const Object& marks : observer_->marks)
      if (marks && std::ranges::any_of(
                       operands_, [&](const at::Tensor& each) { return !!marks.get(identity_of(each)); }))
        return true;
    return false;
  }

  bool might_be_sliced() const {
    Object tiling = observer_->python["tiling"_], cost = find_cost();
    if (!cost || tiling["least_failed_bytes"_].get(op_.name) ||
        std::ranges::any_of(arguments_, &c10::IValue::isStorage))
      return true;
    return cost["output_bytes"_].real() >= tiling["least_deferred_bytes"_].real();
  }

  // Returns None for an op that runs elsewhere, on unusual tensors, or in a compiler's trace.
  Object find_cost() const {
    constexpr int64_t kMostKept = 8192;
    auto is_usual = [&](const at::Tensor& each) {
      return store_.is_plain(each) || is_plain(each, c10::kCPU);
    };
    bool is_tracing =
        c10::impl::tls_local_dispatch_key_set().included_.has_backend(c10::BackendComponent::MetaBit);
    if (is_tracing || !std::ranges::all_of(operands_, is_usual)) return {};
    size_t hash = std::hash<const Op*>()(&op_);
    for (const c10::IValue& item : arguments_) hash = signature(hash, item);
    Object known = store_.device["costs"_]["by_hash"_], key = hash, cost = known.get(key);
    if (cost.is_none()) {
      PythonArguments python(op_, arguments_);
      cost = store_.device.call("cost_of"_, op_.python, python.args, python.kwargs);
      if (PyDict_GET_SIZE(known.ptr()) >= kMostKept) known.call("clear"_);
      known.put(key, cost ? cost : false);
    }
    return cost;
  }

  void hand_over(const Object& shortage = {}) {
    PythonArguments python(op_, arguments_);
    PyFrameObject* frame = PyEval_GetFrame();
    Object caller = frame ? reinterpret_cast<PyObject*>(frame) : Py_None;
    return_from_python(
        op_, observer_->python.call("dispatch"_, op_.python, python.args, python.kwargs, caller, shortage),
        stack_);
  }

  // Before the kernel

  void before() {
    auto lock = store_.lock();
    if (!steps_["recording"_])
      store_.collect();
    else if (store_.dead_storages.size() || store_.dead_entries.size())
      steps_.call("collect"_);
    // That may have ended a recording which has grown too long.
    if (!recording_.is(steps_["recording"_])) recording_ = {};
    if (may_replay_ && !steps_["follower"_] && store_.clock > steps_["next_cut"_].integer())
      steps_.call("cut_recipes"_);
    for (const at::Tensor& tensor : operands_) {
      // Borrowed memory may be a mapped file, which has to be read in before a kernel reads it too fast.
      if (!store_.is_plain(tensor) || !(recording_ || (may_replay_ && !tensor.storage().resizable())))
        continue;
      Object version = store_.find(tensor);
      reads_.push_back(version ? version : observer_->python.call("version_of"_, wrap(tensor)));
    }
    if (may_replay_) call_ = CallRecorder(store_, op_).record(op_.python, cost_, arguments_);
    std::unordered_set<intptr_t> seen;
    for (const at::Tensor& tensor : written_tensors_) {
      Object old = store_.is_plain(tensor) ? store_.find(tensor) : Object();
      if (!old || (recording_ && !seen.insert(identity_of(tensor)).second)) continue;
      written_.push_back(prepare_write(old));
      if (!recording_) continue;
      recording_.call("add_overwrite"_, old, written_.back());
      writes_weight_ = writes_weight_ || !parameter_of(tensor).is_none();
    }
  }

  // Gives a storage a new version. Only the old one of an entry may need a copy, which takes Python.
  Object prepare_write(const Object& old) const {
    Object storage = live_storage(old);
    if (live_entry(old)) return observer_->python["writes"_].call("prepare"_, old, storage, op_.name);
    // No recipe refers to most of what an optimizer writes.
    if (!recording_ && !old["is_source"_] && !old["call"_]) return old;
    if (old["was_replayed_from"_]) store_.share(storage);
    return store_.succeed(old, storage, op_.name);
  }

  void note_weights() const {
    for (const at::Tensor& tensor : operands_)
      if (Object weight = tensor.requires_grad() && store_.is_plain(tensor) ? parameter_of(tensor) : Object();
          !weight.is_none())
        steps_["weights"_]["of_this_step"_].put(identity_of(tensor), weight);
  }

  // After the kernel

  void after(const Tensors& results) const {
    if (!call_ && !recording_ && written_.empty()) return;
    // An op may resize what it writes.
    for (const Object& version : written_)
      if (Object storage = live_storage(version); !storage.is_none())
        version.set("size_bytes"_, storage_of(storage).nbytes());
    if (!call_ && !recording_) return;
    if (call_ && op_.is_in_place) attach(written_[0]);
    c10::SmallVector<Object, 2> made;
    for (size_t position = 0; position < results.size(); position++) {
      const at::Tensor& tensor = results[position];
      if (!store_.is_plain(tensor) || store_.find(tensor)) continue;
      const Object& version = made.emplace_back(store_.track(tensor));
      version.set("op_name"_, op_.name);
      // Bytes that the result doesn't cover would come back different.
      if (!call_ || tensor.nbytes() != tensor.storage().nbytes()) continue;
      version.set("result"_, position);
      attach(version);
    }
    if (!recording_ || !recording_.is(steps_["recording"_])) return;
    auto lock = store_.lock();
    made.append(written_);
    observer_->python.call("write_down"_, op_.python, call_, new_list(reads_), new_list(made), cost_,
                           writes_weight_);
  }

  void fold(int rewritten) {
    Tensors made = results();
    auto is_large = [&](const at::Tensor& each) { return store_.is_plain(each) && !is_small(each.nbytes()); };
    bool may_replay = observer_->may_replay(op_) && !op_.is_random;
    if (!op_.may_write && c10::GradMode::is_enabled() && std::ranges::any_of(made, is_large)) {
      // Its operands are as they were, so it can still be given a record of its own.
      if (!(cost_ = find_cost())) return;
      store_.clock++;  // Calls are replayed in the clock's order.
      recording_ = steps_["recording"_], may_replay_ = may_replay && !op_.is_attention;
      return before(), after(made);
    }
    folding_->seconds += seconds_;
    // A generator's state would take about as much as a small result, so that is kept instead.
    if (may_replay && !op_.is_blank && !op_.is_attention && !op_.varies_on(store_.where))
      folding_->add_op(store_, op_, arguments_, made, op_.is_in_place ? rewritten : Segment::kNoSlot,
                       seconds_);
  }

  void attach(const Object& version) const {
    call_["outputs"_].append(weak(version));
    version.set("call"_, call_);
  }

  SampledBooking& booking_;
  const Observer* observer_;
  const Op& op_;
  Arguments arguments_;
  Stack& stack_;
  size_t stack_bottom_;
  Tensors operands_ = tensors_in(arguments_), written_tensors_ = op_.written_tensors(arguments_);
  const Store& store_ = observer_->store;
  const Object &steps_ = observer_->steps, &runner_ = observer_->runner;
  Object recording_ = steps_["recording"_], cost_, call_;
  c10::SmallVector<Object, 2> reads_, written_;
  Object folding_capsule_ = Folding::capsule_of(steps_);
  Folding* folding_ = Folding::in(folding_capsule_);
  double seconds_ = 0;
  bool is_folded_ = false, may_replay_ = false, writes_weight_ = false;
};

inline void on_op(const c10::OperatorHandle& handle, DispatchKeySet keys, Stack* stack) {
  auto kernel = [&] { handle.redispatchBoxed(keys & kBelowKey, stack); };
  std::shared_ptr<const Observer> observer = Observer::current();
  const Op* op = observer ? ops->find(handle) : nullptr;
  if (!op) return kernel();  // The key stays on for the ops that this one calls.

  c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  size_t stack_bottom = stack->size() - op->argument_count;
  // The kernel takes its arguments off the stack, and a refused op needs them again.
  c10::SmallVector<c10::IValue, 8> arguments(stack->begin() + stack_bottom, stack->end());
  std::exception_ptr failure;
  bool is_passed = observer->can_pass(*op) && !(op->is_copy && observer->may_load(*op, arguments[op->is_in_place].toTensor()));
  if (is_passed) {
    observer->store.clock++;
    failure = (Running(op->read_among(arguments)), attempt(kernel));
    // A request for memory may have turned paging on, which has to hear of the results.
    if (!failure && !observer->is_paging.is_set()) return;
  }
  py::gil_scoped_acquire gil;
  try {
    SampledBooking booking;
    if (Observation observation(*observer, *op, arguments, *stack, stack_bottom, booking); !is_passed)
      observation.run(kernel);
    else
      failure ? observation.recover(failure) : observation.list_for_paging();
    booking.close();
  } catch (const py::error_already_set& error) {
    // Ctrl-C may have struck in the middle of writing the op down.
    if (error.matches(PyExc_KeyboardInterrupt)) observer->steps.call("abandon"_);
    throw;
  }
}

}  // namespace superneurons
