"""Gathers what an engine knows into a report."""

from collections import defaultdict

from superneurons._base.tally import Tally
from superneurons._engine.engine import Engine
from superneurons._engine.remarks import remarks
from superneurons._plan.step import Step
from superneurons._report.prediction import StepFacts
from superneurons._report.report import Report
from superneurons._report.rows import fold, make_rows, pattern_of


def make_report(engine: Engine, budget_bytes: int, problems: list[str]) -> Report:
    device, tally, facts = engine.device, engine.tally, _facts(engine, budget_bytes)
    failures = [f"Some tensors couldn't leave memory. {each}" for each in engine.tiers.past_failures.values()]
    was_short, fixed_bytes = engine.memory.reclaimer.unplanned.has_evicted, engine.memory.pager.fixed_bytes()
    ours = *remarks(tally, was_short=was_short, fixed_bytes=fixed_bytes), engine.wear.note()
    # The earlier steps include loading, recording and planning.
    slowdown = engine.step_meter.slowdown(max(tally.steps // 2, 1))._asdict() if tally.steps else {}
    return Report(
        budget_bytes=budget_bytes,
        peak_bytes=tally.peak_bytes,
        offloaded_bytes=tally.offloaded_bytes.total(),
        recomputed_bytes=tally.rebuilt_bytes.total(),
        recomputed_ops=tally.replayed_ops,
        packed_bytes=tally.packed_bytes.total(),
        encoded_bytes=tally.encoded_bytes.total(),
        encoding_saved_bytes=tally.encoding_saved_bytes,
        largest_error=tally.largest_error,
        sliced_ops=tally.sliced_ops,
        page_written_bytes=tally.page_written_bytes,
        page_read_bytes=tally.page_read_bytes,
        steps=tally.steps,
        planned_steps=tally.planned_steps,
        device=str(device.torch_device),
        allocator=device.allocator_name,
        seconds=tally.seconds,
        recompute_seconds=tally.replay_seconds,
        waiting_seconds=tally.waiting_seconds,
        **slowdown,
        substitutions=_substitutions(tally),
        notes=tuple(filter(None, (*problems, *failures, *device.notes, device.out_of_reach, *ours))),
        _tiers=tuple(tier.describe() for tier in engine.tiers.members if tier in engine.tiers.used),
        _rows=make_rows(tally, facts),
        _unbudgeted_peak_bytes=facts.held_bytes + facts.step.peak_bytes
        if facts and not tally.sliced_ops
        else 0,
        _basis=facts,
    )


def _facts(engine: Engine, budget_bytes: int) -> StepFacts | None:
    """Gathers what a prediction needs about the largest step so far, if there has been one."""
    if (kind := engine.steps.known.largest()) is None:
        return None
    known, pager, recording = engine.steps.known, engine.memory.pager, engine.steps.recording
    # An update is learned when the next step begins, which a report mustn't have to wait for.
    is_first = recording and recording.is_update and not (known.update and known.update.updating_ops)
    update = recording if is_first else None
    traced = known.trace(kind, update)
    held_bytes = kind.held_bytes + (update.state_made_bytes() if update else 0)
    if pager.is_enabled and kind.unpageable_bytes is None:
        kind.unpageable_bytes = min(pager.unpageable_bytes(), held_bytes)
    followed = kind.followed if kind.followed and kind.followed.scale == 1 and not update else None
    return StepFacts(
        Step(traced.trace),
        traced.places,
        traced.origins,
        known.means(),
        (followed.plan, followed.room_bytes) if followed else None,
        budget_bytes,
        held_bytes,
        kind.unpageable_bytes,
        *engine.device.margin(),
        engine.tiling.sure_ops(),
    )


def _substitutions(tally: Tally) -> tuple[str, ...]:
    """Describes the ops that `exact=False` changed, with identical layers folded into one line."""
    groups: dict[tuple[object, ...], dict[str, int]] = defaultdict(dict)
    for (module, *rest), count in tally.substitutions.items():
        groups[pattern_of(module), *rest][module] = count
    return tuple(
        f"{fold(counts) or '(no module)'}: {op} of {shape} ran with {algorithm}, {sum(counts.values())}×"
        for (_, op, shape, algorithm), counts in groups.items()
    )
