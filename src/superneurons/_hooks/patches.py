"""Replaces attributes of PyTorch and other libraries, and puts them back."""

from collections.abc import Iterator
from contextlib import contextmanager

from superneurons._base import torch_private as private
from superneurons._base.torch_private import Attribute


@contextmanager
def replaced(attribute: Attribute, replacement: object) -> Iterator[None]:
    owner, name = attribute
    original = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        restore(attribute, original)


@private.never_compile
def restore(attribute: Attribute, original: object) -> None:
    if original is not None:
        setattr(*attribute, original)
    elif attribute.name in vars(attribute.owner):
        delattr(*attribute)
