"""Errors name the way out that fits their cause, and other libraries understand them."""

import errno
import os
import pickle
import tempfile

import pytest
import torch
from harness import OFFLOAD, squeezed_run

import superneurons
from superneurons import BudgetError, SpillError
from superneurons._run import monitor_of


def failing_with(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(
    ("code", "way_out"),
    [
        (errno.ENOSPC, "Free some space"),
        (errno.EDQUOT, "your disk quota"),
        (errno.EFBIG, "ulimit -f"),
        (errno.EMFILE, "ulimit -n"),
        (errno.ENFILE, "fs.file-max"),
        (errno.ENOENT, "a folder that exists"),
        (errno.EIO, "may be failing"),
    ],
)
@pytest.mark.parametrize("moment", ["checking", "creating", "writing"])
def test_each_cause_has_its_own_way_out(code, way_out, moment, monkeypatch, tmp_path):
    (tier,) = monitor_of(squeezed_run("cpu", OFFLOAD)).tiers
    monkeypatch.setattr(
        *((os, "pwrite") if moment == "writing" else (tempfile, "TemporaryFile")), failing_with(code)
    )

    def attempt():
        if moment == "checking":
            superneurons.budget(device="cpu", spill_dir=tmp_path)
        tier.store(torch.UntypedStorage(4096)).written.wait()

    with pytest.raises(SpillError, match=way_out) as caught:
        attempt()
    assert ("Free some space" in str(caught.value)) == (code == errno.ENOSPC)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.errno, str(copy)) == (SpillError, code, str(caught.value))


def test_no_folder_is_blamed_for_a_lack_of_descriptors(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", failing_with(errno.EMFILE))
    with pytest.raises(SpillError, match="ulimit -n"):
        superneurons.budget(device="cpu")


def test_a_budget_error_survives_pickling():
    error = BudgetError("This step needs more.", 1, 2)
    copy = pickle.loads(pickle.dumps(error))
    assert str(error).startswith("This step needs more.\n")
    assert (str(copy), copy.budget_bytes, copy.needed_bytes) == (str(error), 1, 2)
