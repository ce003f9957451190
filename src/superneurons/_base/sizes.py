"""Parses and formats sizes as people type and read them."""

import math
import numbers
import re
import reprlib
import sys
from collections.abc import Callable

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_PREFIXES = "kmgt"
# A bare letter is binary, as in Docker and the JVM.
UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate(_PREFIXES, start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SIZE = re.compile(r"([-+]?[\d.,_]*\d\.?(?:e[-+]?\d+)?|[-+]?(?:nan|inf(?:inity)?))\s*([a-z]*|%)", re.ASCII)
_EXAMPLES = "Write it like '6GiB', '500 MB' or '80%'."


def parse_size(size: object, name: str, total_bytes: Callable[[], int], *, allow_zero: bool = False) -> int:
    """Converts a size to bytes. Errors call it `name`, and a percentage is of `total_bytes()`."""
    shown = _shown(size)
    if isinstance(size, str):
        number, unit = _split(size, name)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        number, unit = _as_float(size), ""
    else:
        raise TypeError(f"{name} must be a number of bytes or a string like '6GiB', not {shown}.")

    if not math.isfinite(number):
        raise ValueError(f"{name} {shown} is not a finite number. {_EXAMPLES}")
    if number < 0:
        raise ValueError(f"{name} {shown} is negative. {_EXAMPLES}")
    if unit == "%":
        if number > 100:
            raise ValueError(f"{name} {shown} is more than all there is. Use at most '100%'.")
        size_bytes = number / 100 * total_bytes()
    elif unit:
        size_bytes = number * UNITS[unit]
    elif 0 < number < MIB:
        guess = f"{number:.0%}" if number < 1 else f"{number:g}{'GiB' if number < 256 else 'MiB'}"
        raise ValueError(f"{name} {shown} has no unit, so it means {number:g} bytes. Did you mean {guess!r}?")
    else:
        size_bytes = number
    if size_bytes >= 1 << 62:
        raise ValueError(f"{name} {shown} is too large for any machine. {_EXAMPLES}")
    if size_bytes < 1 and not allow_zero:
        raise ValueError(f"{name} {shown} is zero, and nothing fits in that. {_EXAMPLES}")
    return int(size_bytes)


def _shown(size: object) -> str:
    try:
        return reprlib.repr(size)
    except ValueError:
        return "given"  # Python refuses to print a number with thousands of digits.


def _as_float(size: numbers.Real) -> float:
    """Converts a number to the nearest float. Whole numbers and fractions can lie beyond the largest."""
    try:
        return float(size)
    except OverflowError:
        return -sys.float_info.max if size < 0 else sys.float_info.max


def _split(text: str, name: str) -> tuple[float, str]:
    tidy = " ".join(text.lower().split())
    if not tidy:
        raise ValueError(f"{name} is empty. {_EXAMPLES}")
    unreadable = ValueError(f"{name} {text!r} is not a size. {_EXAMPLES}")
    if not (match := _SIZE.fullmatch(tidy)):
        raise unreadable
    digits, unit = match.groups()
    if unit not in ("", "%", *UNITS):
        raise ValueError(f"{name} {text!r} has the unknown unit {unit!r}. {_EXAMPLES}")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        whole, decimal = text.replace(",", ""), text.replace(",", ".")
        raise ValueError(f"{name} {text!r} is ambiguous. Write either {whole!r} or {decimal!r}.")
    thousands = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", digits)
    try:
        return float(digits.replace(",", "" if thousands else ".")), unit
    except ValueError:
        raise unreadable from None


def format_size(size_bytes: float, *, round_up: bool = False) -> str:
    """Formats a size. `round_up` is for advice: the text, used as a budget, is at least `size_bytes`."""
    for unit, unit_bytes, decimals in (("GiB", GIB, 2), ("MiB", MIB, 0), ("KiB", KIB, 0)):
        if size_bytes >= unit_bytes:
            amount = size_bytes / unit_bytes
            if round_up:
                amount = math.ceil(amount * 10**decimals) / 10**decimals
            return f"{amount:.{decimals}f} {unit}"
    return f"{size_bytes:.0f} B"
