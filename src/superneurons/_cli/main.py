"""Parses the command line."""

import argparse
import sys
from collections.abc import Sequence

from superneurons import __version__
from superneurons._reporting.text import printable


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="superneurons", description="Train any PyTorch model inside a memory budget."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    summary = "train a small transformer plainly, with checkpointing and inside a budget"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--budget", help="such as 600MiB (default: a third of a plain step's memory)")
    demo.add_argument("--steps", type=_positive, help="default: 20, or as many as fit in a minute")
    demo.add_argument("--device", help="cpu or cuda (default: a GPU if there is one)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0

    # These import torch, which --help has no need to wait for.
    from superneurons._cli.demo import run_demo
    from superneurons._errors import BudgetError, SpillError

    try:
        return run_demo(arguments.budget, arguments.steps, arguments.device)
    except (BudgetError, SpillError, ChildProcessError, ValueError) as error:
        print("superneurons:", *map(printable, str(error).splitlines()), file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130
