"""What a run did and what it cost."""

from dataclasses import dataclass, field

from superneurons._reporting.tally import Tally
from superneurons._reporting.text import printable
from superneurons._sizes import format_size

_MAX_ROWS = 12


@dataclass(frozen=True, slots=True)
class _Row:
    op: str
    action: str
    size_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Report:
    """Totals over every time that the run was entered. Print it for a table."""

    budget_bytes: int
    peak_bytes: int
    offloaded_bytes: int
    recomputed_bytes: int
    recomputed_ops: int
    steps: int
    planned_steps: int
    device: str
    allocator: str
    seconds: float
    recompute_seconds: float
    waiting_seconds: float
    notes: tuple[str, ...]
    _tiers: tuple[str, ...] = field(compare=False)
    _rows: tuple[_Row, ...] = field(compare=False)

    def __repr__(self) -> str:
        return "\n".join(map(printable, [*self._summary(), *self._table(), *self.notes]))

    def _summary(self) -> list[str]:
        def share(seconds: float) -> str:
            return f"{seconds / self.seconds if self.seconds else 0:.0%}"

        lines = {
            "peak": f"{format_size(self.peak_bytes)} of a {format_size(self.budget_bytes)} budget",
            "device": f"{self.device}, {self.allocator}",
            "steps": f"{self.steps} in {self.seconds:.1f} s, {self.planned_steps} of them planned",
        }
        if self.offloaded_bytes:
            lines["offloaded"] = (
                f"{format_size(self.offloaded_bytes)} to {' and '.join(self._tiers)}; "
                f"waiting for copies took {share(self.waiting_seconds)} of the time"
            )
        if self.recomputed_ops:
            lines["recomputed"] = (
                f"{format_size(self.recomputed_bytes)} by replaying {self.recomputed_ops} ops, "
                f"which took {share(self.recompute_seconds)} of the time"
            )
        if not self._rows:
            lines["evicted"] = "nothing"
        return [f"{name:<11} {text}" for name, text in lines.items()]

    def _table(self) -> list[str]:
        if not self._rows:
            return []
        shown, rest = self._rows[:_MAX_ROWS], self._rows[_MAX_ROWS:]
        cells = [(row.op, row.action, row.size_bytes) for row in shown]
        if rest:
            cells.append((f"{len(rest)} more", "", sum(row.size_bytes for row in rest)))
        texts = [(op, action, format_size(size / max(self.steps, 1))) for op, action, size in cells]
        texts.insert(0, ("result of", "action", "per step"))
        width = max(len(op) for op, _, _ in texts)
        return ["", *(f"{op:<{width}}  {action:<9}  {size:>9}" for op, action, size in texts)]


def make_report(
    tally: Tally, budget_bytes: int, device: str, allocator: str, tiers: list[str], notes: list[str]
) -> Report:
    totals = {"offload": tally.offloaded_bytes, "recompute": tally.rebuilt_bytes}
    rows = [
        _Row(op or "inputs, compiled code", action, size_bytes)
        for action, by_op in totals.items()
        for op, size_bytes in by_op.items()
        if size_bytes
    ]
    return Report(
        budget_bytes=budget_bytes,
        peak_bytes=tally.peak_bytes,
        offloaded_bytes=tally.offloaded_bytes.total(),
        recomputed_bytes=tally.rebuilt_bytes.total(),
        recomputed_ops=tally.replayed_ops,
        steps=tally.steps,
        planned_steps=tally.planned_steps,
        device=device,
        allocator=allocator,
        seconds=tally.seconds,
        recompute_seconds=tally.replay_seconds,
        waiting_seconds=tally.waiting_seconds,
        notes=tuple(notes),
        _tiers=tuple(tiers),
        _rows=tuple(sorted(rows, key=lambda row: -row.size_bytes)),
    )
