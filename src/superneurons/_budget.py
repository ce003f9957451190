"""Checks the arguments of `budget`, and builds the run that users enter."""

import numbers
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch

from superneurons._backends import host_memory
from superneurons._backends.base import Device
from superneurons._backends.selection import open_device
from superneurons._backends.spill_settings import PeerSettings, SpillSettings
from superneurons._base.sizes import parse_size
from superneurons._engine.engine import Engine
from superneurons._run import Run
from superneurons._tiers import spill_file
from superneurons._tiers.tiers import Tiers

_DEFAULT_TECHNIQUES = ("offload", "recompute", "page")
_TECHNIQUES = (*_DEFAULT_TECHNIQUES, "update")
_LEAST_TOLERANCE = 1e-4
"""Even the finest rounding can't promise a much smaller error than this."""


def budget(
    size: int | float | str = "auto",
    *,
    device: torch.device | str | int | None = None,
    techniques: Iterable[str] | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    host_limit: int | float | str | None = None,
    disk_limit: int | float | str | None = None,
    peer: torch.device | str | int | None = None,
    peer_limit: int | float | str | None = None,
    exact: bool = True,
    tolerance: float = 0,
) -> Run:
    """Keeps whatever runs inside the `with` within a memory budget, with the same bits as plain PyTorch.

    Args:
        size: Bytes, a string such as "6GiB" or "80%", or "auto" for all that is free. On a CPU it bounds
            the process's resident size, and on CUDA `torch.cuda.max_memory_reserved()`.
        device: Where the budget applies. By default the current accelerator, else the CPU.
        techniques: Which of "offload", "recompute", "page" and "update" may be used. By default those of
            the first three that the device supports. "update" moves the optimizer's step into backward.
        spill_dir: A folder for offloaded bytes. By default a temporary folder on a real disk.
        host_limit: The most host memory that a GPU may offload to. By default half of what is free.
        disk_limit: The most disk space to use. By default nine tenths of what is free.
        peer: Another GPU to offload and page to, such as "cuda:1". It comes before host memory if its link
            is faster.
        peer_limit: The most of the peer's memory to use. It has no default, since others may need that GPU.
        exact: False allows kernels that round differently from plain PyTorch's.
        tolerance: Lets tensors that are saved for backward be rounded, where that is needed or faster. No
            element is off by more than this share of the largest magnitude among its 64 neighbours. It
            changes gradients, but not the forward pass. The default, 0, keeps every bit.
    """
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, not {exact!r}.")
    chosen = _check_techniques(techniques)
    tolerance = _check_tolerance(tolerance, chosen)
    backend = open_device(device)
    is_auto = isinstance(size, str) and size.strip().lower() == "auto"
    budget_bytes = None if is_auto else parse_size(size, "The budget", backend.total_bytes)

    spills = "offload" in chosen or "page" in chosen
    folder = _choose_folder(spill_dir, backend) if spill_dir is not None or spills else None
    host_bytes = disk_bytes = None
    if host_limit is not None:
        host_bytes = parse_size(host_limit, "host_limit", host_memory.total_bytes, allow_zero=True)
    if disk_limit is not None:
        disk_bytes = parse_size(
            disk_limit, "disk_limit", lambda: shutil.disk_usage(folder or ".").total, allow_zero=True
        )
    settings = SpillSettings(folder, host_bytes, disk_bytes, _check_peer(peer, peer_limit, backend))
    members = backend.make_tiers(settings) if spills else []
    tiers = Tiers(members, takes_activations="offload" in chosen)
    mover = backend.make_mover(tiers.members)
    if isinstance(mover, str) and techniques is not None and "page" in chosen:
        raise ValueError(f'"page" isn\'t available here: {mover}. Leave it out of techniques.')
    usable = mover if "page" in chosen and not isinstance(mover, str) else None
    return Run(Engine(backend, tiers, chosen, usable, exact, tolerance), budget_bytes)


def _check_techniques(techniques: Iterable[str] | None) -> tuple[str, ...]:
    if techniques is None:
        return _DEFAULT_TECHNIQUES
    chosen = (techniques,) if isinstance(techniques, str) else tuple(techniques)
    for name in chosen:
        if name not in _TECHNIQUES:
            raise ValueError(f"Unknown technique {name!r}. Choose from {list(_TECHNIQUES)}.")
    return chosen


def _check_tolerance(tolerance: object, techniques: tuple[str, ...]) -> float:
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real):
        raise TypeError(f"tolerance must be a number from 0 to 1, such as 0.1, not {tolerance!r}.")
    if tolerance < 0 or not tolerance <= 1:
        raise ValueError(
            f"tolerance must be from 0 to 1, not {tolerance!r}. It is a share of the largest magnitude near "
            "each element: 0.1 allows an error of a tenth of that, and 0 keeps every bit."
        )
    share = float(tolerance)
    if 0 < share < _LEAST_TOLERANCE:
        raise ValueError(
            f"tolerance {tolerance!r} is too small to save memory. Give at least {_LEAST_TOLERANCE}, or 0 to "
            "keep every bit."
        )
    if share and "recompute" not in techniques:
        raise ValueError('tolerance needs "recompute". Add that to techniques, or leave tolerance out.')
    return share


def _check_peer(peer: object, limit: object, backend: Device) -> PeerSettings | None:
    if peer is None:
        if limit is not None:
            raise ValueError("peer_limit needs a peer. Name the other GPU too, as in peer='cuda:1'.")
        return None
    if isinstance(peer, bool) or not isinstance(peer, torch.device | str | int):
        raise TypeError(f"peer must be a GPU, such as 'cuda:1' or 1, not {peer!r}.")
    name = f"cuda:{peer}" if isinstance(peer, int) else str(peer)
    # PyTorch would wrap a large index around to another GPU's.
    if not (match := re.fullmatch(r"cuda:(\d{1,9})", name, re.ASCII)):
        raise ValueError(f"peer {name!r} doesn't name a GPU. Give one with its index, such as 'cuda:1'.")
    own = backend.torch_device
    if own.type == "cpu":
        raise ValueError(
            f"peer {name!r} can serve only a budget on a GPU, and this one is on the CPU. Leave peer out."
        )
    index, count = int(match[1]), torch.cuda.device_count()
    if index >= count:
        seen = "only cuda:0" if count == 1 else f"cuda:0 to cuda:{count - 1}"
        raise ValueError(
            f"peer {name!r} isn't available: PyTorch sees {seen}. Check CUDA_VISIBLE_DEVICES, or "
            "leave peer out."
        )
    if index == own.index:
        raise ValueError(
            f"peer {name!r} is the budget's own GPU. Name another one, or pass the GPU that trains as device."
        )
    if limit is None:
        raise ValueError(
            f"peer {name!r} needs a peer_limit. Say how much of it to use, like '20GiB' or '80%'."
        )
    total_bytes = torch.cuda.get_device_properties(index).total_memory
    limit_bytes = parse_size(limit, "peer_limit", lambda: total_bytes, allow_zero=True)
    return PeerSettings(torch.device("cuda", index), min(limit_bytes, total_bytes), backend.note)


def _choose_folder(spill_dir: str | os.PathLike[str] | None, backend: Device) -> Path | None:
    if spill_dir is None:
        if (folder := spill_file.default_folder()) is None:
            backend.note("No writable folder on a real disk was found. Set spill_dir to offload to disk.")
        return folder
    folder = Path(spill_dir).expanduser().absolute()
    spill_file.check_folder(folder)
    if spill_file.is_ram_backed(folder):
        backend.note(
            f"spill_dir {str(folder)!r} is in RAM, so spilling there frees none of the machine's memory."
        )
    return folder
