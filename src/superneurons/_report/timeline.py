"""Renders a step in the Trace Event format, which Perfetto opens."""

from typing import Any

from superneurons._base.sizes import MIB
from superneurons._report.findings import Prediction

TITLE = "one step, simulated from measured ops"
_TRACKS = {"op": 1, "replay": 1, "write": 2, "read": 3}
_TRACK_NAMES = {1: "compute", 2: "copies out", 3: "copies in"}


def trace_events(prediction: Prediction | None) -> dict[str, Any]:
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": TITLE}},
        *(
            {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}
            for track, name in _TRACK_NAMES.items()
        ),
    ]
    for event in prediction.events if prediction else ():
        # Rounding both ends keeps neighbours from overlapping, which Perfetto rejects.
        start, end = round(event.start_seconds * 1e6), round((event.start_seconds + event.seconds) * 1e6)
        name = event.name if event.kind == "op" else f"{event.kind} {event.name}"
        details = {"cat": event.kind, "tid": _TRACKS.get(event.kind, 1), "args": {"module": event.where}}
        events.append({"ph": "X", "name": name, "ts": start, "dur": end - start, **details})
    for sample in prediction.with_budget if prediction else ():
        memory = {"MiB": sample.total_bytes / MIB}
        events.append({"ph": "C", "name": "memory", "ts": round(sample.seconds * 1e6), "args": memory})
    return {"traceEvents": [{"pid": 1, **event} for event in events], "displayTimeUnit": "ms"}
