"""Checks a GPU from a bare checkout, with no network: measures it, and runs the tests and the benchmarks.

It installs nothing, does what matters most first, writes its results as it goes, and stops in time.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import psutil

import model_gpu
from benchmarks import gpu

ROOT = Path(__file__).parent
NEEDED = (
    "torch",
    "numpy",
    "jinja2",
    "xxhash",
    "pytest",
    "scipy",
    "transformers",
    "peft",
    "setuptools",
)
FIRST_TESTS = (
    "real_card",
    "cuda_libraries",
    "cuda_pool",
    "cuda_arena",
    "cuda_plain_path",
    "cuda_refusals",
    "cuda_copies",
)
FIRST_TESTS += ("attention", "cuda_ops", "operator_sweep", "hard_cases", "random_programs")
TESTS_SHARE = 0.55
"""Of the time. What the tests leave goes to the benchmarks."""
MAX_TEST_PROCESSES = 14
REPORTING_SECONDS = 15
"""Pytest gets so long to print its failures once it has been interrupted."""
HEATS = [
    *((loop, ["ours"]) for loop in (*gpu.BESIDE_PEERS[:2], "llama-8b-lora-paged", *gpu.BESIDE_PEERS[:1:-1])),
    *((loop, ["ours-recompute", "plain", "ours-ample"]) for loop in gpu.BESIDE_PEERS),
    *((loop, ["ours"]) for loop in (*gpu.SHARES, *gpu.LARGER_THAN_THE_CARD)),
    *((loop, ["save_on_cpu"]) for loop in gpu.BESIDE_PEERS),
]
"""Each is a loop and its contenders, in order of importance."""
BUILD_CORE = "from superneurons._core.build import load_native; load_native()"
SAY_ALLOCATOR = """
import sys, superneurons
report = superneurons.budget(device="cuda:0").report()
print(f"Allocator: {report.allocator}.", *report.notes)
sys.exit(report.allocator != "native pool" or any("core is off" in note for note in report.notes))
"""


def test_files() -> list[Path]:
    """The full-size loops are left to the benchmarks, which run them one at a time."""
    files = {path.stem.removeprefix("test_"): path for path in sorted(ROOT.glob("tests/**/test_*.py"))}
    del files["cuda_loops"]
    return [*map(files.pop, FIRST_TESTS), *files.values()]


def build() -> None:
    """Builds the pool in place and the core in its cache, without touching the card."""
    subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=ROOT, check=False)
    subprocess.run([sys.executable, "-c", BUILD_CORE], check=False)


def passes_self_test(on_model: bool) -> bool:
    """Returns whether the pool and the core run. Their tests would skip otherwise."""
    environment = model_gpu.environment(computing=True) if on_model else None
    return subprocess.run([sys.executable, "-c", SAY_ALLOCATOR], env=environment, check=False).returncode == 0


def measure_constants(on_model: bool, file: Path) -> None:
    environment = model_gpu.environment(computing=False) if on_model else None
    with file.open("w") as output:
        command = [sys.executable, "-m", "benchmarks.gpu_constants"]
        subprocess.run(command, cwd=ROOT, env=environment, stdout=output, check=False)
    print(f"The card's constants are in {file}.", flush=True)


def unfinished_files(log_lines: list[str], environment: dict[str, str]) -> list[str]:
    """Names the files that have a test with no outcome in the log."""
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "cuda", *test_files()]
    listing = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    ended = "\n".join(line for line in log_lines if re.search("PASSED|FAILED|SKIPPED|ERROR|XFAIL", line))
    tests = (line for line in listing.stdout.splitlines() if "::" in line and line not in ended)
    return sorted({Path(test.partition("::")[0]).name for test in tests})


def run_tests(on_model: bool, log: Path, seconds: float) -> bool:
    command = [sys.executable, "-m", "pytest", "-v", "-m", "cuda", "--require-cuda", "--tb=short"]
    command += ["-rfEs", "--durations=20"]
    if find_spec("xdist"):
        command += ["-n", str(min(os.cpu_count() or 1, MAX_TEST_PROCESSES)), "--dist", "worksteal"]
    environment = model_gpu.environment(computing=True) if on_model else dict(os.environ)
    environment["OMP_WAIT_POLICY"] = "passive"  # The test processes share the cores.
    with log.open("w") as output:
        tests = psutil.Popen(
            [*command, *test_files()], cwd=ROOT, env=environment, stdout=output, stderr=output
        )
        is_late = bool(psutil.wait_procs([tests], seconds)[1])
        if is_late:
            processes = [*tests.children(recursive=True), tests]
            tests.send_signal(signal.SIGINT)
            psutil.wait_procs([tests], REPORTING_SECONDS)
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    lines = log.read_text().splitlines()
    print(*(line for line in lines if re.search(r"(FAILED|ERROR) tests/", line)), sep="\n")
    if is_late:
        print(f"Out of time, so these are unfinished: {', '.join(unfinished_files(lines, environment))}.")
    print(f"Tests: {lines[-1]}. See {log}.", flush=True)
    return tests.wait() == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=gpu.RESULTS, help="the folder for the results")
    parser.add_argument("--minutes", type=float, default=8.5)
    parser.add_argument("--on-model", action="store_true", help="use the model GPU")
    arguments = parser.parse_args()
    if missing := [name for name in NEEDED if not find_spec(name)]:
        sys.exit(f"Install these first: {', '.join(missing)}.")
    if arguments.on_model and (reason := model_gpu.why_unavailable()):
        sys.exit(f"The model GPU can't run here: {reason}.")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Or a background job's tests would ignore it.
    deadline = time.monotonic() + 60 * arguments.minutes
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.getenv("PYTHONPATH")]))
    arguments.out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as beside_the_compiler:
        beside_the_compiler.submit(
            measure_constants, arguments.on_model, arguments.out / "gpu-constants.json"
        )
        build()
    has_pool = passes_self_test(arguments.on_model)
    trials = gpu.Trials(arguments.on_model, deadline, started_ahead=min((os.cpu_count() or 1) // 8, 2))
    trials.start_ahead()
    passed = run_tests(
        arguments.on_model, arguments.out / "gpu-tests.txt", 60 * arguments.minutes * TESTS_SHARE
    )
    held = gpu.compare(HEATS, 1, trials, arguments.out)
    sys.exit(not (has_pool and passed and held))


if __name__ == "__main__":
    main()
