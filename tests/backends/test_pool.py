"""The native pools' fuzzers, also under sanitizers, and PyTorch's use of the CPU's pool."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from commands import ROOT
from harness import HAS_POOL, needs_pool

import superneurons
from superneurons._core.selection import load_core

BACKENDS = ROOT / "src/superneurons/_backends"
MIB = 1 << 20


def test_the_pool_and_the_core_are_native_where_that_is_required(request):
    if not request.config.getoption("require_native"):
        pytest.skip("needs --require-native")
    assert HAS_POOL
    assert load_core()[1] == ""


needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)


@needs_compiler
@pytest.mark.parametrize(
    ("sanitizers", "arguments"),
    [
        (None, ["1500", "100", "check-peak"]),
        ("address,undefined", ["1000", "300"]),
        ("thread", ["120", "300"]),
    ],
)
def test_fuzzer(tmp_path, sanitizers, arguments):
    parts = ("pool", "blocks", "paging", "guard")
    assert fuzz("pool", parts, sanitizers, arguments, tmp_path) == [(0, "")] * 2


@needs_compiler
def test_fuzzer_of_the_gpu_pool(tmp_path):
    assert (
        fuzz("gpu_pool", ("pool", "heap"), "address,undefined", ["40000"], tmp_path, "cuda") == [(0, "")] * 2
    )


def fuzz(name, parts, sanitizers, arguments, tmp_path, device="cpu"):
    """The exit status and the complaints, for each of two seeds."""
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"] if sanitizers else []
    probe = subprocess.run(
        f"echo 'int main(){{}}' | cc {' '.join(flags)} -xc - && ./a.out",
        shell=True,
        cwd=tmp_path,
        check=False,
    )
    if probe.returncode:
        pytest.skip("this sanitizer doesn't run here")
    native = BACKENDS / device / "native"
    sources = [*(native / f"{part}.c" for part in parts), ROOT / f"tests/native/fuzz_{name}.c"]
    options = ["-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{native}"]
    if device == "cuda":
        options += ["-Wno-missing-field-initializers", "-Wno-unused-parameter"]
    subprocess.run(["cc", *options, *flags, *sources, "-o", tmp_path / "fuzz"], check=True)
    results = [
        subprocess.run([tmp_path / "fuzz", seed, *arguments], capture_output=True, text=True, check=False)
        for seed in "12"
    ]
    return [(result.returncode, result.stderr) for result in results]


@needs_pool
def test_free_ranges_are_stitched_instead_of_growing():
    from superneurons._backends.cpu import _pool
    from superneurons._backends.cpu.pooled import pool_counts

    _pool.stop()  # An earlier test's run may still have free pages.
    with superneurons.budget(device="cpu"):
        start = pool_counts()
        pieces = [torch.full((MIB,), float(number)) for number in range(16)]
        assert pool_counts().live_bytes - start.live_bytes == 64 * MIB
        del pieces[::2]
        before = pool_counts()
        whole = torch.full((8 * MIB,), -1.0)
        after = pool_counts()
    assert after.stitched_bytes - before.stitched_bytes == 32 * MIB
    assert after.faulted_bytes == before.faulted_bytes
    assert [piece.unique().item() for piece in (*pieces, whole)] == [*range(1, 16, 2), -1]
    del pieces, whole
    assert pool_counts()[:2] == (start.live_bytes, 0)


@needs_pool
def test_a_failed_read_of_the_resident_size_does_not_count_as_zero():
    from superneurons._backends.cpu.pooled import pool_counts

    with superneurons.budget(device="cpu"), open(os.devnull) as nothing:
        before_bytes = pool_counts().resident_bytes
        (statm,) = (each.fd for each in psutil.Process().open_files() if each.path.endswith("/statm"))
        intact = os.dup(statm)
        os.dup2(nothing.fileno(), statm)
        unread_bytes = pool_counts().resident_bytes
        os.dup2(intact, statm)
        os.close(intact)
    assert unread_bytes == pytest.approx(before_bytes, rel=0.1)
