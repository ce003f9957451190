// Records the calls of ops that can be replayed, and replays them.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty_strided.h>

#include <cfloat>
#include <deque>

#include "runner.h"

namespace superneurons {

// Covers those that aren't among the bytes of `at::Context`.
inline size_t hash_of_library_settings(c10::Device device) {
  auto backend = device.is_cpu() ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA;
  size_t hash = size_t(at::globalContext().float32Precision(at::Float32Backend::GENERIC, at::Float32Op::ALL));
  for (auto kind : {at::Float32Op::ALL, at::Float32Op::MATMUL, at::Float32Op::CONV})
    hash = c10::get_hash(hash, int(at::globalContext().float32Precision(backend, kind)));
  if (device.is_cuda())
    for (const Object& setting : package->workspace_sizes)
      hash = c10::get_hash(hash, setting.at(0)().integer());
  return hash;
}

// Returns Python's record of the settings. Reading them there is slow, so it is done only once they change.
inline Object current_settings(c10::Device device, bool is_tuned) {
  constexpr size_t kMostKept = 16;
  static auto& known = *new std::deque<std::pair<std::string, Object>>;
  volatile double smallest_normal = DBL_MIN;
  int64_t others[] = {int(device.type()),
                      is_tuned,
                      int(c10::get_default_dtype_as_scalartype()),
                      at::get_num_threads(),
                      smallest_normal / 2 == 0,
                      is_tuned ? int64_t(hash_of_library_settings(device)) : 0};
  std::string_view context(reinterpret_cast<const char*>(&at::globalContext()), sizeof(at::Context));
  std::string_view rest(reinterpret_cast<const char*>(others), sizeof(others));
  for (const auto& [key, settings] : known)
    if (key.ends_with(rest) && key.starts_with(context)) return settings;
  std::string key = std::string(context).append(rest);
  Object settings =
      package->recording.call("current_settings"_, (device.is_cpu() ? "cpu"_ : "cuda"_)->text(), is_tuned);
  if (known.size() == kMostKept) known.pop_back();
  return known.emplace_front(key, settings).second;
}

// Stands for a tensor among a call's arguments. Without a version, only its layout matters.
struct Operand {
  size_t position;
  std::optional<size_t> index_in_list;
  Layout layout;
  Object version, keep_alive;
  bool requires_grad = false;
};

// Counts the records that a replay could start from. While there is none, no write has to be noted.
struct Replayable {
  Replayable() { count++; }
  Replayable(const Replayable&) = delete;
  ~Replayable() { count--; }
  static inline std::atomic<int64_t> count;
};

// Holds a call's arguments, with a gap for each operand. It is freed with its `Call`, and so under the GIL.
struct Recorded {
  const Op& op;
  Stack stack;
  std::vector<Operand> operands;
  at::Generator generator, random_state;
  Replayable replayable;

  static const Recorded& of(const Object& call) {
    return *static_cast<Recorded*>(PyCapsule_GetPointer(call["arguments"_].ptr(), nullptr));
  }
};

// Says whether a replay would hear of any change in an operand. One that `is_filled` has no bytes to rely on.
inline bool is_reliable_source(const Object& version, const at::Tensor& tensor, bool is_filled = false) {
  if (!parameter_of(tensor).is_none()) {
    // Loaders and checkpoint writers take pointers to weights, but don't write through them mid-step.
    if (version["exposure"_].is(package->exposure["RESIZED"_])) return false;
    version.set("is_weight"_, true);
    return true;
  }
  // Something unseen may have filled a blank one.
  Object maker = version["call"_];
  return maker ? is_filled || !maker["op"_]["is_blank"_] : !version["exposure"_];
}

// Makes one `Call`.
class CallRecorder {
 public:
  CallRecorder(const Store& store, const Op& op) : store_(store), op_(op) {}

  // Returns None if the call can't be replayed. `python_op` may be a variant of the op.
  Object record(const Object& python_op, const Object& cost, Arguments arguments) {
    if (op_.varies_on(store_.where) || (!op_.is_blank && !freeze_all(arguments))) return {};
    // The bytes that it starts from are about to be lost.
    if (op_.is_in_place && !(inputs_ && !recorded_->operands[0].position && inputs_.at(0)["call"_]))
      return {};
    if (op_.is_random && (!op_.is_attention || arguments[*op_.dropout].toDouble())) {
      bool is_given = op_.generator && arguments[*op_.generator].isGenerator();
      recorded_->generator = is_given ? arguments[*op_.generator].toGenerator()
                                      : at::globalContext().defaultGenerator(store_.where);
      recorded_->random_state = recorded_->generator.clone();
    }
    Object call = new_record(package->blank_call);
    call.set("order"_, store_.clock.load());
    call.set("op"_, python_op);
    call.set("cost"_, cost);
    call.set("settings"_, current_settings(store_.where, op_.is_tuned));
    call.set("inputs"_, inputs_);
    call.set("outputs"_, new_list());
    call.set("arguments"_, capsule_for(std::move(recorded_)));
    return call;
  }

 private:
  bool freeze_all(Arguments arguments) {
    recorded_->stack = arguments.vec();
    recorded_->operands.reserve(std::ranges::count_if(arguments, &c10::IValue::isTensor));
    auto statistics = op_.updated_statistics(arguments);
    for (size_t position = 0; position < arguments.size(); position++) {
      c10::IValue& item = recorded_->stack[position];
      bool is_unread = (!position && op_.reads_only_shape) || std::ranges::count(statistics, position);
      if (is_unread && item.isTensor() && item.toTensor().defined()) {
        if (!keep_layout(item, position)) return false;
      } else if (item.isList()) {
        c10::impl::GenericList list = item.toList().copy();
        for (size_t index = 0; index < list.size(); index++) {
          c10::IValue each = list.get(index);
          if (!freeze(each, position, index)) return false;
          list.set(index, each);
        }
        item = list;
      } else if (!freeze(item, position, std::nullopt)) {
        return false;
      }
    }
    return true;
  }

  bool keep_layout(c10::IValue& item, size_t position) {
    at::Tensor tensor = std::exchange(item, at::Tensor()).toTensor();
    if (!store_.is_plain(tensor)) return false;
    bool needs_only_type = op_.handle.operator_name().name.starts_with("aten::new_");
    recorded_->operands.push_back(
        {position, {}, needs_only_type ? Layout{tensor.scalar_type()} : Layout::of(tensor)});
    return true;
  }

  // Replaces a tensor by a gap or by a copy, and returns false if a replay couldn't rely on it.
  bool freeze(c10::IValue& item, size_t position, std::optional<size_t> index_in_list) {
    if (!item.isTensor() || !item.toTensor().defined() || is_number(item.toTensor())) return true;
    at::Tensor tensor = std::exchange(item, at::Tensor()).toTensor();
    if (!store_.is_plain(tensor)) {
      if (!is_plain(tensor, c10::kCPU) || tensor.dim()) return false;
      OnlyKernels only_kernels;
      item = tensor.clone();
      return true;
    }
    Object version = store_.track(tensor), maker = version["call"_];
    int64_t size_bytes = version["size_bytes"_].integer();
    bool is_small = size_bytes <= package->small_source_bytes;
    bool fills_it = !position && op_.is_in_place && op_.overwrites && int64_t(tensor.nbytes()) == size_bytes;
    if (!is_reliable_source(version, tensor, fills_it)) {
      if (!is_small || maker || !parameter_of(tensor).is_none()) return false;
      item = Layout::of(tensor).over(storage_of(wrap(tensor.storage()).call("clone"_)));
      return true;
    }
    Object keep_alive = is_small && !maker ? wrap(tensor.storage()) : Object();
    recorded_->operands.push_back(
        {position, index_in_list, Layout::of(tensor), version, keep_alive, tensor.requires_grad()});
    version.set("is_source"_, true);
    inputs_.append(version);
    return true;
  }

  const Store& store_;
  const Op& op_;
  std::unique_ptr<Recorded> recorded_{new Recorded{op_}};
  Object inputs_ = new_list();
};

inline Object argument_of(const Object& call, size_t position) {
  const Recorded& recorded = Recorded::of(call);
  for (const Operand& operand : recorded.operands)
    if (operand.position == position) return operand.layout.python();
  const c10::IValue& item = recorded.stack.at(position);
  Tensors copies = tensors_in(item);
  return copies.empty() ? Object(torch::jit::toPyObject(item)) : Layout::of(copies[0]).python();
}

// Gives a generator an earlier state for a while.
class Rewind {
 public:
  // Setting a CUDA generator's state makes it reseed cuDNN's RNN dropout, so another that shares it is used.
  Rewind(const at::Generator& generator, const at::Generator& earlier)
      : generator_(generator.device().is_cuda() ? generator.graphsafe_get_state() : generator) {
    generator_.set_state(earlier.get_state());
  }
  ~Rewind() { generator_.set_state(present_); }

 private:
  at::Generator generator_;
  at::Tensor present_ = generator_.get_state();
};

// Rebuilds a call's arguments over the storages in a dictionary, which go by version.
inline Stack arguments_for(const Store& store, const Recorded& recorded, const Object& storages) {
  Stack stack = recorded.stack;
  for (c10::IValue& item : stack)
    if (item.isList()) item = item.toList().copy();
  for (const Operand& operand : recorded.operands) {
    const Layout& layout = operand.layout;
    at::Tensor tensor = operand.version ? layout.over(storage_of(storages.get(operand.version)))
                                        : at::empty_strided(layout.shape, layout.strides,
                                                            at::dtype(layout.dtype).device(store.where));
    // Some kernels choose their algorithm by whether a gradient will be needed.
    if (operand.requires_grad) tensor.set_requires_grad(true);
    if (operand.index_in_list)
      stack[operand.position].toList().set(*operand.index_in_list, tensor);
    else
      stack[operand.position] = tensor;
  }
  // A replay then leaves the real generator alone.
  if (recorded.generator.defined() && recorded.op.generator)
    stack[*recorded.op.generator] = recorded.random_state.clone();
  return stack;
}

// Runs a recorded op on its rebuilt arguments. `python_op` may be a variant of it.
inline Tensors run_again(const Store& store, const Object& runner, const Op& op, const Object& python_op,
                         const Object& cost, const Stack& arguments) {
  Stack stack = arguments;
  auto run_in_python = [&] {
    PythonArguments python(op, stack = arguments);
    return_from_python(op, runner.call("run"_, python_op, python.args, python.kwargs, cost), stack);
  };
  if (Tensors operands = tensors_in(arguments);
      needs_runner(store, runner, op, operands) || needs_pager(store, runner, op, operands) ||
      (!store.python["is_limiting"_] && has_page(operands))) {
    run_in_python();
  } else if (auto failure = (py::gil_scoped_release(), Running(arguments),
                             attempt([&] { op.handle.callBoxed(stack); }))) {
    Object error = shortage_from(failure, runner, op, arguments);
    if (!runner.call("is_librarys_refusal"_, error, op.python)) raise(error);
    run_in_python();
  }
  return tensors_in(stack);
}

inline Tensors replay_op(const Store& store, const Object& runner, const Object& call,
                         const Object& storages) {
  const Recorded& recorded = Recorded::of(call);
  Stack arguments = arguments_for(store, recorded, storages);
  std::optional<Rewind> random_state;
  if (recorded.generator.defined() && !recorded.op.generator)
    random_state.emplace(recorded.generator, recorded.random_state);
  return run_again(store, runner, recorded.op, call["op"_], call["cost"_], arguments);
}

}  // namespace superneurons
