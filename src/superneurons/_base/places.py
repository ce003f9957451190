"""Finds where in the user's model and code an op runs, from the Python stack."""

import sys
import sysconfig
import traceback
import weakref
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType, FrameType

import torch

from superneurons._base import torch_private as private
from superneurons._base.tally import Place

_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[1])
_OPTIMIZERS_FOLDER = Path(torch.optim.__file__).parent
_STANDARD_FOLDER = Path(sysconfig.get_path("stdlib"))
_MAX_FRAMES = 12
"""A module's call is looked for this far above the user's innermost line."""

_names: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}
_shared_place = lru_cache(maxsize=256)(Place)


@cache
def _users_file(filename: str) -> str:
    """Returns a file's name, or nothing if the file is Python's, PyTorch's or ours."""
    path = Path(filename)
    # Installed packages can lie inside the standard library's folder.
    is_standard = path.is_relative_to(_STANDARD_FOLDER) and "site-packages" not in path.parts
    is_library = any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
    return "" if is_standard or is_library or filename.startswith("<frozen ") else path.name


def _frames(frame: FrameType | None) -> tuple[FrameType | None, FrameType | None]:
    """Returns the innermost call of a module, and the innermost frame of the user's code."""
    call = users = None
    remaining = _MAX_FRAMES
    while frame and remaining and not (call and users):
        if frame.f_code is private.MODULE_CALL:
            call = call or frame
        elif users:
            remaining -= 1
        elif _users_file(frame.f_code.co_filename):
            users = frame
        frame = frame.f_back
    return call, users


def is_in_module_or_optimizer(frame: FrameType) -> bool:
    return _frames(frame)[0] is not None or is_in_optimizer(frame)


def current_place() -> Place:
    call, users = _frames(sys._getframe(1))
    module = _name_of(call.f_locals["self"]) if call else ""
    if users is None:
        return _shared_place(module)
    return _shared_place(module, _users_file(users.f_code.co_filename), users.f_lineno)


def describe_place(frame: FrameType) -> str:
    """Names the backward node or the module's class, and the source line, for an error's message."""
    call, users = _frames(frame)
    owner = private.running_backward_node() or (call and type(call.f_locals["self"]).__name__)
    if is_in_optimizer(frame):
        owner = "the optimizer's step"
    line = f" ({_users_file(users.f_code.co_filename)}:{users.f_lineno})" if users else ""
    return f" in {owner}{line}" if owner else line


def is_in_optimizer(frame: FrameType) -> bool:
    """Returns whether a frame is inside an optimizer's `step`, but outside its closure, where grad is on."""
    files = (Path(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame))
    return not torch.is_grad_enabled() and any(file.is_relative_to(_OPTIMIZERS_FOLDER) for file in files)


def running_modules() -> list[torch.nn.Module]:
    """Returns the modules whose forward is under way on this thread, outermost first."""
    return _modules_running(private.MODULE_CALL)


def moving_modules() -> list[torch.nn.Module]:
    """Returns the modules whose weights this thread is moving, as `to` does, outermost first."""
    return _modules_running(private.MODULE_APPLY)


def _modules_running(code: CodeType) -> list[torch.nn.Module]:
    frames = traceback.walk_stack(sys._getframe(1))
    return [frame.f_locals["self"] for frame, _ in frames if frame.f_code is code][::-1]


def named_weights() -> list[tuple[str, torch.Tensor]]:
    """Returns the parameters of the modules that have been seen to run, with their names."""
    modules = [
        (module, name) for reference, name in list(_names.values()) if (module := reference()) is not None
    ]
    return [each for module, name in modules for each in module.named_parameters(name, recurse=False)]


def _name_of(module: torch.nn.Module) -> str:
    """Returns the path of the called module from the outermost one that is running."""
    if id(module) not in _names:
        running = running_modules()
        for name, member in running[0].named_modules():
            _remember(member, name or type(member).__name__)
        # One that no other has as a child goes by its caller's name.
        _remember(module, next(_names[id(each)][1] for each in reversed(running) if id(each) in _names))
    return _names[id(module)][1]


def _remember(module: torch.nn.Module, name: str) -> None:
    if id(module) not in _names:
        # A callback written in Python could swallow a Ctrl-C.
        _names[id(module)] = (weakref.ref(module, partial(_names.pop, id(module))), name)
