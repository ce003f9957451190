"""Holds every private name of torch that the package uses. They are checked against torch 2.11 to 2.14."""

import ctypes
import operator
import os
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C
_Key = _C.DispatchKey
USES_CXX11_ABI: bool = _C._GLIBCXX_USE_CXX11_ABI


def _key_set(*names: str) -> Any:
    keys = _C.DispatchKeySet(_C._parse_dispatch_key(names[0]))
    for name in names[1:]:
        keys = keys.add(_C._parse_dispatch_key(name))
    return keys


# Intercepting ops
#
# Ops are seen from a dispatch key that torch reserves but doesn't use, just above the kernels.
# A TorchDispatchMode would change results: ATen takes other paths whenever one is active.

_KEY_NAME = "Fake"
_KEY = _C._parse_dispatch_key(_KEY_NAME)
_OUR_KEY = _key_set(_KEY_NAME)
_PYTHON_KEYS = _key_set(_KEY_NAME, "Python", "PythonTLSSnapshot")
_UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")
_READERS_OF_CONSTANTS = ("aten::equal", "aten::_local_scalar_dense")
"""TorchScript runs these on the numbers in a traced graph."""

Kernel = Callable[..., Any]
_Function = TypeVar("_Function", bound=Kernel)
_Guard = Callable[[], AbstractContextManager[None]]

_has_kernel = _C._dispatch_has_kernel_for_dispatch_key
_libraries: dict[str, torch.library.Library] = {}


class Schema(NamedTuple):
    full_name: str
    namespace: str
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    writes_only_results: bool
    """It says whether the op writes only its results, as an `out=` form does."""
    result_count: int
    tags: tuple[torch.Tag, ...]
    kernel: Kernel


def find_op(full_name: str) -> Any:
    qualified, _, overload = full_name.partition(".")
    namespace, _, name = qualified.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def describe_op(op: Any) -> Schema:
    namespace, _, name = (qualified := op._schema.name).partition("::")
    arguments = op._schema.arguments
    written = [argument for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    return Schema(
        op.name(),
        namespace,
        name,
        tuple(argument.name for argument in arguments),
        tuple(argument.name for argument in written),
        bool(written) and all(argument.is_out for argument in written),
        len(op._schema.returns),
        tuple(op.tags),
        partial(_with_numbers_as_tensors, op._op) if qualified in _READERS_OF_CONSTANTS else op._op,
    )


def _with_numbers_as_tensors(kernel: Kernel, *args: Any) -> Any:
    """Calls a kernel with its numbers turned back into tensors.

    A tensor that wraps a number reaches Python as that number, which only arithmetic ops take back.
    """
    make: Kernel = partial(torch.tensor, device="cpu")  # It takes Python's types of number as dtypes.
    return kernel(*(each if isinstance(each, Tensor) else make(each, dtype=type(each)) for each in args))


def touches_bytes(full_name: str) -> bool:
    """Returns false for views, for ops without tensors, and for ops that only call other ops."""
    qualified, _, overload = full_name.partition(".")
    schema = _C._dispatch_find_schema_or_throw(qualified, overload).schema()
    if qualified in _UNDECLARED_VIEWS:
        return False
    if _has_kernel(full_name, _Key.CompositeImplicitAutograd) and not (
        _has_kernel(full_name, _Key.CPU) or _has_kernel(full_name, _Key.CUDA)
    ):
        return False
    if qualified.startswith("aten::") and not schema.is_mutable and any(r.alias_info for r in schema.returns):
        return False
    return "Tensor" in str(schema)


@cache
def claim_key() -> None:
    """Readies our key for its fallback kernel."""
    if _C._dispatch_has_backend_fallback(_KEY):
        raise RuntimeError(
            f"superneurons needs the dispatch key {_KEY_NAME!r}, which is already in use. "
            "Use torch 2.11 to 2.14, without torchdistx."
        )
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for higher_order_op in torch._ops._higher_order_ops.values():
        higher_order_op.fallthrough(_KEY)
    # Views are half of all ops. One that passed through Python would also get a Python object, which
    # some callers refuse.
    for full_name in _C._dispatch_get_all_op_names():
        with suppress(RuntimeError):  # It is TorchScript's own.
            if full_name.startswith("aten::") and not touches_bytes(full_name):
                _register(full_name, torch.library.fallthrough_kernel)


def _register(full_name: str, kernel: Kernel) -> None:
    namespace, _, name = full_name.partition("::")
    library: Any = _libraries.get(namespace) or torch.library.Library(namespace, "IMPL")
    _libraries[namespace] = library
    library.m.impl(name, _KEY_NAME, kernel, True)


def install_fallback(kernel: Kernel) -> None:
    """Has a Python kernel receive ops where our key is on, after their dispatch keys and their overload.

    Torch asserts when a Python fallback meets a dispatch mode or a tensor subclass. So each op that exists,
    or that Python looks up later, is also given the kernel by name.
    """

    @never_compile
    def call(full_name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return kernel(keys, find_op(full_name), *args, **kwargs)

    def cover(full_name: str) -> None:
        with suppress(RuntimeError):  # It is TorchScript's own.
            if not _has_kernel(full_name, _KEY):
                _register(full_name, partial(call, full_name))

    @never_compile
    def look_up(qualified: str, original: Kernel = _C._jit_get_operation) -> Any:
        found = original(qualified)
        for overload in found[1] or ():
            cover(f"{qualified}.{overload}".removesuffix("."))
        return found

    _libraries["_"] = torch.library.Library("_", "IMPL")
    _libraries["_"].fallback(kernel, _KEY_NAME, with_keyset=True)
    for full_name in _C._dispatch_get_all_op_names():
        cover(full_name)
    _C._jit_get_operation = look_up


def pass_on(op: Any, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an op from below our key, which stays on for the ops that it calls."""
    with no_torch_function():
        return op.redispatch(keys & _C._dispatch_keyset_full_after(_KEY), *args, **kwargs)


# What runs for every op or saved tensor is a `partial`, which adds no Python frame.

set_intercepting: Callable[[bool], None] = partial(_C._dispatch_tls_set_dispatch_key_included, _KEY)
"""Turns our key on or off for this thread, and for the backward passes that it starts."""


def is_intercepting() -> bool:
    return _C._dispatch_tls_is_dispatch_key_included(_KEY)  # type: ignore[no-any-return]


not_intercepting: _Guard = partial(_C._ExcludeDispatchKeyGuard, _OUR_KEY)


def is_inside_op() -> bool:
    """Returns whether a kernel that we intercepted is running on this thread."""
    return _C._dispatch_tls_is_dispatch_key_excluded(_KEY)  # type: ignore[no-any-return]


no_torch_function: _Guard = _C.DisableTorchFunction
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack

_KERNEL_INCLUDES = _key_set("BackendSelect", "ADInplaceOrView")
_VIEW_EXCLUDES = _PYTHON_KEYS | _key_set(
    "AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastCUDA"
)
_KERNEL_EXCLUDES = _VIEW_EXCLUDES | _key_set("ADInplaceOrView")

KERNEL_INCLUDED_BITS, KERNEL_EXCLUDED_BITS = _KERNEL_INCLUDES.raw_repr(), _KERNEL_EXCLUDES.raw_repr()

only_kernels: _Guard = partial(_C._ForceDispatchKeyGuard, _KERNEL_INCLUDES, _KERNEL_EXCLUDES)
"""Runs ops as they run below our key: with no autograd, autocast, transform or mode."""

tracking_versions: _Guard = partial(_C._ForceDispatchKeyGuard, _KERNEL_INCLUDES, _VIEW_EXCLUDES)
"""Does as `only_kernels` does, except that views share their base's version counter."""


set_compiler: Kernel = _C._dynamo.eval_frame.set_eval_frame
"""Sets what compiles this thread's frames, or with None stops that. It returns what did before."""


def never_compile(function: _Function, *, nor_its_callees: bool = True) -> _Function:
    """Does as `torch.compiler.disable` does, without importing the compiler or adding a frame."""
    frames = _C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_its_callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


# Tensors and storages

_dispatch_keys = _C._dispatch_keys


def plain_tensor_test(device: torch.device, hollow: Collection[int] = ()) -> Callable[[Tensor], bool]:
    """Returns a test for dense tensors on this device whose bytes are their own storage's, and exist."""
    backend = device.type.upper()
    dense = _key_set(backend).raw_repr()
    harmless = _key_set(
        backend, "AutogradFunctionality", "ADInplaceOrView", f"Autocast{backend}", "Conjugate", "Negative"
    ).raw_repr()
    index = device.index

    def is_plain(tensor: Tensor) -> bool:
        keys = _dispatch_keys(tensor).raw_repr()
        return (
            keys & dense == dense
            and not keys & ~harmless
            and (index is None or tensor.get_device() == index)
            and not (hollow and storage_identity(tensor) in hollow)
        )

    return is_plain


def has_plain_shape(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


is_tracing: Callable[[], bool] = _C._meta_in_tls_dispatch_include
"""Returns whether ops are running on the compiler's fake tensors."""


version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def is_of_parameter(tensor: Tensor) -> bool:
    """Returns whether a tensor is a parameter or a view of one."""
    base = tensor._base
    if base is None:
        base = tensor
    # `isinstance` runs Python code for this class, so the common case goes first.
    return type(base) is not Tensor and isinstance(base, torch.nn.Parameter)


def parameter_of(tensor: Tensor) -> Tensor | None:
    if not is_of_parameter(tensor):
        return None
    return tensor if tensor._base is None else tensor._base


def set_lazy_bits(tensor: Tensor, conjugate: bool, negative: bool) -> None:
    _C._set_conj(tensor, conjugate)
    _C._set_neg(tensor, negative)


address_of: Callable[[UntypedStorage], int] = _C.StorageBase.data_ptr

identity_of: Callable[[UntypedStorage], int] = operator.attrgetter("_cdata")

storage_identity: Callable[[Tensor], int] = _C._storage_address
"""Returns the `identity_of` a tensor's storage, without giving that storage a Python object."""


def untyped(source: object) -> object:
    """Returns the storage inside a typed one, and anything else as it is."""
    return source._untyped_storage if isinstance(source, torch.TypedStorage) else source


numpy_of: Kernel = _C.TensorBase.numpy
"""Unlike the method, it is never replaced."""

share_lazily: Callable[[Tensor], Tensor] = torch._lazy_clone


def has_owners(tensor: Any, count: int) -> bool:
    """Returns whether a tensor has so many, Python included, and its storage none but it and Python."""
    try:
        return (tensor._use_count(), _C._storage_Use_Count(storage_identity(tensor))) == (count, 2)
    except RuntimeError:
        return False  # It has no storage.


def storage_at(address: int, size_bytes: int, device: torch.device) -> UntypedStorage:
    """Returns a storage over memory that it doesn't own."""
    return _C._construct_storage_from_data_pointer(address, device, size_bytes)  # type: ignore[no-any-return]


forbid_writes: Callable[[Tensor], None] = _C._set_throw_on_mutable_data_ptr


def tensor_without_memory(kind: type[Tensor], like: Tensor) -> Tensor:
    """Makes a tensor whose ops go to its class's `__torch_dispatch__`, and whose address can't be taken."""
    strides = [0] * like.dim()
    tensor = Tensor._make_wrapper_subclass(kind, like.shape, strides, dtype=like.dtype, device=like.device)
    forbid_writes(tensor)
    return tensor


def explain_invalid_storage(storage: UntypedStorage, explanation: str) -> None:
    """Sets the error for reading it. A build without CUDA keeps its own wording."""
    if explain := getattr(_C, "_set_storage_data_ptr_access_error_msg", None):
        explain(storage._cdata, explanation)


is_profiling = _C._autograd._profiler_enabled
begin_range = _C._autograd._record_function_with_args_enter
"""Unlike `record_function`, it runs no op, so an allocator's callback may use it."""
end_range = _C._autograd._record_function_with_args_exit


def is_profiling_shapes() -> bool:
    """Says whether a profiler records each op's operands, for which it takes their addresses.

    No call tells. But such a profiler keeps a weak reference to each operand, and that shows in the counts
    which follow a tensor's table of methods.
    """
    if not is_profiling():
        return False
    probe = torch.empty(0, device="cpu")
    counts = ctypes.c_uint64.from_address(probe._cdata + ctypes.sizeof(ctypes.c_void_p))
    before = counts.value
    torch.ops.aten.is_same_size(probe, probe)
    return counts.value != before


def _python_references(owner: Any) -> int:
    return sys.getrefcount(owner.storage)


class _Owner(NamedTuple):
    storage: object


_SOLE_REFERENCES = _python_references(_Owner(object()))


def convolution_format(image: Tensor, weight: Tensor, settings: list[Any]) -> torch.memory_format:
    """Returns how a convolution's results would lie. Its settings run from the stride to the groups."""
    backend = _C._select_conv_backend(image, weight, None, *settings)
    found: torch.memory_format = _C._conv_determine_backend_memory_format(image, weight, backend)
    return found


def is_sole_owner(owner: Any) -> bool:
    """Returns whether nothing but `owner.storage` keeps that storage alive, in C++ or in Python."""
    return _C._storage_Use_Count(owner.storage._cdata) == 1 and _python_references(owner) == _SOLE_REFERENCES


# Autograd

push_saved_tensor_hooks: Callable[[Kernel, Kernel], None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks


def current_pack_hook() -> object:
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def running_backward_node() -> str | None:
    node = _C._current_autograd_node()
    return None if node is None else str(node.name())


def is_in_builtin_backward() -> bool:
    return type(_C._current_autograd_node()).__name__ in vars(_C._functions)


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def saved_by_name(node: Any, names: tuple[str, ...]) -> list[object]:
    """Returns what the pack hook returned for these saves of one of PyTorch's nodes. Nothing is unpacked."""
    saves = (getattr(node, f"_raw_saved_{name}", None) for name in names)
    return [saved.data for saved in saves if saved is not None]


def saved_by_function(context: Any) -> list[object]:
    """Returns what the pack hook returned for all saves of a custom function."""
    try:
        return [saved.data for saved in context._raw_saved_tensors if saved is not None]
    except RuntimeError:  # An earlier backward pass has freed them.
        return []


class Attribute(NamedTuple):
    owner: Any
    name: str


RUN_BACKWARD = Attribute(torch.autograd, "_engine_run_backward")
FORBID_HOOKS = Attribute(_C._autograd, "_saved_tensors_hooks_disable")
ALLOW_HOOKS = Attribute(_C._autograd, "_saved_tensors_hooks_enable")
ANNOUNCE_WRITE = Attribute(_C, "_increment_version")
GROUP_PARAMETERS = Attribute(sys.modules["torch.optim.optimizer"], "_group_tensors_by_device_and_dtype")
SHARE_CUDA_STORAGE = Attribute(UntypedStorage, "_share_cuda_")
SHARE_CPU_STORAGE = [
    Attribute(UntypedStorage, "_share_fd_cpu_"),
    Attribute(UntypedStorage, "_share_filename_cpu_"),
]
"""These send a storage to another process, such as a loader's spawned worker."""
WRITE_STORAGE_TO_FILE = Attribute(UntypedStorage, "_write_file")
"""Pickling uses this, as the old format of `torch.save` does."""
OPEN_FOR_SAVING = Attribute(torch.serialization._open_zipfile_writer_file, "__init__")
START_PROFILER = Attribute(torch.autograd.profiler.profile, "_start_trace")
MODULE_CALL = torch.nn.Module._call_impl.__code__
MODULE_APPLY = torch.nn.Module._apply.__code__
# `Function.apply` can't be replaced: callers bind it early, and from torch 2.14 it is native. But it makes a
# context just before it looks up `forward`.
MAKE_CONTEXT = Attribute(torch.autograd.function.BackwardCFunction, "__init__")
RUN_CUSTOM_BACKWARD = [
    Attribute(torch.autograd.function.BackwardCFunction, name)
    for name in ("apply", "apply_boxed")
    if name in vars(torch.autograd.function.BackwardCFunction)
]


ENTER_DEVICE = Attribute(torch.cuda._DeviceGuard, "__enter__")


def inductors_launch() -> Attribute | None:
    module = sys.modules.get("torch._inductor.runtime.triton_heuristics")
    return Attribute(module.CachingAutotuner, "run") if module else None


def describe_inductors_kernel(kernel: Any) -> tuple[str, set[int]]:
    """Returns its name, and the positions of the operands that it only reads."""
    names = enumerate(kernel.fn.arg_names)
    inputs = {at for at, name in names if name.startswith("in_ptr") and name not in kernel.mutated_arg_names}
    return kernel.inductor_meta.get("kernel_name") or kernel.fn.__name__, inputs


def has_other_step_hooks(optimizer: Any) -> bool:
    """Returns whether a step has any hooks besides our one global hook before it."""
    shared = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    return bool(
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or len(shared) > 1
    )


def step_without_hooks(optimizer: Any) -> None:
    """Runs an optimizer's step without its hooks.

    A scheduler doesn't count it either, since that wraps the instance's method and not the class's.
    """
    type(optimizer).step.__wrapped__(optimizer)


def function_of(context: Any) -> type:
    return context._forward_cls  # type: ignore[no-any-return]


def is_compiled(function: type) -> bool:
    return function.__module__.startswith("torch._functorch._aot_autograd")


# Settings that an op's result depends on


class Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _flag(name: str) -> Setting:
    setter = getattr(_C, f"_set_{name}")
    return Setting(
        getattr(_C, f"_get_{name}"),
        lambda value: setter(*value) if isinstance(value, tuple) else setter(value),
    )


def _flags(*names: str) -> list[Setting]:
    """Leaves out those that this version of torch lacks."""
    return [_flag(name) for name in names if hasattr(_C, f"_get_{name}")]


def _precisions(backend: str) -> list[Setting]:
    """Lists a back end's settings of precision.

    One that isn't set takes its value from those before it, so those have to be restored first.
    """
    keys = ("generic", "all"), (backend, "all"), (backend, "matmul"), (backend, "conv")
    return [
        Setting(partial(_C._get_fp32_precision_getter, *key), partial(_C._set_fp32_precision_setter, *key))
        for key in keys
    ]


_SMALLEST_NORMAL = sys.float_info.min


def _flushes_denormals() -> bool:
    """Returns whether denormals are flushed to zero.

    Torch has no getter, but the mode is the processor's, so it applies to Python's numbers too.
    """
    return not _SMALLEST_NORMAL / 2


_ON_ANY_DEVICE = (
    Setting(torch.get_default_dtype, torch.set_default_dtype),
    Setting(_flushes_denormals, torch.set_flush_denormal),
    Setting(
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda value: _C._set_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    _flag("deterministic_fill_uninitialized_memory"),
)
GENERAL_SETTINGS = {
    # Even an element-wise op depends on the threads, as each runs the end of its share through other code.
    "cpu": (*_ON_ANY_DEVICE, Setting(torch.get_num_threads, torch.set_num_threads)),
    "cuda": _ON_ANY_DEVICE,
}
CONVOLUTION_LIBRARY = {"cpu": _flag("mkldnn_enabled"), "cuda": _flag("cudnn_enabled")}
BLAS_WORKSPACE_SIZES = [
    Setting(getattr(_C, f"_cuda_get{name}"), getattr(_C, f"_cuda_set{name}"))
    for name in ("CublasWorkspaceSize", "CublasLtWorkspaceSize")
    if hasattr(_C, f"_cuda_get{name}")
]
LIBRARY_SETTINGS = {
    "cpu": (
        CONVOLUTION_LIBRARY["cpu"],
        *_flags("mkldnn_deterministic", "nnpack_enabled", "cpu_allow_fp16_reduced_precision_reduction"),
        *_precisions("mkldnn"),
    ),
    "cuda": (
        CONVOLUTION_LIBRARY["cuda"],
        *_flags("cudnn_benchmark", "cudnn_deterministic", "cudnn_depthwise_kernel", "miopen_immediate"),
        *_flags("blas_preferred_backend", "sm_carveout_experimental", "cublas_allow_fp16_accumulation"),
        *_flags(*(f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16"))),
        *_precisions("cuda"),
        *BLAS_WORKSPACE_SIZES,
    ),
}


# CUDA


current_cuda_stream_id: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)
"""Returns a device's current stream. A build without CUDA has no such function, and never calls it."""


EMPTIES_CACHE_AFTER_SEARCH = Setting(
    lambda: _C._cuda_get_conv_benchmark_empty_cache(),
    lambda is_on: _C._cudnn_set_conv_benchmark_empty_cache(is_on),
)


def free_blas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


def cuda_allocator_settings() -> str:
    """Returns the allocator's options. Before torch 2.13, only those from the environment can be read."""
    from_environment = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return getattr(_C, "_accelerator_getAllocatorSettings", str)() or from_environment


def set_cuda_allocator_settings(settings: str) -> None:
    _C._accelerator_setAllocatorSettings(settings)
