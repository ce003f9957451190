"""Begins the process of a trial."""

import sys

from superneurons._cli.fit import trial
from superneurons._cli.main import exit_status

if __name__ == "__main__":
    raise SystemExit(exit_status(lambda: trial.main(sys.argv[1])))
