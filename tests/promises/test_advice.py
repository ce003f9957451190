"""Following an error's last line once is enough, and a job that can't fit is told so early."""

import re
import sys
import warnings
from dataclasses import dataclass, field, replace

import pytest
import torch
from fresh import MIB, held_bytes, in_fresh_process
from gpu_budgets import block, start_afresh
from harness import BOTH, needs_cuda, needs_paging
from torch import nn

import superneurons
from superneurons._base.sizes import parse_size

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@dataclass(frozen=True)
class Job:
    device: str
    spare_mib: int
    options: dict = field(default_factory=dict)
    width: int = 1024
    """Each layer's weight has 4 MiB."""
    depth: int = 8
    rows: int = 8
    building: str = "on the device"
    is_frozen: bool = False


@dataclass
class Ending:
    stage: str = "entering"
    message: str = ""
    warnings: list = field(default_factory=list)
    were_weights_changed: bool = False


def _model(job):
    device = {"on the device": job.device, "from meta": "meta", "from the host": "cpu"}[job.building]
    layers = (nn.Linear(job.width, job.width, bias=False, device=device) for _ in range(job.depth))
    model = nn.Sequential(*(nn.Sequential(layer, nn.ReLU()) for layer in layers))
    model = model.to_empty(device=job.device) if device == "meta" else model.to(job.device)
    for weight in model.parameters() if device == "meta" else ():
        nn.init.constant_(weight, 1 / job.width)
    return model.requires_grad_(not job.is_frozen).append(nn.Linear(job.width, 4, device=job.device))


def _train(job):
    held = start_afresh() if job.device == "cuda" else held_bytes()
    options, ending = {"size": held + job.spare_mib * MIB, **job.options}, Ending()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            with superneurons.budget(device=job.device, **options):
                _steps(job, ending)
        except superneurons.BudgetError as error:
            ending.message = str(error)
    ending.warnings = [str(each.message) for each in warned if "This job" in str(each.message)]
    return ending


def _steps(job, ending):
    ending.stage = "loading"
    model = _model(job)
    optimizer = torch.optim.Adam(each for each in model.parameters() if each.requires_grad)
    for _ in range(3):
        ending.stage = "forward"
        loss = model(torch.ones(job.rows, job.width, device=job.device)).sum()
        ending.stage = "backward"
        loss.backward()
        ending.stage = "update"
        try:
            optimizer.step()
        finally:
            ending.were_weights_changed = bool(optimizer.state)
        optimizer.zero_grad()
    ending.stage = "done"


def train(job):
    return _train(job) if job.device == "cuda" else in_fresh_process(_train, job)


def following(job, message, words="Raise"):
    """Applies the sentence of the last line that has these words."""
    sentence = next(each for each in message.splitlines()[-1].split(". ") if words in each)
    changes = re.findall(r"(budget|\w+_limit) to (?:at least )?([\d.]+ \w+)", sentence)
    sizes = {name.replace("budget", "size"): parse_size(size, name, int) for name, size in changes}
    return replace(job, options=job.options | sizes), [name for name, _ in changes]


def on_cpu(name, stage, limit, spare_mib, options, words="Raise", **shape):
    job = Job("cpu", spare_mib, options, **shape)
    return pytest.param(job, stage, limit, words, id=f"cpu, {name}", marks=needs_paging)


def on_gpu(name, stage, limit, spare_mib, options, words="Raise", **shape):
    job = Job("cuda", spare_mib, {"host_limit": 8 * MIB, "disk_limit": 8 * MIB} | options, **shape)
    return pytest.param(job, stage, limit, words, id=f"gpu, {name}", marks=needs_cuda)


SMALL_DISK, NO_PAGING = {"disk_limit": 8 * MIB}, {"techniques": BOTH}
NO_REPLAY = {"techniques": ["offload", "page"]}
FROM_META = {"building": "from meta", "depth": 14}
TALL = {"width": 32, "rows": 32768, "depth": 20}
SHORTAGES = [
    on_cpu("frozen", "loading", "disk_limit", 40, SMALL_DISK, **FROM_META, is_frozen=True),
    on_cpu("unknown size", "loading", "disk_limit", 24, SMALL_DISK, "to be safe", depth=10),
    on_cpu("activations", "forward", "disk_limit", 70, SMALL_DISK | NO_REPLAY, **TALL),
    on_cpu("gradients", "backward", "budget", 60, NO_PAGING),
    on_cpu("moments", "update", "disk_limit", 95, SMALL_DISK),
    on_cpu("no disk", "update", "disk_limit", 95, {"disk_limit": 0}),
    on_gpu("frozen", "loading", "host_limit", 30, {}, building="from the host", depth=14, is_frozen=True),
    on_gpu("trained", "loading", "host_limit", 30, {}, "with Adam", **FROM_META),
    on_gpu("activations", "forward", "host_limit", 50, NO_REPLAY, **TALL),
    on_gpu("gradients", "backward", "disk_limit", 40, {}, "disk_limit"),
    on_gpu("moments", "update", "budget", 90, NO_PAGING),
    on_gpu("large op", "forward", "budget", 30, {"host_limit": 256 * MIB}, width=32, rows=200_000, depth=2),
]


@pytest.mark.parametrize(("job", "stage", "limit", "words"), SHORTAGES)
def test_following_the_advice_once_is_enough(job, stage, limit, words):
    first = train(job)
    assert first.stage == stage, first.message
    advised, names = following(job, first.message, words)
    assert limit in names, first.message
    if stage in ("loading", "update"):
        assert "smaller batch" not in first.message
    is_size_known = stage in ("backward", "update") or job.building != "on the device"
    assert ("at least" in first.message) != is_size_known, first.message
    second = train(advised)
    assert second.stage == "done", f"{first.message}\n\n{second.message}"


@needs_cuda
def test_state_that_fits_nowhere_is_warned_of_in_forward_and_refused_before_the_update():
    ending = train(Job("cuda", 40, {"host_limit": 16 * MIB, "disk_limit": 100 * MIB}, depth=16))
    (warning,) = ending.warnings
    for text in (warning, ending.message):
        assert "64 MiB of weights, 64 MiB of gradients and 128 MiB of optimizer state" in text
        assert "16 MiB in host_limit and 100 MiB in disk_limit" in text
    assert (ending.stage, ending.were_weights_changed) == ("update", False)


@needs_cuda
@pytest.mark.filterwarnings("ignore:At this pace")
@pytest.mark.parametrize(
    ("host_mib", "is_changed", "is_noted"), [(256, True, False), (16, False, False), (16, True, True)]
)
def test_wear_is_noted_only_if_steps_write_a_gpus_state_to_disk(host_mib, is_changed, is_noted, monkeypatch):
    monkeypatch.setattr("superneurons._engine.remarks._TELLING_BYTES", 40 * MIB)
    monkeypatch.setattr("superneurons._engine.remarks._ENDURANCE_BYTES", 1e9)
    with superneurons.budget(start_afresh() + 24 * MIB, host_limit=host_mib * MIB) as run:
        weights = [block(4) for _ in range(24)]
        for _ in range(3):
            torch.ones(1, device="cuda", requires_grad=True).sum().backward()
            for weight in weights:
                weight.neg_() if is_changed else weight.sum()
        del weights, weight
    assert run.report().page_written_bytes > 56 * MIB
    assert any("writes a day" in note for note in run.report().notes) == is_noted
    monkeypatch.setattr("superneurons._engine.remarks._ENDURANCE_BYTES", 1e20)
    assert not any("writes a day" in note for note in run.report().notes)
