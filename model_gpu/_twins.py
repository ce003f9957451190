"""Chooses the ops whose CUDA kernels are replaced by their CPU twins."""

import ctypes
import functools

import torch

from model_gpu._build import twins_library
from model_gpu._cpu_kernels import register_cpu_kernels

_KEPT = {
    # These allocate, or change only a tensor's description.
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to", "record_stream"),
    # These make runtime calls that the model answers, or only choose between other ops.
    *("_local_scalar_dense", "is_pinned", "_pin_memory", "_fused_sdp_choice"),
}
_KEPT_PREFIX = "_nested_"
"""Nested tensors are built out of ordinary ops on their buffers."""

_LAUNCHING_COMPOSITES = {"copy_"}
"""These have one kernel for all devices, which launches CUDA's code without going through the dispatcher."""

_SPARSE = {
    *("_coalesce", "add.out", "mul.out", "addmm", "addmm.out", "addmm_", "bmm", "bmm.out"),
    *("index_select", "sparse_mask", "_sparse_sum_backward"),
}
"""Sparse ops with kernels of their own. Most others call dense ops on the indices and values."""

_KEYS_THAT_SERVE_THE_CPU = ("CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


@functools.cache
def install_twins() -> None:
    register_cpu_kernels()
    install = ctypes.CDLL(str(twins_library())).model_gpu_install_twin
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified_name.partition("::")
        if namespace != "aten":
            continue
        name, _, overload = full_name.partition(".")
        if full_name in _LAUNCHING_COMPOSITES or _needs_twin(qualified_name, name, overload):
            install(name.encode(), overload.encode(), b"CUDA")
        if full_name in _SPARSE:
            install(name.encode(), overload.encode(), b"SparseCUDA")


def _needs_twin(qualified_name: str, name: str, overload: str) -> bool:
    if not _has_kernel(qualified_name, "CUDA") or name in _KEPT or name.startswith(_KEPT_PREFIX):
        return False
    schema = torch._C._get_schema(f"aten::{name}", overload)
    is_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    return not is_view and any(_has_kernel(qualified_name, key) for key in _KEYS_THAT_SERVE_THE_CPU)
