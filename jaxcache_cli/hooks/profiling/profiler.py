"""Joins JAX's timed steps into the work of one call, and gives that its line in the journal."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from types import FrameType

from ...clock import time
from ...runs.events import Phase, Work
from ...runs.membership import Membership
from ..capture.users_call import UsersCall
from ..faults import failing_open
from ..jax import state
from ..jax.tracing.frames import Frames
from ..listeners.base import Listener
from ..request import Request
from .inputs import Inputs
from .ongoing import Ongoing, Subject

_SLOW_SECONDS = 0.05
"""A step that takes this long is written at once, so that a run can be looked at while it compiles."""
_WRITTEN_IN_PARTS = 200
_REMEMBERED = 2048


@dataclass
class _Step:
    work: Ongoing
    phase: Phase
    since: float
    outer: _Step | None
    """It waits meanwhile, so that nothing is counted twice."""


class _Thread(threading.local):
    step: _Step | None = None


class Profiler(Listener):
    def __init__(self, run: Membership) -> None:
        self._run = run
        self._thread = _Thread()
        self._unfinished: dict[int, Ongoing] = {}
        """By thread. Whether a trace leads to a request shows only at the next step."""
        self._parts = itertools.count(1)
        self._remembered: dict[Hashable, Inputs] = {}
        """Each key's latest, and each function's first."""
        self._lock = threading.RLock()

    @property
    def is_running(self) -> bool:
        return self._thread.step is not None

    def start(self, phase: Phase, name: str | None, frame: FrameType) -> _Step | None:
        now, outer = time.perf_counter(), self._thread.step
        with failing_open(self._run):
            frames = Frames(frame)
            call, users = frames.call(), UsersCall(frames)
            work = self._work_for(phase, name, users, call)
            if outer:
                outer.work.add_span(outer.phase, outer.since, now)
            elif work.call is call and work.ended is not None:
                # JAX times neither what it does to a trace before lowering it, nor to a module before compiling it.
                work.add_span("trace" if phase == "trace" else "lower", work.ended, now)
            elif phase == "trace":
                now = min(now, frames.tracing_since() or now)
            work.call, work.phase = call, phase
            if phase == "compile":
                work.inputs.add_arguments(users.compiling())
            step = self._thread.step = _Step(work, phase, now, outer)
            return step
        return None

    def _work_for(self, phase: Phase, name: str | None, users: UsersCall, call: object) -> Ongoing:
        work = self._unfinished.pop(threading.get_ident(), None)
        if work and work.call is call and phase != "trace" and not work.is_body:
            return work
        subject, frames = Subject(phase, name, users), users.frames
        if work is None or not work.goes_on_with(subject, phase, call):
            earlier, work = work, Ongoing(subject, frames, self._run.current_test())
            if earlier and earlier.is_body and earlier.call is call:
                work.interrupted, earlier.ended = earlier, None
            else:
                self._write(earlier)
        work.add(subject, frames)
        return work

    def hit(self, request: Request) -> None:
        self._note(request.key, is_hit=True)

    def missed(self, request: Request) -> None:
        self._note(request.key, is_hit=False)

    def _note(self, key: str, *, is_hit: bool) -> None:
        if (step := self._thread.step) and step.phase == "compile":
            step.work.key, step.work.is_hit = key, is_hit

    def stop(self, started: _Step | None) -> None:
        if started is None:
            return
        self._thread.step = started.outer
        now, work = time.perf_counter(), started.work
        with failing_open(self._run):
            work.add_span("load" if work.is_hit else started.phase, started.since, now)
            if started.outer:
                started.outer.since = now
            if started.phase == "compile":
                interrupted, work.interrupted = work.interrupted, None
                self._write(work)
                self._keep(interrupted)
                return
            if now - started.since >= _SLOW_SECONDS:
                self._write_part(work)
            self._keep(work)

    def _keep(self, work: Ongoing | None) -> None:
        self._write(self._unfinished.pop(threading.get_ident(), None))
        if work:
            self._unfinished[threading.get_ident()] = work

    def _write_part(self, work: Ongoing) -> None:
        if (part_of := work.part_of or next(self._parts)) <= _WRITTEN_IN_PARTS:
            work.part_of = part_of
            self._run.journal.add_work(work.take_event())

    def flush(self) -> None:
        with failing_open(self._run):
            for thread in list(self._unfinished):
                self._write(self._unfinished.pop(thread, None))
            self._run.flush()

    def _write(self, work: Ongoing | None) -> None:
        if work is None:
            return
        self._write(work.interrupted)
        if not work.spans:
            return
        event = work.take_event()
        if work.key:
            event["key"], event["outcome"], event["rank"] = work.key, "hit" if work.is_hit else "miss", state.rank()
            self._compare(work, event)
        self._run.journal.add_work(event)

    def _compare(self, work: Ongoing, event: Work) -> None:
        function = work.function["name"], work.function["file"], work.function["line"]
        with self._lock:
            last = self._remembered.pop((function, work.key), None)
            first = self._remembered.pop(function, work.inputs)
            self._remembered |= {(function, work.key): work.inputs, function: first}
            while len(self._remembered) > _REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
        if (last or first) is not work.inputs:
            event["changes"] = work.inputs.changes_since(last or first)
        if last is None:
            event["inputs"], event["likeness"] = work.inputs.first_few(), work.inputs.likeness()
