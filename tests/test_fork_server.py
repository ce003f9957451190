"""A forked process is as large as a new one, and has a peak of its own."""

import re
import sys

import pytest
from commands import ROOT, Preloaded, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
MIB = 1 << 20


def peak_bytes(run, script):
    return int(re.search(r"kernel peak (\d+)", run(ROOT / "tests/with_peak.py", script).stdout)[1])


def test_each_peak_is_that_of_a_new_process(tmp_path):
    with Preloaded("numpy") as server:
        for size_bytes in (200 * MIB, 50 * MIB):
            (script := tmp_path / "fill.py").write_text(f"import numpy\nb'1' * {size_bytes}")
            assert peak_bytes(server.python, script) == pytest.approx(peak_bytes(python, script), abs=5 * MIB)
