// Records a run of small ops compactly, and replays it as one call whose result is a bundle.
#pragma once

#include <ATen/ScalarOps.h>

#include <unordered_set>

#include "calls.h"
#include "members.h"

namespace superneurons {

// Its storages go by numbered slots. One is either made by a recorded op, or is a source from outside.
class Segment {
 public:
  static constexpr int kNoSlot = -1;
  static constexpr const char* kName = "segment";

  // Returns null for the call of a single op.
  static const Segment* of(const Object& call) {
    PyObject* capsule = call["arguments"_].ptr();
    return PyCapsule_IsValid(capsule, kName) ? static_cast<Segment*>(PyCapsule_GetPointer(capsule, kName))
                                             : nullptr;
  }

  size_t op_count() const { return rows_.size(); }
  double seconds() const { return seconds_; }
  const Object& settings() const { return settings_[true]; }
  size_t record_bytes() const {
    return rows_.size() * sizeof(Row) + constants_.size() * sizeof(c10::IValue) +
           operands_.size() * sizeof(SlotOperand);
  }

  // Recording

  // Forgets how a storage was made, and returns the slot that it had for that. A source gets a copy.
  int before_write(const c10::Storage& storage, LooseMembers& loose) {
    int* found = slots_.find(storage);
    if (!found) return kNoSlot;
    int slot = *found;
    slots_.erase(storage);
    auto source = sources_.find(slot);
    if (source == sources_.end()) return slot;
    if (source->second.member) sources_[slot].member = loose.of(copy_of(storage, 0, storage.nbytes()));
    return kNoSlot;
  }

  // Adds an op that has run, unless a replay couldn't rely on it. One in place has rewritten that slot.
  void add(const Store& store, LooseMembers& loose, const Op& op, Arguments arguments, const Tensors& results,
           int rewritten, float seconds) {
    if (rows_.empty())
      for (bool is_tuned : {false, true}) settings_[is_tuned] = current_settings(store.where, is_tuned);
    if (!settings_[op.is_tuned].is(current_settings(store.where, op.is_tuned))) return;
    if (op.may_write && rewritten == kNoSlot) return;
    if (op.may_write) slots_[results[0].storage()] = rewritten;

    Row row{&op, uint32_t(constants_.size()), uint32_t(operands_.size())};
    bool is_reliable = true;
    for (size_t position = 0; position < arguments.size(); position++) {
      c10::IValue item = arguments[position];
      if (item.isTensorList() && item.toListRef().size() < kAlone) {
        c10::impl::GenericList list = item.toList().copy();
        for (size_t index = 0; index < list.size(); index++) {
          is_reliable &= add_operand(store, loose, list.get(index).toTensor(), position, index);
          list.set(index, at::Tensor());
        }
        item = list;
      } else if (item.isTensor() && item.toTensor().defined() && is_number(item.toTensor())) {
        item = (OnlyKernels(), item.toTensor().item());
      } else if (item.isTensor() && item.toTensor().defined()) {
        is_reliable &= add_operand(store, loose, std::exchange(item, {}).toTensor(), position, kAlone);
      } else {
        is_reliable &= tensors_in(item).empty();
      }
      constants_.push_back(std::move(item));
    }
    if (!is_reliable) {
      if (op.may_write) slots_.erase(results[0].storage());
      constants_.resize(row.first_constant), operands_.resize(row.first_operand);
      return;
    }
    row.end_operand = operands_.size(), row.seconds = seconds;
    row.first_result = op.may_write ? rewritten : slot_count_;
    row.result_count = results.size();
    for (const at::Tensor& result : op.may_write ? Tensors() : results) {
      // Bytes that a result doesn't cover would come back different.
      bool is_whole = store.is_plain(result) && result.nbytes() == result.storage().nbytes();
      if (is_whole && !slots_.find(result.storage())) slots_[result.storage()] = slot_count_;
      slot_count_++;
    }
    rows_.push_back(row);
    if (!replayable_) replayable_.emplace();
  }

  // Closing

  // Takes out of a list the members that it has made. It then keeps only the ops and sources that those need.
  Members claim(Members& members) {
    Members made;
    std::vector<bool> is_needed(slot_count_);
    size_t made_bytes = 0;
    std::erase_if(members, [&](const auto& member) {
      int* slot = slots_.find(member->storage);
      if (!slot || sources_.count(*slot)) return false;
      is_needed[outputs_.emplace_back(*slot)] = true;
      made_bytes += made.emplace_back(member)->storage.nbytes();
      return true;
    });
    slots_ = {};
    for (auto row = rows_.rbegin(); row != rows_.rend(); row++) {
      auto results = is_needed.begin() + row->first_result;
      if (std::none_of(results, results + row->result_count, std::identity())) row->op = nullptr;
      for (size_t index = row->first_operand; row->op && index < row->end_operand; index++)
        is_needed[operands_[index].slot] = true;
      seconds_ += row->op ? row->seconds : 0;
    }
    std::erase_if(rows_, [](const Row& row) { return !row.op; });
    std::erase_if(sources_, [&](const auto& source) { return !is_needed[source.first]; });
    rows_.shrink_to_fit(), constants_.shrink_to_fit(), operands_.shrink_to_fit();
    if (made_bytes > 2 * record_bytes()) return made;
    // The record of ops on a few numbers takes more than they do.
    members.insert(members.end(), made.begin(), made.end());
    sources_.clear();
    return {};
  }

  // Adds the sources that the program still holds. The bundle gets a copy, so that they can leave later.
  void add_sources_to(Members& members) {
    std::unordered_set<std::shared_ptr<Member>> listed(members.begin(), members.end());
    for (auto& [slot, source] : sources_)
      if (source.member && !listed.count(source.member))
        members.push_back(source.member = std::make_shared<Member>(source.member->storage));
  }

  // Returns the versions that a replay reads. The small sources must be in a bundle by now.
  Object take_inputs() {
    Object inputs = py::dict();
    for (auto& [slot, source] : sources_) {
      if (auto member = std::exchange(source.member, {})) {
        source.keep_alive = member->bundle->saved["entry"_];
        source.version = source.keep_alive["version"_], source.offset = member->offset;
      }
      source.version.set("is_source"_, true);
      inputs.put(source.version, {});
    }
    return Object::own(PyDict_Keys(inputs.ptr()));
  }

  // Replaying

  at::Tensor replay(const Store& store, const Object& runner, const Object& storages) const {
    std::vector<c10::Storage> slots(slot_count_), parts;
    std::vector<size_t> offsets(slot_count_), uses(slot_count_);
    for (const auto& [slot, source] : sources_)
      slots[slot] = storage_of(storages.get(source.version)), offsets[slot] = source.offset;
    for (const Row& row : rows_)
      for (const SlotOperand& operand : operands_of(row)) uses[operand.slot]++;
    for (int slot : outputs_) uses[slot]++;

    for (const Row& row : rows_) {
      Stack stack = constants_of(row);
      for (const SlotOperand& operand : operands_of(row)) {
        at::Tensor tensor = operand.view.over(slots[operand.slot], offsets[operand.slot]);
        if (operand.requires_grad) tensor.set_requires_grad(true);
        if (operand.index_in_list == kAlone)
          stack[operand.position] = std::move(tensor);
        else
          stack[operand.position].toList().set(operand.index_in_list, tensor);
        if (!--uses[operand.slot]) slots[operand.slot] = {};
      }
      int slot = row.first_result;
      for (const at::Tensor& result : run_again(store, runner, *row.op, row.op->python, {}, stack))
        if (uses[slot++]) slots[slot - 1] = result.storage();
    }
    for (int slot : outputs_) parts.push_back(std::move(slots[slot]));
    c10::Storage bundle = gather(store, runner, parts, offsets);
    return bytes_of(bundle, 0, bundle.nbytes());
  }

 private:
  static constexpr uint16_t kAlone = -1;

  struct SlotOperand {
    View view;
    int slot;
    uint16_t index_in_list;
    uint8_t position;
    bool requires_grad;
  };

  struct Row {
    const Op* op;
    uint32_t first_constant, first_operand, end_operand, first_result, result_count;
    float seconds;
  };

  // A small one is a member until the segment is closed. Any other has a version, which a write would end.
  struct Source {
    std::shared_ptr<Member> member;
    Object version, keep_alive;
    size_t offset = 0;
  };

  c10::ArrayRef<SlotOperand> operands_of(const Row& row) const {
    return c10::ArrayRef(operands_).slice(row.first_operand, row.end_operand - row.first_operand);
  }

  bool add_operand(const Store& store, LooseMembers& loose, const at::Tensor& tensor, uint8_t position,
                   uint16_t index_in_list) {
    if (!tensor.defined() || !store.is_plain(tensor)) return false;
    int* slot = slots_.find(tensor.storage());
    if (!slot && !(slot = add_source(store, loose, tensor))) return false;
    operands_.push_back({View::of(tensor), *slot, index_in_list, position, tensor.requires_grad()});
    return true;
  }

  int* add_source(const Store& store, LooseMembers& loose, const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.storage();
    bool is_member = is_small(storage.nbytes()) && storage.resizable() && parameter_of(tensor).is_none();
    Object version = is_member ? store.find(tensor) : store.track(tensor);
    if (version && !is_reliable_source(version, tensor)) return nullptr;
    if (!is_member) version.set("is_source"_, true);
    sources_[slot_count_] = is_member ? Source{loose.of(storage)} : Source{nullptr, version};
    return &(slots_[storage] = slot_count_++);
  }

  Stack constants_of(const Row& row) const {
    auto first = constants_.begin() + row.first_constant;
    Stack stack(first, first + row.op->argument_count);
    for (size_t position = 0; position < stack.size(); position++) {
      c10::IValue& item = stack[position];
      if (item.isTensorList()) item = item.toList().copy();
      if (item.isScalar() && row.op->takes_tensor[position])
        item = at::native::wrapped_scalar_tensor(item.toScalar());
    }
    return stack;
  }

  std::vector<Row> rows_;
  std::vector<c10::IValue> constants_;  // Each op's arguments, with a gap for each operand.
  std::vector<SlotOperand> operands_;
  std::map<int, Source> sources_;
  std::vector<int> outputs_;
  ByStorage<int> slots_;
  int slot_count_ = 0;
  double seconds_ = 0;
  std::optional<Replayable> replayable_;
  Object settings_[2];  // They go by whether an op is tuned.
};

}  // namespace superneurons
