"""A run's work in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

from collections import Counter

from ...encoding import to_json
from ...runs.run import Run
from .profile import Profile
from .timeline import SUMMED, Span, timeline


def _complete(span: Span, pid: int) -> dict[str, object]:
    work = span.work
    details = {
        "function": work.function.name,
        "source": work.function.source,
        "key": work.key,
        "outcome": work.event.get("outcome"),
        "test": work.event.get("test"),
        "count": work.event.get("count"),
    }
    return {
        "ph": "X",
        "name": f"{span.phase} {work.function.name}",
        "cat": span.phase,
        "ts": span.start_us,
        "dur": span.length_us,
        "pid": pid,
        "tid": span.thread,
        "args": {name: value for name, value in details.items() if value},
    }


def _label(kind: str, name: str, pid: int) -> dict[str, object]:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": SUMMED, "args": {"name": name}}


def chrome_trace(profile: Profile, run: Run) -> bytes:
    pids = Counter(process.pid for process in profile.processes)
    lanes, events = timeline(profile, run), []
    for process in profile.processes:
        # Processes in containers, or on other machines, can have the same pid.
        pid = process.pid if max(pids.values()) == 1 else process.index
        events.append(_label("process", process.program + (f", rank {process.rank}" if process.rank else ""), pid))
        events += [_label("thread", "repeats, summed", pid)] * any(s.thread == SUMMED for s in lanes[process.index])
        events += [_complete(span, pid) for span in lanes[process.index]]
    return to_json({"traceEvents": events, "displayTimeUnit": "ms"})
