// Runs the kernels that need nothing of Python's runner.
#pragma once

#include "ops.h"
#include "store.h"

namespace superneurons {

// Lists a kernel while it runs. The allocator may ask for room meanwhile, and its operands must then stay.
class Running {
 public:
  explicit Running(Arguments arguments, c10::ArrayRef<const at::Tensor*> unboxed = {})
      : arguments_(arguments), unboxed_(unboxed) {
    std::lock_guard lock(lists_mutex);
    all_.push_back(this);
  }
  ~Running() {
    std::lock_guard lock(lists_mutex);
    std::erase(all_, this);
  }

  static Tensors operands() {
    std::lock_guard lock(lists_mutex);
    Tensors found;
    for (const Running* each : all_) {
      found.append(tensors_in(each->arguments_));
      for (const at::Tensor* tensor : each->unboxed_)
        if (tensor) add_tensors(*tensor, found);
    }
    return found;
  }

  static void forget_other_threads() {
    std::erase_if(all_, [](const Running* each) { return each->thread_ != std::this_thread::get_id(); });
  }

  static bool is_on_this_thread() {
    std::lock_guard lock(lists_mutex);
    return std::ranges::count(all_, std::this_thread::get_id(), &Running::thread_);
  }

 private:
  Arguments arguments_;
  c10::ArrayRef<const at::Tensor*> unboxed_;
  std::thread::id thread_ = std::this_thread::get_id();
  static inline auto& all_ = *new std::vector<const Running*>;
};

inline bool has_page(const Tensors& tensors) {
  auto is_page = [](const at::Tensor& each) { return !!package->pages.get(identity_of(each)); };
  return std::ranges::any_of(tensors, is_page);
}

// Says whether an op uses a page that has to be fetched or looked after. If not, it notes the pages' use.
inline bool needs_pager(const Store& store, const Object& runner, const Op& op, const Tensors& operands) {
  if (!runner["pager"_]["is_active"_] || op.reads_only_shape || !store.python["is_limiting"_]) return false;
  c10::SmallVector<Object, 4> used;
  for (const at::Tensor& tensor : operands) {
    Object page = package->pages.get(identity_of(tensor));
    if (!page) continue;
    bool has_copy_at_risk = op.may_write && !page["spill"_].is_none();
    if (page["is_planned"_] || !page["location"_].is(package->on_device) || has_copy_at_risk) return true;
    used.push_back(page);
  }
  for (int64_t clock = store.clock; const Object& page : used) {
    int64_t last_used = page["last_used"_].integer();
    page.set("next_use"_, last_used ? 2 * clock - last_used : clock);
    page.set("last_used"_, clock);
  }
  return false;
}

// Says whether room has to be made ahead of an op, or its library or stream have to be seen to.
inline bool needs_runner(const Store& store, const Object& runner, const Op& op, const Tensors& operands) {
  if (op.is_convolution && !runner["is_exact"_]) return true;
  if (!store.python["is_limiting"_]) return false;
  if (!store.calls_back || !store.is_on_main()) return true;
  if (Object encoder = runner["encoder"_]; encoder && (encoder["overflows"_] || runner["tiers"_]["failure"_]))
    return true;
  if (op.is_product && store.is_plain(operands[0]))
    return PySet_Contains(store.device["blas_threads"_].ptr(), Object(PyThread_get_thread_ident()).ptr()) < 1;
  return false;
}

// Runs a kernel, and returns what it throws.
inline std::exception_ptr attempt(const auto& kernel) {
  try {
    kernel();
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

// Returns the error for a kernel that the budget has refused memory. Any other failure is raised as it is.
inline Object shortage_from(std::exception_ptr failure, const Object& runner, const Op& op,
                            Arguments arguments) {
  torch::translate_exception_to_python(failure);
  py::error_already_set error;
  PythonArguments python(op, arguments);
  if (Object shortage = runner.call("shortage_from"_, error.value(), op.python, python.args, python.kwargs))
    return shortage;
  throw error;
}

}  // namespace superneurons
