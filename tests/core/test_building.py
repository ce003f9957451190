"""The native core builds itself once, whatever happens meanwhile, and the twin runs if it can't.

A real build takes a minute, so a stand-in for the compiler copies the library that this process has loaded.
"""

import os
import re
import signal
from pathlib import Path

import pytest
from commands import Preloaded
from harness import needs_native_core

from superneurons._core.selection import load_core

pytestmark = needs_native_core

NEWS = "is building its core"
TRAINING = """
import superneurons, torch
with superneurons.budget(device="cpu") as run:
    torch.nn.Linear(8, 8)(torch.ones(8)).tanh().sum().backward()
print(run.report().steps, *run.report().notes)
"""


@pytest.fixture(scope="module")
def server():
    with Preloaded("superneurons._budget") as preloaded:
        yield preloaded


@pytest.fixture
def train(server, tmp_path):
    """Runs ranks in a home of their own, with a compiler that runs some shell code before it succeeds."""
    (tmp_path / "train.py").write_text(TRAINING)
    (tmp_path / "tmp").mkdir()

    def run(shell="", ranks=1, status=0, **variables):
        compiler = tmp_path / "a compiler"
        compiler.write_text(
            '#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\n'
            f'echo >> "{tmp_path}/builds"\n{shell}\ncp "{load_core()[0].__file__}" "$2"\n'
        )
        compiler.chmod(0o755)
        usual = {
            "HOME": tmp_path / "home",
            "XDG_CACHE_HOME": "",
            "TMPDIR": tmp_path / "tmp",
            "CXX": f"'{compiler}'",
        }
        return server.ranks(tmp_path / "train.py", variables=[usual | variables] * ranks, status=status)

    return run


def builds(folder):
    return len((folder / "builds").read_text())


def test_ranks_that_start_at_once_build_it_once_and_say_so_once(train, tmp_path):
    results = [*train("sleep 1", ranks=3), *train()]
    assert [each.stdout for each in results] == ["1\n"] * 4
    (line,) = "".join(each.stderr for each in results).splitlines()
    assert NEWS in line
    assert builds(tmp_path) == 1


def test_a_killed_build_leaves_nothing_in_the_way(train, tmp_path):
    train('echo half > "$2"; kill -KILL $PPID; exit', status=-signal.SIGKILL)
    assert [each.stdout for each in train()] == ["1\n"]
    assert {path.suffix for path in (tmp_path / "home/.cache/superneurons").iterdir()} <= {".so", ".lock"}


def test_a_home_that_can_not_be_written_gives_way_to_a_temporary_folder(train, tmp_path):
    (tmp_path / "home").touch()
    assert [each.stdout for each in (*train(), *train())] == ["1\n"] * 2
    assert builds(tmp_path) == 1
    (folder,) = (tmp_path / "tmp").glob("superneurons-*")
    folder.chmod(0o777)
    assert f"The native core is off: others can write to {folder}" in train()[0].stdout


@pytest.mark.parametrize(
    ("shell", "variables", "reason"),
    [
        (
            "echo 'x.h:1: fatal error: Python.h: missing' >&2; exit 1",
            {},
            "Python.h: missing. It needs a C++20",
        ),
        ("", {"CXX": "no-such-compiler"}, "no-such-compiler can't be run"),
        ("", {"SUPERNEURONS_CORE": "Python"}, "SUPERNEURONS_CORE asks for Python"),
    ],
    ids=["an error", "no compiler", "by choice"],
)
def test_the_twin_runs_and_the_report_says_why(train, shell, variables, reason):
    (result,) = train(shell, **variables)
    assert result.stdout.startswith("1 The native core is off: ")
    assert reason in result.stdout


def test_a_build_that_fails_late_is_not_repeated_until_asked(train, tmp_path):
    first, second = (*train("sleep 6; exit 1"), *train())
    assert "failed with status 1" in first.stdout
    Path(re.search(r"Delete (.*) to try again", second.stdout)[1]).unlink()
    assert (train()[0].stdout, builds(tmp_path)) == ("1\n", 2)


def test_a_damaged_library_is_named_with_the_way_out(train, tmp_path):
    train()
    (library,) = (tmp_path / "home/.cache/superneurons").glob("*.so")
    library.write_bytes(os.urandom(100))
    output = train()[0].stdout
    assert Path(library).name in output
    assert "Delete" in output


def test_an_unknown_core_is_refused(train):
    (result,) = train(status=1, SUPERNEURONS_CORE="fast")
    assert "SUPERNEURONS_CORE is 'fast'. Set it to 'native' or 'python'" in result.stderr
