"""Runs a script, and then prints the kernel's peak for its process, and its resident size at the start."""

import re
import runpy
import sys
from pathlib import Path


def kernel_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
start_bytes = kernel_bytes("VmRSS")
runpy.run_path(sys.argv[0], run_name="__main__")
print(f"kernel peak {kernel_bytes('VmHWM')} from {start_bytes}\n", end="", flush=True)
