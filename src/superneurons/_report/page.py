"""Renders a report as HTML that loads nothing and runs no script, for a page or for a notebook."""

from collections.abc import Sequence
from importlib import resources
from itertools import pairwise
from typing import NamedTuple

from superneurons._base.sizes import format_size
from superneurons._base.text import printable
from superneurons._report import tables
from superneurons._report.findings import Prediction, Sample, Totals

_WIDTH, _HEIGHT = 420, 200
_MAX_ROWS = 200
_MAX_FRAGMENT_ROWS = 12
_KINDS = {
    "resting": "weights, optimizer, interpreter",
    "gradient": "new gradients",
    "saved": "saved for backward",
    "working": "temporaries, workspace",
}


class _Chart(NamedTuple):
    title: str
    areas: list[tuple[str, str]]
    """Each kind of memory is paired with the outline of its band."""
    seconds: float


def _chart(title: str, samples: Sequence[Sample], top_bytes: float) -> _Chart:
    seconds = max((sample.seconds for sample in samples), default=0) or 1
    # Memory stays as it is while an op runs, so each sample is a level that lasts until the next.
    edges = [sample.seconds / seconds * _WIDTH for sample in samples[1:]]
    spans = list(pairwise([0, *edges, _WIDTH])) if samples else []
    levels = [0] * len(samples)
    below, areas = [f"0,{_HEIGHT}", f"{_WIDTH},{_HEIGHT}"], []
    for kind in _KINDS:
        levels = [level + getattr(each, f"{kind}_bytes") for level, each in zip(levels, samples, strict=True)]
        above = [
            f"{x:.1f},{(1 - level / top_bytes) * _HEIGHT:.1f}"
            for span, level in zip(spans, levels, strict=True)
            for x in span
        ]
        areas.append((kind, " ".join([*above, *reversed(below)])))
        below = above
    return _Chart(title, areas, seconds)


def _ticks(size_bytes: int) -> range:
    """Returns round sizes for an axis, from zero to just above this one."""
    unit = 1 << max(size_bytes.bit_length() - 3, 0)
    unit *= 2 if size_bytes // unit > 5 else 1
    return range(0, size_bytes + unit + 1, unit)


def _times(totals: Totals) -> dict[str, float]:
    """Divides up the time of the later steps or, if there is no estimate, that of the whole run."""
    if cost := totals._cost:
        return {"what plain PyTorch does too": 1, **cost.parts()}
    lost = {"replaying": totals.recompute_seconds, "waiting for copies": totals.waiting_seconds}
    return {"computing, and the rest of the loop": max(totals.seconds - sum(lost.values()), 0), **lost}


def render(totals: Totals, prediction: Prediction | None, *, is_page: bool = True) -> str:
    """Returns a whole page, or else one element whose styles apply to nothing outside it."""
    import jinja2

    curves = (
        {"Without a budget": prediction.without_budget, "With the budget": prediction.with_budget}
        if prediction
        else {}
    )
    peak_bytes = (
        max((sample.total_bytes for samples in curves.values() for sample in samples), default=0) or 1
    )
    # A budget far above the peak is left off the chart, which it would flatten.
    shows_budget = totals.budget_bytes <= peak_bytes * 3 // 2
    ticks = _ticks(max(peak_bytes, totals.budget_bytes) if shows_budget else peak_bytes)
    top_bytes = ticks[-1]
    times = _times(totals)

    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    environment.filters["size"] = format_size
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    max_rows = _MAX_ROWS if is_page else _MAX_FRAGMENT_ROWS
    return template.render(
        is_page=is_page,
        totals=totals,
        summary=tables.summary(totals),
        rows=totals._rows[:max_rows],
        omitted=max(len(totals._rows) - max_rows, 0),
        charts=[_chart(title, samples, top_bytes) for title, samples in curves.items()],
        kinds=_KINDS,
        width=_WIDTH,
        height=_HEIGHT,
        ticks=ticks,
        top_bytes=top_bytes,
        floor=prediction and tables.describe_floor(prediction),
        forecasts=prediction and tables.forecast_cells(prediction),
        times=times,
        whole_time=sum(times.values()) or 1,
    )
