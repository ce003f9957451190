// Runs the kernels that need nothing of Python's runner.
#pragma once

#include <c10/util/ScopeExit.h>

#include <list>

#include "ops.h"
#include "store.h"

namespace superneurons {

// The allocator may ask for room in the middle of a kernel, whose operands must then stay. The GIL guards this.
struct Running {
  unsigned long thread;
  const Tensors& operands;
};
inline std::list<Running>& running = *new std::list<Running>;

// Says whether an op uses a page that has to be fetched or looked after. If not, it notes the pages' use.
inline bool needs_pager(const Store& store, const Object& pager, const Op& op, const Tensors& operands) {
  c10::SmallVector<Object, 4> used;
  for (const at::Tensor& tensor : operands) {
    Object page = package->pages.get(identity_of(tensor));
    if (!page) continue;
    bool has_copy_at_risk = !page["spill"_].is_none() && (op.may_write || !pager["trusts_copies"_]);
    bool lacks_counter = pager["must_see_uses"_] && page["counter"_].is_none();
    if (page["is_planned"_] || !page["location"_].is(package->on_device) || has_copy_at_risk || lacks_counter) return true;
    used.push_back(page);
  }
  for (int64_t clock = store.clock(); const Object& page : used) {
    int64_t last_used = page["last_used"_].integer();
    page.set("next_use"_, last_used ? 2 * clock - last_used : clock);
    page.set("last_used"_, clock);
  }
  return false;
}

// Says whether room has to be made ahead of an op, or its operands, library or stream have to be seen to.
inline bool needs_runner(const Store& store, const Object& runner, const Op& op, const Tensors& operands) {
  if (op.is_convolution && !runner["is_exact"_]) return true;
  if (!store.python["is_limiting"_]) return false;
  if (!store.device["calls_back"_] || !store.is_on_main()) return true;
  if (Object encoder = runner["encoder"_]; encoder && (encoder["overflows"_] || runner["tiers"_]["failure"_])) return true;
  if (op.is_product && store.is_plain(operands[0]))
    if (!store.device["blas_threads"_].call("__contains__"_, PyThread_get_thread_ident())) return true;
  return runner["pager"_]["is_active"_] && !op.reads_only_shape && needs_pager(store, runner["pager"_], op, operands);
}

// Runs a kernel without the GIL. If the budget has refused it memory, this returns the error for that.
inline Object run_kernel(const Object& runner, const Op& op, Arguments arguments, const Tensors& operands,
                         const auto& kernel) {
  try {
    auto listed = running.insert(running.end(), {PyThread_get_thread_ident(), operands});
    auto unlist = c10::make_scope_exit([&] { running.erase(listed); });
    py::gil_scoped_release no_gil;
    kernel();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    py::error_already_set error;
    PythonArguments python(op, arguments);
    if (Object shortage = runner.call("shortage_from"_, error.value(), op.python, python.args, python.kwargs)) return shortage;
    throw error;
  }
  return {};
}

}  // namespace superneurons
