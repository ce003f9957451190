// Lets C++ work on Python's objects tersely and quickly. All of it needs the GIL.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <structmember.h>
#include <torch/csrc/utils/pythoncapi_compat.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <random>
#include <thread>

namespace superneurons {
namespace py = pybind11;

// `"size_bytes"_` is the name of an attribute. It remembers where the classes that it has met keep that.
// A kernel leaves little of ours in the processor's caches, so Python's own look-up takes many times as long.
class Attribute {
 public:
  constexpr Attribute(const char* literal) : literal_(literal) {}

  PyObject* text() { return text_ ? text_ : text_ = PyUnicode_InternFromString(literal_); }

  // Returns null unless the attribute is a slot.
  PyObject** slot_of(PyObject* object) {
    if (types_[0] != Py_TYPE(object)) [[unlikely]]
      meet(Py_TYPE(object));
    return offsets_[0] ? reinterpret_cast<PyObject**>(object) + offsets_[0] : nullptr;
  }

 private:
  [[gnu::noinline]] void meet(PyTypeObject* type) {
    std::swap(types_[0], types_[1]);
    std::swap(offsets_[0], offsets_[1]);
    if (types_[0] == type) return;
    PyObject* found = _PyType_Lookup(type, text());
    bool is_member = found && Py_IS_TYPE(found, &PyMemberDescr_Type);
    PyMemberDef* member = is_member ? reinterpret_cast<PyMemberDescrObject*>(found)->d_member : nullptr;
    offsets_[0] = member && member->type == T_OBJECT_EX ? member->offset / sizeof(PyObject*) : 0;
    // The type is kept alive, or another could take its address.
    Py_INCREF(types_[0] = type);
  }

  PyTypeObject* types_[2] = {};
  uint32_t offsets_[2] = {};
  const char* literal_;
  PyObject* text_ = nullptr;
};
using Name = Attribute*;

template <size_t kSize>
struct Literal {
  char text[kSize];
  constexpr Literal(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
};

template <Literal kLiteral>
Name operator""_() {
  static constinit Attribute attribute(kLiteral.text);
  return &attribute;
}

inline void check(bool has_succeeded) {
  if (!has_succeeded) throw py::error_already_set();
}

// Owns a reference. It is None by default, and is true or false as it would be in Python.
class Object {
 public:
  Object() : Object(Py_None) {}
  Object(py::handle object) : object_(py::reinterpret_borrow<py::object>(object)) {}
  Object(PyObject* borrowed) : Object(py::handle(borrowed)) {}
  Object(double value) : Object(own(PyFloat_FromDouble(value))) {}
  template <std::integral Number>
  Object(Number value)
      : Object(own(std::same_as<Number, bool> ? PyBool_FromLong(value) : PyLong_FromLongLong(value))) {}

  static Object own(PyObject* result) {
    check(result);
    Object object(result);
    Py_DECREF(result);
    return object;
  }

  PyObject* ptr() const { return object_.ptr(); }
  const py::object& python() const { return object_; }
  bool is(const Object& other) const { return ptr() == other.ptr(); }
  bool is_none() const { return ptr() == Py_None; }
  explicit operator bool() const {
    return ptr() == Py_True || (!is_none() && ptr() != Py_False && PyObject_IsTrue(ptr()) > 0);
  }
  int64_t integer() const { return PyLong_AsLongLong(ptr()); }
  double real() const { return PyFloat_AsDouble(ptr()); }

  // Attributes and calls

  Object operator[](Name name) const {
    PyObject** slot = name->slot_of(ptr());
    return slot && *slot ? Object(*slot) : own(PyObject_GetAttr(ptr(), name->text()));
  }
  void set(Name name, const Object& value) const {
    if (PyObject** slot = name->slot_of(ptr()))
      Py_XSETREF(*slot, Py_NewRef(value.ptr()));
    else
      check(!PyObject_SetAttr(ptr(), name->text(), value.ptr()));
  }
  void add(Name name, int64_t amount) const { set(name, (*this)[name].integer() + amount); }

  Object operator()(const auto&... arguments) const {
    return own(PyObject_CallFunctionObjArgs(ptr(), Object(arguments).ptr()..., nullptr));
  }
  // Calls one of the package's methods or functions, and books the time as overhead.
  Object call(Name method, const auto&... arguments) const;

  // Returns what a weak reference refers to. It is None if that has died, or if this is None.
  Object referent() const {
    PyObject* object;
    return !is_none() && PyWeakref_GetRef(ptr(), &object) > 0 ? own(object) : Object();
  }

  // Lists and tuples. Deques and bytes have a size too.

  int64_t size() const { return Py_SIZE(ptr()); }
  Object at(int64_t index) const { return PySequence_Fast_GET_ITEM(ptr(), index); }
  void append(const Object& item) const { check(!PyList_Append(ptr(), item.ptr())); }

  // Returns a copy, since another thread may change the list whenever Python runs. None has no items.
  c10::SmallVector<Object, 4> items() const;

  // Dictionaries

  Object get(const Object& key) const {
    PyObject* value = PyDict_GetItem(ptr(), key.ptr());
    return value ? value : Py_None;
  }
  void put(const Object& key, const Object& value) const {
    check(!PyDict_SetItem(ptr(), key.ptr(), value.ptr()));
  }
  Object pop(const Object& key) const {
    Object value = get(key);
    if (PyDict_DelItem(ptr(), key.ptr())) PyErr_Clear();
    return value;
  }

 private:
  py::object object_;
};

inline c10::SmallVector<Object, 4> Object::items() const {
  if (is_none()) return {};
  PyObject** first = PySequence_Fast_ITEMS(ptr());
  return c10::SmallVector<Object, 4>(first, first + PySequence_Fast_GET_SIZE(ptr()));
}

inline Object import(const char* module) { return Object::own(PyImport_ImportModule(module)); }

[[noreturn]] inline void raise(const Object& error) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
  throw py::error_already_set();
}

inline Object new_list(c10::ArrayRef<Object> items = {}) {
  Object list = Object::own(PyList_New(0));
  for (const Object& item : items) list.append(item);
  return list;
}

inline Object new_tuple(const auto&... items) {
  return Object::own(PyTuple_Pack(sizeof...(items), Object(items).ptr()...));
}

inline Object weak(const Object& target, const Object& on_death = {}) {
  return Object::own(PyWeakref_NewRef(target.ptr(), on_death.ptr()));
}

// Shares a record of Python's objects with code that may let go of it without the GIL.
template <typename Record>
std::shared_ptr<Record> share(Record* record) {
  auto free = [](Record* shared) {
    if (Py_IsInitialized()) py::gil_scoped_acquire(), delete shared;
  };
  return {record, free};
}

// Returns a Python object that owns one of C++.
template <typename Item>
Object capsule_for(std::unique_ptr<Item> item, const char* name = nullptr) {
  auto free = [](PyObject* capsule) {
    delete static_cast<Item*>(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
  };
  return Object::own(PyCapsule_New(item.release(), name, free));
}

// Copies an instance of a class with slots, which is quicker than running its constructor.
inline Object new_record(const Object& blank) {
  PyTypeObject* type = Py_TYPE(blank.ptr());
  Object record = Object::own(type->tp_alloc(type, 0));
  auto slot = [](const Object& of, PyMemberDef* member) -> PyObject*& {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(of.ptr()) + member->offset);
  };
  for (PyMemberDef* member = type->tp_members; member->name; member++)
    slot(record, member) = Py_XNewRef(slot(blank, member));
  return record;
}

// Holds what the core takes from the package's modules.
struct Package {
  Object records = import("superneurons._memory.records");
  Object torch_private = import("superneurons._base.torch_private");
  Object recording = import("superneurons._ops.recording");
  Object table = import("superneurons._memory.table");
  Object ops = import("superneurons._ops.op");
  Object saver = import("superneurons._step.saver"), bundles = import("superneurons._step.bundles");
  Object budget_error = import("superneurons._base.errors")["BudgetError"_];
  Object time = import("time"), timesheet = import("superneurons._base.timesheet")["timesheet"_];
  Object partial = import("functools")["partial"_];
  Object layout = import("superneurons._base.storages")["Layout"_];
  Object exposure = import("superneurons._base.storages")["Exposure"_];
  Object pages = import("superneurons._memory.paging.pages")["by_identity"_];
  Object visits = import("superneurons._memory.paging.visits");
  Object hollow = import("superneurons._backends.hollow")["identities"_];
  Object parameter = import("torch.nn")["Parameter"_], tensor = import("torch")["Tensor"_];
  c10::SmallVector<Object, 4> workspace_sizes = torch_private["BLAS_WORKSPACE_SIZES"_].items();
  Object shared_origin = records["shared_origin"_], set_compiler = torch_private["set_compiler"_];

  Object blank_version = records["Version"_](0, Py_None);
  Object blank_entry = records["Entry"_](Py_None, 0);
  Object blank_call = records["Call"_](0, Py_None, Py_None, Py_None);
  Object blank_saved = records["Saved"_](Py_None, 0);

  Object on_device = records["Location"_]["DEVICE"_], nowhere = records["Location"_]["NOWHERE"_];
  Object on_tier = records["Location"_]["TIER"_], arriving = records["Location"_]["ARRIVING"_];
  Object fetch = import("superneurons._plan.plan")["Verb"_]["FETCH"_];
  Object drop = import("superneurons._plan.plan")["Verb"_]["DROP"_];
  Object drop_each_time = import("superneurons._plan.plan")["Verb"_]["DROP_EACH_TIME"_];

  uint64_t kernel_included_bits = torch_private["KERNEL_INCLUDED_BITS"_].integer();
  uint64_t kernel_excluded_bits = torch_private["KERNEL_EXCLUDED_BITS"_].integer();
  int64_t in_place = records["IN_PLACE"_].integer();
  int64_t small_source_bytes = import("superneurons._plan.step")["SMALL_SOURCE_BYTES"_].integer();
  size_t small_bytes = bundles["SMALL_BYTES"_].integer();
  int64_t large_save_worth = bundles["LARGE_SAVE_WORTH"_].integer();
  size_t max_recipe_ops = import("superneurons._plan.step")["MAX_RECIPE_OPS"_].integer();
  int64_t max_saves = import("superneurons._step.steps")["MAX_OPS"_].integer();
  int64_t timed_runs = import("superneurons._ops.costs")["TIMED_RUNS"_].integer();
  double scale_drift = import("superneurons._step.follower")["SCALE_DRIFT"_].real();
};

// It is never freed, since static objects are destroyed after Python has ended.
inline const Package* package;

inline bool is_small(size_t size_bytes) { return size_bytes <= package->small_bytes; }

// Calls a function when it goes out of scope, as the end of a `with` does.
class Finally {
 public:
  explicit Finally(Object function) : function_(function) {}
  // Calls it at once, where it may raise.
  void now() { std::exchange(function_, {})(); }
  ~Finally() {
    if (function_.is_none()) return;
    PyObject* result = PyObject_CallNoArgs(function_.ptr());
    result ? Py_DECREF(result) : PyErr_WriteUnraisable(function_.ptr());
  }

 private:
  Object function_;
};

// Keeps the program's torch functions, and the compiler, away from the Python that the core calls.
class Privately {
 public:
  Privately() { Functions::set_disabled_state(at::impl::ALL_DISABLED); }
  ~Privately() {
    Functions::set_disabled_state(functions_);
    if (!compiler_.is_none()) package->set_compiler(compiler_);
  }

 private:
  using Functions = at::impl::PythonTorchFunctionTLS;
  at::impl::TorchFunctionDisabledState functions_ = Functions::get_disabled_state();
  Object compiler_ = package->set_compiler(Py_None);
};

// Books the time from its making to an account of the timesheet, as Python's `Booking` does.
class Booking {
 public:
  // Reading the clock may raise, so this isn't left to a destructor. It returns the seconds.
  double close(Name account) const {
    double seconds = std::max(unbooked_seconds() - mark_, 0.0);
    add("booked"_, seconds), add(account, seconds);
    return seconds;
  }

  static void add(Name account, double seconds) {
    package->timesheet.set(account, package->timesheet[account].real() + seconds);
  }

 private:
  static double unbooked_seconds() {
    double now = package->time["perf_counter"_]().real();
    return now - package->timesheet["booked"_].real();
  }

  double mark_ = unbooked_seconds();
};

// Times a few of the core's ops, saves and loads, each of which stands for those that weren't timed.
class SampledBooking {
 public:
  SampledBooking() {
    if (--countdown_ > 0) [[likely]]
      return;
    // A fixed interval could fall on the same few ops of every step.
    countdown_ = 1 + random_() % (2 * kOneIn - 1);
    reading_seconds_ = Booking().close("excluded"_);
    booking_.emplace();
  }

  // Leaves out the time of the program's kernel.
  auto without(const auto& kernel) {
    std::optional<Booking> inner = booking_ ? std::optional(Booking()) : std::nullopt;
    auto result = kernel();
    if (inner) inner->close("excluded"_), reading_seconds_ *= 2;
    return result;
  }

  void close() const {
    if (!booking_) return;
    double seconds = booking_->close("overhead"_) - reading_seconds_;
    Booking::add("unsampled"_, (kOneIn - 1) * std::clamp(seconds, 0.0, kPauseSeconds));
  }

 private:
  static constexpr int kOneIn = 32;
  // A sample that takes longer was paused, which says nothing of the others.
  static constexpr double kPauseSeconds = 250e-6;
  static inline int countdown_ = kOneIn;
  static inline std::minstd_rand random_;
  std::optional<Booking> booking_;
  // Reading the clock takes this much of a sample, and nothing of the others.
  double reading_seconds_ = 0;
};

Object Object::call(Name method, const auto&... arguments) const {
  Privately privately;
  Booking booking;
  Object result = own(PyObject_CallMethodObjArgs(ptr(), method->text(), Object(arguments).ptr()..., nullptr));
  booking.close("overhead"_);
  return result;
}

// Guards the few things that are used without the GIL. It spins, since nothing that can wait is done under
// it, and an op takes it several times.
inline struct {
  std::atomic_flag is_held;
  void lock() {
    while (is_held.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_held.clear(std::memory_order_release); }
} lists_mutex;

// Lets a slot be compared with None or True without the GIL. Its owner must be kept alive.
class Slot {
 public:
  Slot(const Object& owner, Name name) : slot_(name->slot_of(owner.ptr())) {
    TORCH_INTERNAL_ASSERT(slot_, PyUnicode_AsUTF8(name->text()), " has to be a slot");
  }
  bool is_set() const {
    PyObject* value = __atomic_load_n(slot_, __ATOMIC_RELAXED);
    return value != Py_None && value != Py_False;
  }

 private:
  PyObject** slot_;
};

}  // namespace superneurons
