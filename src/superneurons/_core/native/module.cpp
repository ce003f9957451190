// Gives Python the native core. `_memory/core.py` says what each function does.
#include <pthread.h>
#include <torch/library.h>

#include "hooks.h"
#include "unboxed.h"
#include "visits.h"

namespace superneurons {

void listen(const Object& observer, const Object& pack_hook) {
  if (!ops) {
    // These last for as long as the process does.
    new c10::RegistrationHandleRAII(
        c10::Dispatcher::singleton().addRegistrationListener(std::unique_ptr<Ops>(ops = new Ops)));
    auto* library = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    pthread_atfork([] { lists_mutex.lock(); }, [] { lists_mutex.unlock(); },
                   [] { Running::forget_other_threads(), lists_mutex.unlock(); });
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&on_op>());
    register_commonest_ops(*new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__));
    take_over_hooks();
  }
  Observer::set_current(observer, pack_hook);
}

Object list_of(const Tensors& tensors) {
  Object list = py::list();
  for (const at::Tensor& tensor : tensors) list.append(wrap(tensor));
  return list;
}

// Adds a function of so many objects to the module.
template <size_t kCount, typename Function>
void define(py::module_& module, const char* name, Function) {
  auto* entry = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      TORCH_CHECK_TYPE(count == kCount, "expected ", kCount, " arguments");
      auto call = [&]<size_t... kAt>(std::index_sequence<kAt...>) {
        return Object(Function()(Object(arguments[kAt])...));
      };
      return Py_NewRef(call(std::make_index_sequence<kCount>()).ptr());
    } catch (const std::exception&) {
      torch::translate_exception_to_python(std::current_exception());
      return nullptr;
    }
  };
  auto* method =
      new PyMethodDef{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(entry)), METH_FASTCALL};
  module.attr(name) = Object::own(PyCFunction_New(method, nullptr)).python();
}

PYBIND11_MODULE(superneurons_core, module) {
  package = new Package;
  module.attr("NAME") = "native";

  define<2>(module, "listen", [](Object observer, Object hook) { return listen(observer, hook), Py_None; });
  define<1>(module, "see_unwatched_ops", [](Object is_on) { return Visit::set_listening(!!is_on), Py_None; });
  define<1>(module, "reaching_new_threads", [](Object start) { return start; });
  define<2>(module, "before_unseen_write", [](Object steps, Object storage) {
    if (Object capsule = Folding::capsule_of(steps); !capsule.is_none())
      Folding::in(capsule)->before_write(storage_of(storage));
    return Py_None;
  });
  define<0>(module, "running_operands", [] { return list_of(Running::operands()); });
  define<0>(module, "is_running_kernel", [] { return Running::is_on_this_thread(); });

  define<5>(module, "record", [](Object store, Object python_op, Object cost, Object args, Object kwargs) {
    const Op& op = ops->find(python_op);
    return CallRecorder(*store_for(store), op).record(python_op, cost, from_python(op, args, kwargs));
  });
  define<2>(module, "argument",
            [](Object call, Object position) { return argument_of(call, position.integer()); });
  define<3>(module, "replay", [](Object restorer, Object call, Object storages) {
    return list_of(replay(*store_for(restorer["store"_]), restorer["runner"_], call, storages));
  });

  define<2>(module, "pack",
            [](Object saver, Object tensor) { return pack(*store_for(saver["store"_]), saver, tensor); });
  define<2>(module, "unpack",
            [](Object saver, Object saved) { return unpack(*store_for(saver["store"_]), saver, saved); });
  define<2>(module, "hold", [](Object store, Object saved) { return hold(*store_for(store), saved); });
  define<1>(module, "hold_all", [](Object store) { return Unheld::hold_all(*store_for(store)), Py_None; });
  define<3>(module, "view", [](Object saved, Object storage, Object is_only_read) {
    return view(saved, storage, !!is_only_read);
  });
  define<2>(module, "drop", [](Object store, Object entry) { return drop(*store_for(store), entry); });
  define<2>(module, "rebuild", [](Object restorer, Object entry) {
    return Rebuild(*store_for(restorer["store"_]), restorer, entry).run();
  });
  define<1>(module, "sample", [](Object storage) { return sample(storage_of(storage)); });
}

}  // namespace superneurons
