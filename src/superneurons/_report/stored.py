"""Saves and loads reports. JSON is the one format that is read back."""

import dataclasses
import json
import os
import re
import secrets
import types
import typing
from functools import cache
from pathlib import Path
from typing import Any

from superneurons._report import page, tables, timeline
from superneurons._report.findings import Prediction, Totals

FORMAT, VERSION = "superneurons-report", 3
MAX_FILE_BYTES = 64 << 20

_ABSENT_FROM_VERSION_1 = {
    "encoded_bytes": 0,
    "encoding_saved_bytes": 0,
    "largest_error": 0.0,
    "sliced_ops": 0,
}
"""Version 1 lacks these fields, since its runs neither rounded nor sliced."""

_OPENING_BYTES = 4096
_OPENINGS = (
    rb'\{.*"format"\s*:\s*"' + FORMAT.encode() + b'"',
    rb"<!doctype html>.*<title>superneurons report</title>",
    rb'\{\s*"traceEvents".*"' + timeline.TITLE.encode() + b'"',
    rb"peak +[^\n]+ of [^\n]+\ndevice +[^\n]+\nsteps +\d+ in ",
)
_OPEN_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/[^/]+/fd/\d+")
_fields = cache(typing.get_type_hints)


def is_stream(path: Path) -> bool:
    """Returns whether a path is a pipe, a device, or a name such as /dev/stdout, which others write to."""
    if not path.exists() or path.is_dir():
        return False
    return not path.is_file() or bool(_OPEN_DESCRIPTOR.fullmatch(os.path.abspath(path)))


def holds_other_data(path: Path) -> bool:
    """Returns whether saving there would destroy something that is no report, in any of the formats."""
    if not path.is_file() or is_stream(path):
        return False
    with path.open("rb") as file:
        opening = file.read(_OPENING_BYTES)
    return bool(opening) and not any(re.match(pattern, opening, re.DOTALL) for pattern in _OPENINGS)


def save(path: Path, totals: Totals, prediction: Prediction | None) -> None:
    name = path.name.lower()
    if name.endswith((".html", ".htm")):
        text = page.render(totals, prediction)
    elif name.endswith(".trace.json"):
        text = json.dumps(timeline.trace_events(prediction))
    elif name.endswith(".txt"):
        text = tables.describe(totals) + "\n"
    else:
        fields = {field.name.lstrip("_"): getattr(totals, field.name) for field in dataclasses.fields(Totals)}
        document = {"format": FORMAT, "version": VERSION, **fields, "prediction": prediction}
        text = json.dumps(document, default=dataclasses.asdict, allow_nan=False) + "\n"
    _replace(path, text.encode(errors="backslashreplace"))


def _replace(path: Path, data: bytes) -> None:
    """Replaces a file, or appends to a stream. A failure leaves any earlier file whole."""
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(data)
        return
    target = path.resolve()
    draft = target.with_name(f".superneurons-{secrets.token_hex(4)}")
    try:
        draft.write_bytes(data)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, f"Can't save the report: {error.strerror}", str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def load(path: Path) -> tuple[Totals, Prediction | None]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    name = repr(str(path))
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(
            f"{name} is over {MAX_FILE_BYTES >> 20} MiB, which no report is. Check the file's name."
        )
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{name} is not a report, or is damaged. Give one that was saved as .json.")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{name} has format version {version}, and this release reads {VERSION}. Upgrade superneurons."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError("version")
        totals = _parse(Totals, document | _ABSENT_FROM_VERSION_1 if version == 1 else document, "")
        return totals, _parse(Prediction | None, document.get("prediction"), "prediction")
    except ValueError as error:
        raise ValueError(
            f"{name} is damaged: {error} is missing or invalid. Save the report again."
        ) from None


def _parse(kind: Any, value: Any, where: str) -> Any:
    """Checks a JSON value against a type, and converts it. The error is the name of the faulty field."""
    if isinstance(kind, types.UnionType):
        return None if value is None else _parse(typing.get_args(kind)[0], value, where)
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_parse(typing.get_args(kind)[0], item, where) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        keys = {name: name.lstrip("_") for name in _fields(kind)}
        return kind(**{name: _parse(_fields(kind)[name], value.get(key), key) for name, key in keys.items()})
    is_number = type(value) is int or (type(value) is float and kind is float)
    if (kind is str and type(value) is str) or (kind in (int, float) and is_number and 0 <= value < 1e20):
        return value
    raise ValueError(repr(where))
