"""Lets Hugging Face's `from_pretrained` put a model on a GPU that it doesn't fit on.

Two things that it does only for speed would be refused. It takes the whole model's memory in one piece and
frees it again, to warm the allocator up. And it copies the weights on other threads, which can't evict.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


def is_warming_up(frame: FrameType) -> bool:
    """Transformers and Diffusers each have such a function, and neither uses the tensor that it makes."""
    return frame.f_code.co_name.endswith("caching_allocator_warmup")


@contextmanager
def loading_on_the_calling_thread() -> Iterator[None]:
    if _NO_THREADS in os.environ:
        yield
        return
    os.environ[_NO_THREADS] = "1"
    try:
        yield
    finally:
        os.environ.pop(_NO_THREADS, None)
