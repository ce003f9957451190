"""Imports the modules that its arguments name, and then forks a Python process for each job that it is sent.

Each line of its input is a JSON list of jobs that run at the same time. It answers with their exit statuses.
"""

import array
import atexit
import ctypes
import gc
import importlib
import itertools
import json
import mmap
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

TIMEOUT_SECONDS = 600


def resident_file_pages():
    """Returns the addresses of the resident pages of mapped files, which are mostly libraries."""
    addresses = array.array("Q")
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, permissions, *_ = line.split()
            if " /" in line and permissions.startswith("r"):
                pages = range(*(int(edge, 16) for edge in span.split("-")), mmap.PAGESIZE)
                entries = os.pread(pagemap.fileno(), 8 * len(pages), 8 * (pages.start // mmap.PAGESIZE))
                addresses.extend(
                    itertools.compress(pages, (each >> 63 for each in array.array("Q", entries)))
                )
    return addresses


def serve():
    """Returns a job, in the child that is to run it."""
    pages = resident_file_pages()
    for line in sys.stdin:
        children = []
        for job in json.loads(line):
            if not (child := os.fork()):
                # A fork leaves these pages out, so the child would be smaller than a new process.
                for address in pages:
                    ctypes.string_at(address, 1)
                return job
            children.append(child)
        print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children], flush=True)
    os._exit(0)


def run(arguments, folder, environment, outputs):
    """Does what `python` would with these arguments. The process then ends as any other does."""
    signal.alarm(TIMEOUT_SECONDS)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        with open(path, "w+b") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # An import may have cached the folder that the server was given.
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], folder
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    atexit.register(gc.freeze)  # It runs last, and spares each child a second of collecting torch's objects.
    for name in sys.argv[1:]:
        importlib.import_module(name)
    print("ready", flush=True)
    run(**serve())
