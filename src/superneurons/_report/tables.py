"""Renders a report as text."""

from collections.abc import Sequence

from superneurons._base.sizes import format_size
from superneurons._base.text import printable
from superneurons._report.findings import Forecast, Prediction, Totals

_MAX_ROWS = 12
_MAX_NAME_CHARACTERS = 48


def summary(totals: Totals) -> dict[str, str]:
    def share(seconds: float) -> str:
        return f"{seconds / totals.seconds if totals.seconds else 0:.0%}"

    peak = f"{format_size(totals.peak_bytes)} of {format_size(totals.budget_bytes)}"
    if totals._unbudgeted_peak_bytes > totals.budget_bytes:
        peak += f" (about {format_size(totals._unbudgeted_peak_bytes)} without a budget)"
    lines = {
        "peak": peak,
        "device": f"{totals.device}, {totals.allocator}",
        "steps": f"{totals.steps} in {totals.seconds:.1f} s, {totals.planned_steps} of them planned",
    }
    # Without an estimate, as in an older report, the shares of the time are all that there is to tell.
    if cost := totals._cost:
        lines["cost"] = f"the last {'steps' if totals.steps > 3 else 'step'} took {cost}"
    plain_lines = len(lines)
    if totals.offloaded_bytes:
        lines["offloaded"] = f"{format_size(totals.offloaded_bytes)} to {' and '.join(totals._tiers)}"
    if totals.page_written_bytes or totals.page_read_bytes:
        lines["paged"] = (
            f"{format_size(totals.page_written_bytes)} written, {format_size(totals.page_read_bytes)} read"
        )
    if len(lines) > plain_lines and not cost:
        lines["waiting"] = f"for copies took {share(totals.waiting_seconds)} of the time"
    if totals.recomputed_ops:
        took = "" if cost else f", which took {share(totals.recompute_seconds)} of the time"
        size = format_size(totals.recomputed_bytes)
        lines["recomputed"] = f"{size} by replaying {totals.recomputed_ops} ops{took}"
    if totals.packed_bytes:
        lines["packed"] = f"{format_size(totals.packed_bytes)} of masks and indices"
    if totals.encoded_bytes:
        lines["encoded"] = (
            f"{format_size(totals.encoded_bytes)}, which saved {format_size(totals.encoding_saved_bytes)}; "
            f"no error is over {totals.largest_error:.2g} of its block's largest magnitude"
        )
    if len(lines) == plain_lines:
        lines["evicted"] = "nothing"
    if totals.sliced_ops:
        lines["sliced"] = f"{totals.sliced_ops} ops ran slice by slice, since their operands didn't fit"
    return lines


def summary_text(totals: Totals) -> str:
    lines = [f"{name:<11} {text}" for name, text in summary(totals).items()]
    return "\n".join(map(printable, [*lines, *totals.notes]))


def describe(totals: Totals) -> str:
    rows = [row for row in totals._rows if row.action != "keep"]
    cells = [
        (_shortened(row.where), row.op, format_size(row.step_bytes), row.action, row.why)
        for row in rows[:_MAX_ROWS]
    ]
    if rest := rows[_MAX_ROWS:]:
        cells.append((f"{len(rest)} more", "", format_size(sum(row.step_bytes for row in rest)), "", ""))
    parts = [summary_text(totals)]
    if cells:
        parts.append(columns([("where", "what", "per step", "action", "why"), *cells]))
    if totals.substitutions:
        parts.append("\n".join(map(printable, ["Ops that may round differently:", *totals.substitutions])))
    return "\n\n".join(parts)


def describe_floor(prediction: Prediction) -> str:
    size = format_size(prediction.floor.budget_bytes, round_up=True)
    return f"The smallest budget is about {size}. {floor_cause(prediction)}"


def floor_cause(prediction: Prediction) -> str:
    floor = prediction.floor
    place = f"{f' in {floor.where}' if floor.where else ''}{f' ({floor.source})' if floor.source else ''}"
    return f"It is set by {floor.op}{place}, which needs {format_size(floor.op_bytes)} at once."


def distinct_forecasts(prediction: Prediction) -> list[Forecast]:
    """Drops each forecast that reads like the one before: in its budget, or in its time and techniques."""
    kept: list[Forecast] = []
    for each in prediction.forecasts:
        budget, *rest = _cells(each)
        if not kept or (budget != _cells(kept[-1])[0] and rest != list(_cells(kept[-1])[1:])):
            kept.append(each)
    return kept


def forecast_cells(prediction: Prediction) -> list[tuple[str, str, str]]:
    return list(map(_cells, distinct_forecasts(prediction)))


def _cells(forecast: Forecast) -> tuple[str, str, str]:
    return (
        format_size(forecast.budget_bytes, round_up=True),
        f"{forecast.step_seconds:.3g} s",
        ", ".join(forecast.techniques) or "nothing",
    )


def describe_prediction(prediction: Prediction) -> str:
    table = columns([("budget", "forward and backward (simulated)", "by"), *forecast_cells(prediction)])
    return f"{printable(describe_floor(prediction))}\n\n{table}"


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_NAME_CHARACTERS else "…" + name[1 - _MAX_NAME_CHARACTERS :]


def columns(rows: Sequence[Sequence[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
