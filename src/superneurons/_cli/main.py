"""Parses the command line. Commands import torch only when they run, so `--help` is quick."""

import argparse
import importlib
import io
import sys
from collections.abc import Callable, Sequence

from superneurons import __version__
from superneurons._base.text import printable
from superneurons._cli.fit.records import MAX_PASSES_PER_UPDATE
from superneurons._cli.program import BUDGET_OPTIONS, flag_of

_REPORT_HELP = "as a page (.html), a timeline (.trace.json), a table (.txt) or JSON; may be repeated"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:1 (default: a GPU if there is one)")


def _add_spill_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--spill-dir", metavar="FOLDER", help="default: a temporary folder on a real disk")


def _add_script(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--budget",
        action="append",
        metavar="SIZE",
        help="6GiB, 80%% or auto (default); or one for each local rank",
    )
    _add_device(parser)
    add("--techniques", metavar="LIST", help="some of offload,recompute,page,update")
    _add_spill_dir(parser)
    add("--host-limit", metavar="SIZE", help="the most host memory that a GPU may offload to")
    add("--disk-limit", metavar="SIZE", help="the most disk space to use")
    add("--peer", metavar="GPU", help="another GPU to offload and page to, such as cuda:1")
    add("--peer-limit", metavar="SIZE", help="the most of that GPU's memory to use")
    add("--inexact", action="store_true", help="allow convolutions and products that round differently")
    add(
        "--tolerance",
        type=float,
        metavar="SHARE",
        help="the error allowed in saved activations, such as 0.1 (default: 0)",
    )
    add("--report", action="append", default=[], metavar="FILE", help=f"save the report {_REPORT_HELP}")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, metavar="script [arguments]")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="superneurons", description="Train any PyTorch model inside a memory budget.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(module=module)
        return subparser

    _add_script(command("run", "script", "run an unmodified script inside a budget"))

    fit = command("fit", "fit.command", "run a script's first steps a few times, to find its smallest budget")
    fit.add_argument(
        "--steps",
        type=_positive,
        help="backward passes to run (default: enough to time whole steps, "
        f"waiting up to {MAX_PASSES_PER_UPDATE} for each optimizer step)",
    )
    fit.add_argument("--no-check", action="store_true", help="run the script only once, and predict the rest")
    _add_script(fit)

    report = command("report", "report_files", "show a saved report")
    report.add_argument("file", help="a report saved as JSON")
    report.add_argument("--save", action="append", default=[], metavar="FILE", help=f"save it {_REPORT_HELP}")

    doctor = command(
        "doctor", "doctor", "check this machine: the pool, the tiers' speed, the bits and the budget"
    )
    _add_device(doctor)
    _add_spill_dir(doctor)

    demo = command(
        "demo", "demo", "train a small transformer plainly, with checkpointing and inside a budget"
    )
    demo.add_argument("--budget", metavar="SIZE", help="default: a third of a plain step's memory")
    demo.add_argument("--steps", type=_positive, help="default: 20, or as many as fit in a minute")
    _add_device(demo)
    return parser


def _hint_at_misplaced_options(arguments: argparse.Namespace) -> None:
    """Points out our options after the script. They aren't refused, as the script may have such options."""
    passed_on = {word.partition("=")[0] for word in arguments.program[1:]}
    for name in ("budget", *BUDGET_OPTIONS, "inexact", "report"):
        # Scripts often have a --device of their own, so that is no sign of a slip.
        if (option := flag_of(name)) in passed_on and not getattr(arguments, name) and name != "device":
            effect = ', and the budget is "auto"' if option == "--budget" else ""
            print(
                f"superneurons: {option} comes after the script, so it goes to the script{effect}. "
                f"If it is meant for superneurons, put it before the script: "
                f"superneurons {arguments.command} {option} ... train.py",
                file=sys.stderr,
            )


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    if "program" in arguments:
        _hint_at_misplaced_options(arguments)
    if arguments.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output on Windows is in a code page, which lacks most of the letters that names may have.
        sys.stdout.reconfigure(errors="backslashreplace")
    return exit_status(
        lambda: importlib.import_module(f"superneurons._cli.{arguments.module}").main(arguments)
    )


def _is_explained(error: Exception) -> bool:
    """Returns whether an error's message says enough. `BudgetError` is imported late, as it needs torch."""
    if isinstance(error, OSError | ValueError):
        return True
    from superneurons._base.errors import BudgetError

    return isinstance(error, BudgetError)


def exit_status(command: Callable[[], int | BaseException]) -> int:
    """Runs a command, which returns its status or the exception that ended the user's script."""
    try:
        outcome = command()
    except Exception as error:
        if not _is_explained(error):
            raise
        print("superneurons:", *map(printable, str(error).splitlines()), file=sys.stderr)
        return 2 if isinstance(error, ValueError | FileNotFoundError) else 1
    except KeyboardInterrupt:
        return 130
    if isinstance(outcome, BaseException):
        # A script's own ending, already shown. Python derives the exit status or signal from it.
        sys.excepthook = lambda *_: None
        raise outcome
    return outcome
