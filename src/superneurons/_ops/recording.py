"""Records a call of an op with all that its result depends on, so that it can run again or run late.

Slices and the twin's replays use this record, and the native core's replays use its settings. Autocast, the
default device and the choice of an attention kernel have all taken effect before an op reaches us, and show
in its arguments.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from superneurons._base import torch_private as private
from superneurons._base.storages import Layout
from superneurons._ops.op import Arguments, Keywords

_TABLES = {
    device_type: (*private.GENERAL_SETTINGS[device_type], *tuning)
    for device_type, tuning in private.LIBRARY_SETTINGS.items()
}


class Settings(NamedTuple):
    """Holds the values of PyTorch's settings at one moment, the default dtype among them."""

    device_type: str = "cpu"
    values: tuple[Any, ...] = ()
    """They follow the order of that device's table, and may stop short of its end."""

    def restore(self) -> ExitStack:
        """Puts them in force until the result is closed."""
        with ExitStack() as stack:
            for setting, value in zip(_TABLES[self.device_type], self.values, strict=False):
                if (present := setting.get()) != value:
                    stack.callback(setting.set, present)
                    setting.set(value)
            return stack.pop_all()


# A step has thousands of calls and few sets of values, and its records count against the budget.
_shared_settings = lru_cache(maxsize=64)(Settings)


def current_settings(device_type: str, is_tuned: bool) -> Settings:
    """Reads the settings. Those of the math libraries are read only for an op that `is_tuned`."""
    table = (_TABLES if is_tuned else private.GENERAL_SETTINGS)[device_type]
    return _shared_settings(device_type, tuple([setting.get() for setting in table]))


def default_generator(device: torch.device) -> torch.Generator:
    """Returns the generator that a random op on this device uses if it is given none."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class RandomState:
    """Holds a generator's state at one moment."""

    __slots__ = ("generator", "state")

    def __init__(self, generator: torch.Generator) -> None:
        self.generator, self.state = generator, generator.clone_state()

    def restore(self) -> None:
        # Setting a CUDA generator's state or offset makes it reseed cuDNN's RNN dropout. So the state is set
        # through another generator that shares it.
        is_cuda = self.generator.device.type == "cuda"
        generator = self.generator.graphsafe_get_state() if is_cuda else self.generator
        generator.set_state(self.state.get_state())


@dataclass(slots=True, eq=False, repr=False)
class RecordedTensor:
    """Stands for a tensor among a recorded call's arguments. A subclass says where its bytes come from."""

    layout: Layout


@dataclass(slots=True, eq=False, repr=False)
class RecordedCall:
    """Holds an op's arguments, settings and random state, and none of the program's tensors."""

    args: Arguments
    kwargs: Keywords
    settings: Settings = field(default=Settings(), kw_only=True)
    random_state: RandomState | None = field(default=None, kw_only=True)
    """It is of the generator that the op would use, unless a copy of it is among the arguments."""

    @contextmanager
    def restored(self, fill: Callable[[Any], Any]) -> Iterator[tuple[Arguments, Keywords]]:
        """Yields the arguments, with what `fill` gives for each tensor, under the recorded settings."""
        args = tuple(_filled(item, fill) for item in self.args)
        kwargs = {name: _filled(item, fill) for name, item in self.kwargs.items()}
        with self.settings.restore() as stack:
            if self.random_state:
                stack.callback(RandomState(self.random_state.generator).restore)
                self.random_state.restore()
            yield args, kwargs


def _filled(item: Any, fill: Callable[[Any], Any]) -> Any:
    if type(item) is list:
        return [_filled(each, fill) for each in item]
    if isinstance(item, RecordedTensor):
        return fill(item)
    return item.state.clone_state() if isinstance(item, RandomState) else item
