"""Runs a command on the model GPU."""

import argparse
import ctypes
import os
import sys

from model_gpu import environment, why_unavailable


def _has_gpu() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m model_gpu", description=__doc__)
    parser.add_argument("--computing", action="store_true", help="compute results, and check for races")
    parser.add_argument(
        "--if-needed", action="store_true", help="run as it is if there is a GPU, or if the model can't run"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a program and its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("give a command, such as: python train.py")
    try:
        as_it_is = options.if_needed and (why_unavailable() or _has_gpu())
        variables = dict(os.environ) if as_it_is else environment(options.computing)
    except RuntimeError as error:
        sys.exit(str(error))
    try:
        os.execvpe(options.command[0], options.command, variables)
    except OSError as error:
        sys.exit(f"Can't run {options.command[0]}: {error.strerror}.")


if __name__ == "__main__":
    main()
