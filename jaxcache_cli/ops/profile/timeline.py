"""When each step of a run's work took place, for the page and the trace."""

from __future__ import annotations

from typing import NamedTuple

from ...explainer.profile.timed import Timed, grouped
from ...runs.events import PHASES, Phase
from ...runs.run import Run
from .profile import Profile

SUMMED = 0
"""The thread of work that stands for many repeats, and so has no one place in time."""


class Span(NamedTuple):
    work: Timed
    phase: Phase
    thread: int
    start_us: int
    """Since the run began."""
    length_us: int


def _spans(work: list[Timed], origin: float) -> list[Span]:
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
    """By the index of the process. Each list is in order of time."""
    origin = min(process.start["time"] for process in run.processes)
    return {index: _spans(work, origin) for index, work in grouped(profile.work, lambda each: each.process).items()}
