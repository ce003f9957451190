"""A paged range has its own bytes at every moment, also when the kernel won't move pages into it."""

import shutil
import subprocess

import pytest
from commands import ROOT
from harness import needs_paging

NATIVE = ROOT / "src/superneurons/_backends/cpu/native"


@needs_paging
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_range_never_reads_as_zeros(tmp_path):
    sources = [NATIVE / f"{part}.c" for part in ("blocks", "paging", "guard")]
    options = ["-D_GNU_SOURCE", "-O1", "-Wall", "-Werror", f"-I{NATIVE}", "-Wl,--wrap=mmap,--wrap=mremap"]
    program = tmp_path / "refuse_mremap"
    subprocess.run(
        ["cc", *options, *sources, ROOT / "tests/native/refuse_mremap.c", "-o", program], check=True
    )
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
