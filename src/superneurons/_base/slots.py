"""Declares the attributes that the native core reads for every op, save or load."""


def core_slots(*names: str) -> tuple[str, ...]:
    """Returns a class's `__slots__`. The core reads these by their address, and any others work as usual."""
    return "__dict__", "__weakref__", *names
