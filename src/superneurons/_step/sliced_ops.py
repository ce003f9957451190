"""Runs a chain of sliced ops, and writes it down as the one op that a plan sees."""

from dataclasses import replace

from torch import UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.places import current_place
from superneurons._memory.memory import Memory
from superneurons._memory.paging import pages
from superneurons._step.steps import Steps
from superneurons._tiers.tiers import Tiers
from superneurons._variants.tiling.calls import SlicedCall
from superneurons._variants.tiling.jobs import OutputFor, SlicedJob
from superneurons._variants.tiling.staging import SourceStaging
from superneurons._variants.tiling.survey import Slicing


def run_slices(
    memory: Memory,
    steps: Steps,
    staging: SourceStaging | None,
    recipe: SlicedCall,
    slicing: Slicing,
    output_for: OutputFor,
    may_be_away: bool,
) -> None:
    tracker, device = memory.store.tracker, memory.device
    job = SlicedJob(
        device, memory.store, memory.pager, memory.runner, staging, recipe, slicing, output_for, may_be_away
    )
    ours = [storage for storage in job.reads if storage.device == device.torch_device]
    with private.not_intercepting(), memory.lock:
        steps.collect()
        read = {storage: tracker.find(storage) or tracker.adopt(storage) for storage in ours}
        made = []
        for storage in job.writes:
            made.append(memory.writes.prepare(read[storage], storage, job.name))
            if recording := steps.recording:
                recording.add_overwrite(read[storage], made[-1])
        if memory.pager.is_active:
            steps.on_use([page for storage in ours if (page := pages.find(storage))])
        cost = replace(job.cost, seconds=_likely_seconds(slicing, memory.tiers, ours))

    filled = device.measure(cost, job.run, (), {}, is_timed=True) if steps.recording else job.run()
    # A device would count the memory of all the slices together.
    cost.output_bytes, cost.peak_bytes = job.cost.output_bytes, job.cost.peak_bytes

    place = current_place()
    with memory.lock:
        for storage in filled:
            if storage.device == device.torch_device:
                made.append(version := tracker.adopt(storage))
                version.op_name, version.module = job.name, place.module
        if recording := steps.recording:
            recording.place = place if place.module else recording.place
            recording.add_op(job.name, list(read.values()), made, cost, False)


def _likely_seconds(slicing: Slicing, tiers: Tiers, sources: list[UntypedStorage]) -> float:
    """Guesses a job's time, in case it can't be timed. Its large tensors go to the first tier with room."""
    if not (link := tiers.next_link(sum(map(UntypedStorage.nbytes, sources)))):
        return slicing.seconds
    slowest_share = tiers.members[-1].link().write_bytes_per_second / link.write_bytes_per_second
    return slicing.seconds - slicing.transfer_seconds * max(1 - slowest_share, 0)
