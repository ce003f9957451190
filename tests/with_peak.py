"""Runs a script, and then prints the kernel's peak for its process."""

import os
import re
import runpy
import sys
from pathlib import Path

del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
peak_bytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
print(f"kernel peak {os.environ.get('RANK', 0)} {peak_bytes}\n", end="", flush=True)
