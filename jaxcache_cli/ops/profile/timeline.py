"""When each step of a run's work took place, for the page, and as a trace in Chrome's format."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ...encoding import to_json
from ...explainer.profile.work import TimedWork, grouped
from ...runs.events import PHASES, Phase
from ...runs.run import Run
from .profile import Profile

SUMMED = 0
"""The thread of work that stands for many repeats, and so has no one place in time."""


class Span(NamedTuple):
    work: TimedWork
    phase: Phase
    thread: int
    start_us: int
    """Since the run began."""
    length_us: int


def _spans(work: list[TimedWork], origin: float) -> list[Span]:
    steps = [
        (max(each.event["time"] + start - origin, 0), length, phase, each)
        for each in work
        for phase, start, length in each.event["spans"]
        if phase in PHASES
    ]
    spans, ends = [], dict[int, int]()
    for start, length, phase, each in sorted(steps, key=lambda step: step[0]):
        thread = each.event["thread"] if each.count == 1 else SUMMED
        # Rounding can make neighbours overlap, and Perfetto drops events that do.
        span = Span(each, phase, thread, max(round(start * 1e6), ends.get(thread, 0)), round(length * 1e6))
        ends[thread] = span.start_us + span.length_us
        spans.append(span)
    return spans


def timeline(profile: Profile, run: Run) -> dict[int, list[Span]]:
    """Each process's spans in order of time, by its index."""
    origin = min(process.start["time"] for process in run.processes)
    return {index: _spans(work, origin) for index, work in grouped(profile.work, lambda each: each.process).items()}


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


def _label(kind: str, name: str, pid: int, thread: int = SUMMED) -> dict[str, object]:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": thread, "args": {"name": name}}


def chrome_trace(profile: Profile, run: Run) -> bytes:
    """The timeline in Chrome's trace format, which Perfetto opens."""
    pids = Counter(process.pid for process in profile.processes)
    lanes, events = timeline(profile, run), []
    for process in profile.processes:
        # Processes in containers, or on other machines, can have the same pid.
        pid = process.pid if max(pids.values()) == 1 else process.index
        events.append(_label("process", process.name + (f", rank {process.rank}" if process.rank else ""), pid))
        events += [_label("thread", "repeats, summed", pid)] * any(s.thread == SUMMED for s in lanes[process.index])
        named = {
            span.thread: span.work.event.get("thread_name") for span in lanes[process.index] if span.thread != SUMMED
        }
        events += [_label("thread", name, pid, thread) for thread, name in named.items() if name]
        events += [_complete(span, pid) for span in lanes[process.index]]
    return to_json({"traceEvents": events, "displayTimeUnit": "ms"})
