"""Gathers what a session knows into a report."""

from collections import defaultdict
from dataclasses import dataclass

from superneurons._reporting.findings import Prediction
from superneurons._reporting.prediction import StepFacts, predict
from superneurons._reporting.report import Report
from superneurons._reporting.rows import fold, make_rows, pattern_of
from superneurons._reporting.tally import Tally
from superneurons._runtime.session import Session


def make_report(session: Session, budget_bytes: int, notes: list[str]) -> Report:
    tally, facts = session.tally, _facts(session, budget_bytes)
    return Report(
        budget_bytes=budget_bytes,
        peak_bytes=tally.peak_bytes,
        offloaded_bytes=tally.offloaded_bytes.total(),
        recomputed_bytes=tally.rebuilt_bytes.total(),
        recomputed_ops=tally.replayed_ops,
        packed_bytes=tally.packed_bytes.total(),
        page_written_bytes=tally.page_written_bytes,
        page_read_bytes=tally.page_read_bytes,
        steps=tally.steps,
        planned_steps=tally.planned_steps,
        device=str(session.device.torch_device),
        allocator=session.device.describe_allocator(),
        seconds=tally.seconds,
        recompute_seconds=tally.replay_seconds,
        waiting_seconds=tally.waiting_seconds,
        substitutions=_substitutions(tally),
        notes=tuple(notes),
        _tiers=tuple(tier.describe() for tier in session.pool.tiers),
        _rows=make_rows(tally, facts),
        _unbudgeted_peak_bytes=facts.held_bytes + facts.step.peak_bytes if facts else 0,
        _predict=_Predictor(facts),
    )


@dataclass(frozen=True, slots=True)
class _Predictor:
    """Unlike a closure, it lets a report be pickled."""

    facts: StepFacts | None

    def __call__(self) -> Prediction | None:
        return predict(self.facts) if self.facts else None


def _facts(session: Session, budget_bytes: int) -> StepFacts | None:
    if (kind := session.playbook.largest()) is None:
        return None
    if session.pager.is_enabled and kind.unpageable_bytes is None:
        kind.unpageable_bytes = min(session.pager.unpageable_bytes(), kind.held_bytes)
    return StepFacts(
        kind.make_step(),
        [row.place for row in kind.recording.rows],
        kind.recording.origins,
        session.playbook.means(),
        kind.followed.strategy if kind.followed else None,
        budget_bytes,
        kind.held_bytes,
        kind.unpageable_bytes,
        *session.device.margin(),
    )


def _substitutions(tally: Tally) -> tuple[str, ...]:
    groups: dict[tuple[object, ...], dict[str, int]] = defaultdict(dict)
    for (module, *rest), count in tally.substitutions.items():
        groups[pattern_of(module), *rest][module] = count
    return tuple(
        f"{fold(counts) or '(no module)'}: {op} of {shape} ran with {algorithm}, {sum(counts.values())}×"
        for (_, op, shape, algorithm), counts in groups.items()
    )
