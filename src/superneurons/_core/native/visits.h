// Sees the ops that no observer pages for, on any thread, so that Python can lend them a GPU's state on disk.
#pragma once

#include <ATen/record_function.h>

#include "kernel.h"

namespace superneurons {

// PyTorch's callbacks for profilers are the only hook that reaches threads which are already running.
class Visit : public at::ObserverContext {
 public:
  static void set_listening(bool is_on) {
    static at::CallbackHandle handle = 0;
    if (is_on && !handle) {
      handle = at::addGlobalCallback(
          at::RecordFunctionCallback(begin, end).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
    } else if (!is_on && handle) {
      at::removeCallback(std::exchange(handle, 0));
    }
  }

 private:
  static bool is_ours() {
    c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    if (keys.excluded_.has(kKey)) return true;
    auto observer = keys.included_.has(kKey) ? Observer::current() : nullptr;
    return observer && observer->is_paging.is_set() && observer->store.where.is_cuda();
  }

  static std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& call) {
    if (is_ours() || !Py_IsInitialized()) return nullptr;
    Tensors operands = tensors_in(call.inputs());
    if (std::ranges::none_of(operands, &at::Tensor::is_cuda) || !call.operator_name()) return nullptr;
    auto handle = c10::Dispatcher::singleton().findSchema(*call.operator_name());
    const Op* op = handle ? ops->find(*handle) : nullptr;
    if (!op) return nullptr;
    py::gil_scoped_acquire gil;
    if (!has_page(operands)) return nullptr;
    PythonArguments python(*op, call.inputs());
    auto visit = std::make_unique<Visit>();
    visit->loan_ = share(new Object(package->visits.call("ProfilersVisit"_, op->python, python.args, python.kwargs)));
    return visit;
  }

  static void end(const at::RecordFunction&, at::ObserverContext* visit) {
    if (!visit) return;
    py::gil_scoped_acquire gil;
    if (Object error = static_cast<Visit*>(visit)->loan_->call("close"_); !error.is_none())
      PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), error.ptr());
  }

  std::shared_ptr<Object> loan_;
};

}  // namespace superneurons
