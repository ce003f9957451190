"""Runs Python and our command line as a user would."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, status=0, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600, **options)
    return _checked(result, status)


def _checked(result, status):
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def superneurons_command(*arguments, **options):
    return python("-m", "superneurons", *arguments, **options)


def on_the_cpu(**variables):
    return os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"} | variables


class Preloaded:
    """Runs Python on the CPU, in processes that are forked from one which has imported some modules.

    Imports take most of the time of a short program. Each process starts as large as a new one that has done
    them, and has a peak of its own. Test what depends on start-up with `python` instead.
    """

    def __init__(self, *modules, **variables):
        self._variables = variables
        command = [sys.executable, Path(__file__).with_name("fork_server.py"), *modules]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen(command, env=on_the_cpu(**variables), text=True, **pipes)
        assert "ready\n" in self._server.stdout

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._server.communicate()

    def python(self, *arguments, status=0, cwd="."):
        (result,) = self.ranks(*arguments, variables=[{}], status=status, cwd=cwd)
        return result

    def ranks(self, *arguments, variables, status=0, cwd="."):
        """Runs a process for each dict of environment variables, all at once."""
        with tempfile.TemporaryDirectory() as folder:
            outputs = [[Path(folder, f"{rank}.{name}") for name in "12"] for rank in range(len(variables))]
            jobs = [
                {
                    "arguments": arguments,
                    "folder": Path(cwd).absolute(),
                    "environment": on_the_cpu(**self._variables | own),
                    "outputs": paths,
                }
                for own, paths in zip(variables, outputs, strict=True)
            ]
            print(json.dumps(jobs, default=str), file=self._server.stdin, flush=True)
            statuses = json.loads(self._server.stdout.readline())
            return [
                _checked(subprocess.CompletedProcess(arguments, code, *map(Path.read_text, paths)), status)
                for code, paths in zip(statuses, outputs, strict=True)
            ]


@functools.cache
def _with_torch():
    """Returns a server that ends with this process. Every optimizer imports the compiler."""
    return Preloaded("torch._dynamo")


def quick_python(*arguments, **options):
    """Like `python` on the CPU, but torch has been imported already, where processes can be forked."""
    if sys.platform != "linux":
        return python(*arguments, env=on_the_cpu(), **options)
    return _with_torch().python(*arguments, **options)
