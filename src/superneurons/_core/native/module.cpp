// Gives Python the native core. `_memory/core.py` says what each function does.
#include <torch/library.h>

#include "kernel.h"
#include "saves.h"

namespace pybind11::detail {
template <>
struct type_caster<superneurons::Object> {
  PYBIND11_TYPE_CASTER(superneurons::Object, const_name("object"));
  bool load(handle source, bool) { return value = source, true; }
  static handle cast(const superneurons::Object& source, return_value_policy, handle) { return Py_NewRef(source.ptr()); }
};
}  // namespace pybind11::detail

namespace superneurons {

void listen(Object observer) {
  if (!ops) {
    // Both last for as long as the process does.
    new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().addRegistrationListener(std::unique_ptr<Ops>(ops = new Ops)));
    auto* library = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&on_op>());
  }
  Store::in_force = observer ? std::make_shared<Store>(Store{observer["store"_]}) : nullptr;
  current_observer = observer ? std::make_shared<Observer>(Observer{observer}) : nullptr;
}

Object list_of(const Tensors& tensors) {
  Object list = py::list();
  for (const at::Tensor& tensor : tensors) list.append(wrap(tensor));
  return list;
}

Object running_operands() {
  Tensors operands;
  for (const Running& kernel : running) operands.append(kernel.operands);
  return list_of(operands);
}

PYBIND11_MODULE(superneurons_core, module) {
  package = new Package;
  auto define = [&](const char* name, auto function) { module.def(name, torch::wrap_pybind_function(function)); };
  module.attr("NAME") = "native";

  define("listen", [](Object observer) { listen(observer); });
  define("running_operands", [] { return running_operands(); });
  define("is_running_kernel", [] { return std::ranges::count(running, PyThread_get_thread_ident(), &Running::thread) > 0; });

  define("record", [](Object store, Object python_op, Object cost, Object args, Object kwargs) {
    const Op& op = ops->find(python_op);
    return CallRecorder(*Store::of(store), op).record(python_op, cost, from_python(op, args, kwargs));
  });
  define("argument", [](Object call, size_t position) { return argument_of(call, position); });
  define("replay", [](Object restorer, Object call, Object storages) {
    return list_of(replay(*Store::of(restorer["store"_]), restorer["runner"_], call, storages));
  });

  define("pack", [](Object saver, Object tensor) { return Privately(), pack(*Store::of(saver["store"_]), saver, tensor); });
  define("unpack", [](Object saver, Object saved) { return Privately(), unpack(*Store::of(saver["store"_]), saver, saved); });
  define("hold", [](Object store, Object saved) { return hold(*Store::of(store), saved); });
  define("view", [](Object saved, Object storage, bool is_only_read) { return view(saved, storage, is_only_read); });
  define("drop", [](Object store, Object entry) { return drop(*Store::of(store), entry); });
  define("rebuild", [](Object restorer, Object entry) { return Rebuild(*Store::of(restorer["store"_]), restorer, entry).run(); });
  define("sample", [](Object storage) { return sample(storage_of(storage)); });
}

}  // namespace superneurons
