"""`superneurons fit` lets a script's threads finish their files before it ends the script."""

import os
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import sleep

import psutil
import pytest
from harness import needs_pool

from superneurons._base.sizes import GIB
from superneurons._cli.fit import unfinished
from superneurons._cli.fit.launcher import Launcher
from superneurons._cli.fit.records import Success, TooSmall
from superneurons._cli.main import _parser

SCRIPT = """
import concurrent.futures, os, sys, threading, time, torch
from superneurons._cli.fit import unfinished

def write(name):
    with open(name, "w") as file:
        file.write("begun")
        # The trial's last words are the cue, so that it can't finish by luck.
        while not any(os.path.exists(cue) for cue in ("trial.pickle", "stop")):
            time.sleep(0.05)
        time.sleep(0.3)
        file.write(" and finished")

pool = concurrent.futures.ThreadPoolExecutor(1)
for name in ("running", "queued"):
    pool.submit(write, name)
threading.Thread(target=write, args=("plain",)).start()
weight = torch.ones(8, requires_grad=True)
try:
    while True:
        {step}
        weight.exp().sin().sum().backward()
finally:
    open("finally", "w").close()
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def launcher(step):
        Path("train.py").write_text(SCRIPT.format(step=step))
        arguments = _parser().parse_args(["fit", "--device=cpu", "--techniques=recompute", "train.py"])
        return Launcher(arguments, tmp_path)

    yield launcher
    assert [Path(name).read_text() for name in ("running", "queued", "plain")] == ["begun and finished"] * 3
    assert not Path("finally").exists()


def test_the_first_run_waits_for_threads_and_for_queued_work(launch, capsys):
    assert isinstance(launch("pass").survey(), Success)
    assert "still running" not in capsys.readouterr().err


@needs_pool
def test_a_check_that_runs_short_waits_too_and_names_what_never_finishes(launch, capsys):
    step = (
        "unfinished.TIMEOUT_SECONDS = 3;"
        "threading.Thread(target=time.sleep, args=(600,), name='stuck').start();"
        "torch.ones(1 << 30)"
    )
    assert isinstance(launch(step).check(GIB), TooSmall)
    assert capsys.readouterr().err.count("still running: thread 'stuck'.") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_a_check_that_is_interrupted_waits_too(launch):
    launcher, earlier = launch(f"os.kill({os.getpid()}, {int(signal.SIGINT)}); time.sleep(600)"), children()
    with pytest.raises(KeyboardInterrupt):
        launcher.check(64 * GIB)
    assert children() <= earlier


def children():
    return set(psutil.Process().children())


def test_idle_executors_and_daemons_are_not_waited_for():
    others, release = set(threading.enumerate()), threading.Event()
    threading.Thread(target=release.wait, daemon=True).start()
    context = get_context("spawn")
    with ThreadPoolExecutor(2) as threads, ProcessPoolExecutor(1, context) as processes:
        jobs = [pool.submit(sleep, 0.2) for pool in (threads, processes)]
        (process := context.Process(target=sleep, args=(0.5,))).start()
        assert unfinished.wait_for_unfinished(others) == []
        assert all(job.done() for job in jobs)
        assert process.exitcode == 0
    release.set()
