"""Makes a report's rows: what happened to each module's tensors and why, with identical layers folded."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby
from statistics import mean

from superneurons._base.tally import Origin, Tally
from superneurons._plan.liveness import BEFORE_STEP
from superneurons._report.findings import Row
from superneurons._report.prediction import StepFacts

_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")


def fold(names: Iterable[str]) -> str:
    """Folds names that differ only in their indices into one, such as `blocks.[0-11].mlp`."""
    names = list(names)
    columns = iter(zip(*(_INDEX.findall(name) for name in names), strict=True))

    def ranges(_: object) -> str:
        numbers = sorted(set(map(int, next(columns))))
        runs = [
            [number for _, number in run]
            for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
        ]
        texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        return (
            texts[0]
            if len(numbers) == 1
            else f"[{','.join(texts if len(texts) < 5 else [texts[0], '…', texts[-1]])}]"
        )

    return _INDEX.sub(ranges, names[0])


def pattern_of(module: str) -> tuple[str, ...]:
    """Returns a module's name without its indices. Names with the same pattern can be folded."""
    return tuple(_INDEX.split(module))


def make_rows(tally: Tally, facts: StepFacts | None) -> tuple[Row, ...]:
    steps = max(tally.steps, 1)
    moved = {
        "offload": tally.offloaded_bytes,
        "recompute": tally.rebuilt_bytes,
        "pack": tally.packed_bytes,
        "encode": tally.encoded_bytes,
    }
    by_action = {
        action: Counter({origin: size_bytes // steps for origin, size_bytes in totals.items()})
        for action, totals in {**moved, "page": tally.paged_out_bytes}.items()
    }
    reasons = _Reasons(facts)
    by_action["keep"] = reasons.saved_bytes - sum((by_action[action] for action in moved), Counter())
    groups: dict[tuple[object, str, str], dict[Origin, int]] = defaultdict(dict)
    for action, sizes in by_action.items():
        for origin, size_bytes in (+sizes).items():
            groups[pattern_of(origin.module), origin.op, action][origin] = size_bytes
    rows = (
        Row(
            fold(origin.module for origin in sizes) or "(no module)",
            op or ("state" if action == "page" else "input"),
            action,
            sum(sizes.values()),
            reasons.explain(action, sizes),
        )
        for (_, op, action), sizes in groups.items()
    )
    return tuple(sorted(rows, key=lambda row: -row.step_bytes))


class _Reasons:
    """Explains an action by how long its tensors are idle, and how long they take to recompute."""

    def __init__(self, facts: StepFacts | None) -> None:
        self.saved_bytes: Counter[Origin] = Counter()
        self._idle_seconds: dict[Origin, list[float]] = defaultdict(list)
        self._replay_seconds: dict[Origin, list[float]] = defaultdict(list)
        if facts is None:
            return
        step = facts.step
        starts = step.starts_at
        for index, value in enumerate(step.trace.values):
            origin = facts.origins[index]
            if value.saved and step.lifetimes[index].born != BEFORE_STEP:
                self.saved_bytes[origin] += value.size_bytes
            if gap := step.gaps.get(index):
                self._idle_seconds[origin].append(
                    starts[min(gap.until, len(starts) - 1)] - starts[gap.after + 1]
                )
            if recipe := step.recipes.get(index):
                self._replay_seconds[origin].append(recipe.seconds)

    def explain(self, action: str, origins: Iterable[Origin]) -> str:
        idle, replay = (
            [seconds for origin in origins for seconds in table.get(origin, ())]
            for table in (self._idle_seconds, self._replay_seconds)
        )
        if action == "page":
            return "held, but idle for longest"
        if action == "pack":
            return "a mask or indices: nothing is lost"
        if action == "recompute":
            return f"{_duration(mean(replay))} to redo" if replay else "cheaper to redo than to move"
        redo = f"{_duration(mean(replay))} to redo" if replay else "can't be redone"
        if action == "encode":
            return f"rounded within the tolerance; {redo}"
        if action == "offload":
            return f"idle for {_duration(mean(idle))}; {redo}" if idle else "room was short"
        return (
            f"there was room; idle for {_duration(mean(idle))}" if idle else "in use, or held by the program"
        )


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"
