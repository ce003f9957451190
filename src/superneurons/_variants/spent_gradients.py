"""Stands in for the gradients that the update in backward has used and freed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from superneurons._backends import hollow
from superneurons._base import torch_private as private

GRADIENTS_ARE_USED = "gradients are clipped, scaled, accumulated, shared or read"

_METADATA = {
    *("shape", "size", "stride", "dim", "ndim", "numel", "nelement", "__len__", "layout", "is_sparse"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex"),
    *("device", "is_cpu", "is_cuda", "is_meta", "requires_grad", "requires_grad_", "grad_fn", "is_leaf"),
}
_WITHOUT_OP = {"untyped_storage", "data_ptr", "numpy", "tolist"}


class SpentGradient(Tensor):
    """Has a gradient's shape and no values. Any other use raises, on any thread and after the budget too."""

    @staticmethod
    def replacing(gradient: Tensor) -> Tensor:
        stand_in = private.tensor_without_memory(SpentGradient, gradient)
        # `other.data = stand_in` gives its storage to a tensor of another class, and asks neither of them.
        if hollow.is_possible():
            with private.no_torch_function():
                hollow.invalidate(stand_in.untyped_storage(), _explanation("through its storage"))
        return stand_in

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a gradient of shape {list(self.shape)} that the update in backward has freed>"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A property arrives as its descriptor's `__get__` or `__set__`.
        owner = function.__self__ if function.__name__ in ("__get__", "__set__") else function  # type: ignore[attr-defined]
        if (name := getattr(owner, "__name__", "a property")) not in _METADATA:
            raise RuntimeError(_explanation(f"{name}, outside any op" if name in _WITHOUT_OP else name))
        with private.no_torch_function():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Refuses native callers, such as autograd when it accumulates, which skip `__torch_function__`."""
        raise RuntimeError(_explanation(str(op)))


def _explanation(user: str) -> str:
    return (
        f"The weights were updated during backward, which freed their gradients, and now "
        f'{GRADIENTS_ARE_USED} ({user}). If their values are needed, leave "update" out of techniques. If '
        "not, call zero_grad() first, with set_to_none=True."
    )
