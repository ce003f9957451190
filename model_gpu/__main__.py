"""Runs a command on the model GPU."""

import argparse
import os
import sys

from model_gpu import environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m model_gpu", description=__doc__)
    parser.add_argument("--computing", action="store_true", help="compute results, and check for races")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a program and its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("give a command, such as: python train.py")
    try:
        variables = environment(options.computing)
    except RuntimeError as error:
        sys.exit(str(error))
    try:
        os.execvpe(options.command[0], options.command, variables)
    except OSError as error:
        sys.exit(f"Can't run {options.command[0]}: {error.strerror}.")


if __name__ == "__main__":
    main()
