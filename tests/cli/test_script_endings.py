"""How a script under the command line ends, and which files its report may replace."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from commands import ROOT, on_the_cpu, python, quick_python, superneurons_command

from superneurons import Report
from superneurons._cli.main import main

VERSION_1 = str(ROOT / "tests/fixtures/report-v1.json")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="sends signals and forks")


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setitem(os.environ, "WORLD_SIZE", "1")
    Path("train.py").write_text("open('started', 'w').close()")


@pytest.mark.parametrize(
    "content",
    [
        b"print('training')\n",
        b'FORMAT = {"format": "superneurons-report"}',
        b'{"learning_rate": 0.1}',
        b'{"traceEvents": []}',
        b"<!doctype html><title>mine</title>",
        b"peak accuracy of 93%\n",
        b"PK\x03\x04\xff",
    ],
)
@pytest.mark.parametrize("command", ["run", "fit", "report", "rank"])
def test_a_file_that_is_no_report_is_refused_at_once(command, content, capsys, monkeypatch):
    mine = Path("mine.rank1.json" if command == "rank" else "mine.json")
    mine.write_bytes(content)
    if command == "rank":
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", "1")
    if command == "report":
        arguments = ["report", VERSION_1, "--save=new.json", "--save=mine.json"]
    else:
        arguments = [command.replace("rank", "run"), "--report=new.json", "--report=mine.json", "train.py"]
    assert main(arguments) == 2
    assert f"'{mine}' is not a report" in capsys.readouterr().err
    assert mine.read_bytes() == content
    assert sorted(os.listdir()) == [mine.name, "train.py"]


@pytest.mark.parametrize("name", ["empty", "a.json", "a.html", "a.trace.json", "a.txt", os.devnull])
def test_reports_empty_files_and_devices_stay_writable(name):
    Path("empty").touch()
    for _ in range(2):
        assert main(["report", VERSION_1, "--save", name]) == 0


@needs_posix
def test_pipes_are_written_and_a_redirected_stream_is_added_to():
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe, open(writer, "wb"), open("log", "ab", buffering=0) as log:
        log.write(b"earlier\n")
        os.symlink(f"/dev/fd/{writer}", "pipe.txt")
        assert main(["report", VERSION_1, "--save=pipe.txt", f"--save=/dev/fd/{log.fileno()}"]) == 0
        assert pipe.read(4) == b"peak"
    assert Path("log").read_text().startswith('earlier\n{"format"')


def test_a_file_that_the_script_writes_is_not_replaced():
    Path("train.py").write_text("import pathlib\npathlib.Path('model.pt').write_text('weights')")
    assert main(["run", "--device=cpu", "--report=model.pt", "--report=out.json", "train.py"]) == 1
    assert Path("model.pt").read_text() == "weights"
    assert Report.load("out.json")


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["train.py", "--budget", "1GiB"], "--budget comes after the script"),
        (["train.py", "--budget=1GiB"], 'the budget is "auto"'),
        (["train.py", "--report", "out.json"], "--report comes after the script"),
        (["--budget=99GiB", "train.py", "--budget", "5", "--device", "cpu"], None),
    ],
)
def test_an_option_after_the_script_gets_a_hint(arguments, hint, capsys):
    assert main(["run", "--device=cpu", *arguments]) == 0
    assert hint in capsys.readouterr().err if hint else "comes after" not in capsys.readouterr().err


CAREFUL_SCRIPT = """
import atexit, contextlib, io, multiprocessing, signal, torch
from torch.utils.data import DataLoader
def save(*_):
    open("checkpoint", "w").close()
atexit.register(save)
signal.signal(signal.SIGTERM, save)
layer, log = torch.nn.Linear(8, 8), open("log", "w")
print("begun")
try:
    for batch in DataLoader(torch.ones(99, 8), num_workers=1, multiprocessing_context="fork"):
        print(multiprocessing.active_children()[0].pid, file=log)
        with contextlib.redirect_stdout(io.StringIO()):
            layer(batch).sum().backward()
except BaseException:
    save()
finally:
    save()
"""


@needs_posix
def test_fit_runs_no_more_of_the_script_and_leaves_nothing_behind():
    Path("train.py").write_text(CAREFUL_SCRIPT)
    result = superneurons_command(
        "fit", "--steps=2", "--report=out.json", "train.py", env=on_the_cpu(PYTHONUNBUFFERED="")
    )
    assert not Path("checkpoint").exists()
    assert result.stdout.startswith("begun\n")
    assert "The smallest budget" in result.stdout
    assert "Traceback" not in result.stderr
    assert Report.load("out.json").steps == 2
    worker, _ = Path("log").read_text().split()
    assert not psutil.pid_exists(int(worker))


@needs_posix
def test_sigterm_saves_the_report_and_ends_the_run():
    Path("train.py").write_text(
        "import signal, torch\ntorch.nn.Linear(8, 8)(torch.ones(8)).sum().backward()\n"
        "signal.raise_signal(signal.SIGTERM)\nopen('went on', 'w')"
    )
    result = quick_python("-m", "superneurons", "run", "--report=out.json", "train.py", status=-15)
    assert Report.load("out.json").steps == 1
    assert "peak" in result.stderr
    assert not Path("went on").exists()


# These run without torch, whose import would take most of their time.
RELAYED = """
import ctypes, os, sys
from signal import SIG_DFL, SIG_IGN, SIGTERM, raise_signal
import signal
from superneurons._cli.termination import saving_on_sigterm
def say(word):
    os.write(1, word.encode() + b" ")
def save():
    say("saved")
def chaining(number, frame):
    say("mine")
    if callable(previous):
        previous(number, frame)
def dying(number, frame):
    say("mine")
    signal.signal(SIGTERM, SIG_DFL)
    raise_signal(SIGTERM)
{before}
with saving_on_sigterm(lambda is_fatal: save()):
    {inside}
    raise_signal(SIGTERM)
    say("on")
"""
STUCK = (
    "libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64); "
    "import threading; threading.Timer(0.2, os.kill, (os.getpid(), SIGTERM)).start(); "
    "signal.alarm(60); libc.pthread_mutex_lock(lock); libc.pthread_mutex_lock(lock)"
)
FORKING = (
    "import multiprocessing as m; child = m.get_context('fork').Process(target=signal.pause); "
    "child.start(); child.terminate(); child.join(); say(str(child.exitcode))"
)
LOADER = "signal.signal(signal.SIGCHLD, lambda *_: say('worker')); "
LOADER += "save = lambda: (raise_signal(signal.SIGCHLD), say('saved'))"


@pytest.mark.skipif(sys.platform != "linux", reason="uses glibc's mutexes")
@pytest.mark.parametrize(
    ("before", "inside", "said", "status"),
    [
        ("", "assert signal.getsignal(SIGTERM) is SIG_DFL", "saved", -signal.SIGTERM),
        ("", "previous = signal.signal(SIGTERM, chaining)", "saved mine on", 0),
        ("previous = signal.signal(SIGTERM, chaining)", "pass", "saved mine on", 0),
        ("", "signal.signal(SIGTERM, lambda *_: os._exit(3))", "saved", 3),
        ("", "signal.signal(SIGTERM, lambda *_: sys.exit(4))", "saved", 4),
        ("", "signal.signal(SIGTERM, dying)", "saved mine saved", -signal.SIGTERM),
        ("", "signal.signal(SIGTERM, signal.signal(SIGTERM, chaining))", "saved", -signal.SIGTERM),
        ("signal.signal(SIGTERM, SIG_IGN)", "pass", "on", 0),
        ("", STUCK, "saved", -signal.SIGTERM),
        ("", FORKING, "-15 saved", -signal.SIGTERM),
        (LOADER, "pass", "saved", -signal.SIGTERM),
        (LOADER, "previous = signal.signal(SIGTERM, chaining)", "saved worker mine on", 0),
    ],
    ids=[
        "none",
        "later",
        "earlier",
        "_exit",
        "exit",
        "re-raised",
        "restored",
        "ignored",
        "stuck",
        "child",
        "worker",
        "worker later",
    ],
)
def test_sigterm_does_what_the_script_arranged(before, inside, said, status):
    result = python("-c", RELAYED.format(before=before, inside=inside), status=status)
    assert (result.stdout.strip(), result.stderr) == (said, "")
