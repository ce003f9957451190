"""Runs `superneurons report`, and checks where any command saves a report. A slip must not cost a file."""

import os
from argparse import Namespace
from pathlib import Path

from superneurons._cli.program import is_distributed, say
from superneurons._report import stored, tables
from superneurons._report.report import Report


def main(arguments: Namespace) -> int:
    report = Report.load(arguments.file)
    paths = [_checked_path(name, "--save") for name in arguments.save]
    print(report, flush=True)
    if report._prediction:
        print(f"\n{tables.describe_prediction(report._prediction)}", flush=True)
    if not arguments.save:
        print("\nFor charts, add --save report.html.")
    return int(not save_all(report, paths))


def report_paths(arguments: Namespace) -> list[Path]:
    rank = os.environ.get("RANK", "0") if is_distributed() else None
    return [_checked_path(name, "--report", rank) for name in arguments.report]


def _checked_path(name: str, option: str, rank: str | None = None) -> Path:
    """Checks a path now, rather than after hours of training, and before the script can change folders."""
    path = Path(name).expanduser().absolute()
    if rank is not None and not path.is_dir() and not stored.is_stream(path):
        stem, dot, suffixes = path.name.partition(".")
        path = path.with_name(f"{stem}.rank{rank}{dot}{suffixes}")
        name = os.path.join(os.path.dirname(name), path.name)
    if not _is_writable(path):
        raise ValueError(f"Can't write the report to {name!r}. Give a file in a folder that exists.")
    if stored.holds_other_data(path):
        raise ValueError(
            f"{name!r} is not a report, so it won't be overwritten. {option} takes the name of a file to "
            f"write, as in {option} report.html. Give another name, or remove the file."
        )
    return path


def _is_writable(path: Path) -> bool:
    if path.exists() and (path.is_dir() or not os.access(path, os.W_OK)):
        return False
    # A file is replaced by a new one beside it.
    folder = Path(os.path.realpath(path)).parent
    return stored.is_stream(path) or (folder.is_dir() and os.access(folder, os.W_OK))


def save_all(report: Report, paths: list[Path]) -> bool:
    """Saves to every path that it can, and returns whether none failed."""
    failures = []
    for path in paths:
        try:
            if stored.holds_other_data(path):
                failures.append(f"Something else has written {str(path)!r}, so the report isn't saved there.")
            else:
                report.save(path)
        except OSError as error:
            failures.append(str(error))
    for failure in failures:
        say(failure)
    return not failures
