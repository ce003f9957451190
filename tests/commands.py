"""Runs Python and our command line as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, status=0, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600, **options)
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def superneurons_command(*arguments, **options):
    return python("-m", "superneurons", *arguments, **options)


def on_the_cpu(**variables):
    return os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"} | variables
