"""Joins JAX's timed steps into the work of one call, and gives that its line in the journal."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Hashable
from types import FrameType

from ..clock import time
from ..runs.context import RunContext
from ..runs.events import BegunStep, Held, Phase, Work
from .capture.arguments import UsersCall
from .capture.call_inputs import CallInputs, StepFunction
from .capture.introspection import is_elsewhere, source_of
from .capture.origin import split_source
from .faults import failing_open
from .import_timer import imports
from .jax import executables, state
from .jax.frames import JaxFrames
from .jax.jax_patterns import CONTROL_FLOW
from .listeners import miss_event
from .memory import Measurement, MemoryMeter, busy
from .request import Listener, Request
from .steps import NotedStep, StepFile

_SPANS = 200
_SLOW_SECONDS = 0.05
"""A step that takes this long is written at once, so that a run can be looked at while it compiles."""
_WRITTEN_IN_PARTS = 200
_REMEMBERED = 2048


def _is_as_written(function: object) -> bool:
    """Whether the user wrote it. For a derivative, JAX makes a function of its own, with the source of the user's."""
    return not is_elsewhere(split_source(source_of(function), "")[1])


def _thread_name() -> str | None:
    """Not by `current_thread`, which would add a native thread to those that the program sees."""
    is_main = (ident := threading.get_ident()) == threading.main_thread().ident
    return None if is_main else next((each.name for each in threading.enumerate() if each.ident == ident), None)


class _OngoingWork:
    """One call's way to an executable: which function it is for, and the time that it has taken so far."""

    def __init__(self, subject: StepFunction, frames: JaxFrames, test: str) -> None:
        self.call: object = None
        self.spans: list[tuple[Phase, float, float]] = []
        """Each has its phase, its start and its end."""
        self.phase: Phase = "trace"
        self.began = time.perf_counter()
        self.ended: float | None = None
        self.interrupted: _OngoingWork | None = None
        """Work to go back to. `cond` traces its branches, and may need a program for its predicate before its own."""
        self.key: str | None = None
        self.is_hit = False
        self.is_called = False
        """Whether the program has called it, and not only lowered it, so that a request follows the lowering."""
        self.measurement: Measurement | None = None
        self.held: Held | None = None
        self.peak: int | None = None
        self.part_of: int | None = None
        self._test = test
        self._thread, self._thread_name = threading.get_native_id(), _thread_name()
        self.importing = 0.0
        self.direct_name: str | None = None
        self.inputs = CallInputs()
        self._has_own_body = False
        self._name(subject, frames)

    def _name(self, subject: StepFunction, frames: JaxFrames) -> None:
        self._definition, self.is_body = subject.definition, subject.is_body
        self.function = subject.located(frames)
        self.inputs.add_given(subject.given)
        if self._is_around_own():
            self.function["kind"] = "control-flow"

    @property
    def function_id(self) -> Hashable:
        return self.function["name"], self.function["file"], self.function["line"]

    def as_step(self, phase: Phase) -> BegunStep:
        step = BegunStep(function=self.function, phase=phase, time=time.time(), thread=self._thread)
        if self._test:
            step["test"] = self._test
        return step

    def _is_around_own(self) -> bool:
        return self._has_own_body and self._definition[1] == "eager"

    def goes_on_with(self, subject: StepFunction, phase: Phase, call: object) -> bool:
        """Whether that step is more of this work. A body's trace is followed by its operation's, such as `scan`'s."""
        if call is not self.call:
            # As with `jit(f).lower(x).compile()`.
            return subject.definition == self._definition and (self.phase, phase) in (
                ("trace", "lower"),
                ("lower", "compile"),
            )
        if not self.is_body:
            return subject.definition == self._definition or subject.is_body
        is_for_it = subject.definition[0] in CONTROL_FLOW or subject.definition == self._definition
        return subject.is_body or is_for_it or not self._has_own_body

    def add(self, subject: StepFunction, frames: JaxFrames) -> None:
        """Note a step's function and inputs. Work that began with a body takes the name of what that was traced for."""
        is_own = subject.definition[1] == "own"
        if self.is_body and subject.definition != self._definition and not (subject.is_body and self._has_own_body):
            self._name(subject, frames)
        self.is_body &= subject.is_body
        if subject.is_body and is_own:
            self._has_own_body = True
            if _is_as_written(subject.callable):
                self.inputs.add_function(subject.callable)
        elif subject.jitted and not self.inputs.has_call and self.function["kind"] != "eager":
            if subject.definition[1] != "eager":  # For those JAX makes the function itself.
                self.inputs.add_function(subject.callable)
            self.inputs.add_call(subject.jitted)

    def add_span(self, phase: Phase, start: float, end: float) -> None:
        last = self.spans[-1] if self.spans and self.spans[-1][0] == phase else None
        if last and last[2] == start:
            self.spans[-1] = phase, last[1], end
        elif last and len(self.spans) >= _SPANS:
            self.spans[-1] = phase, last[1], last[2] + end - start
        else:
            self.spans.append((phase, start, end))
        self.ended = end

    def take_event(self) -> Work:
        """Its line for the journal. The spans so far go with it."""
        first = self.spans[0][1]
        spans = [(phase, round(start - first, 6), round(end - start, 6)) for phase, start, end in self.spans]
        began, self.spans = round(time.time() - (time.perf_counter() - first), 6), []
        event = Work(event="work", function=self.function, time=began, thread=self._thread, spans=spans)
        if self.part_of:
            event["part_of"] = self.part_of
        if self._test:
            event["test"] = self._test
        if self._thread_name:
            event["thread_name"] = self._thread_name
        if self.importing:
            event["importing"] = round(self.importing, 6)
        if self.direct_name:
            event["direct_name"] = self.direct_name
        if self.held:
            event["held"] = self.held
        if self.peak is not None:
            event["peak"] = self.peak
        return event


class _RunningStep:
    def __init__(self, work: _OngoingWork, since: float, outer: _RunningStep | None, opened: NotedStep) -> None:
        self.work, self.phase, self.since, self.opened = work, work.phase, since, opened
        self.outer = outer
        """The step that it is inside. That waits meanwhile, so that nothing is counted twice."""
        self.imported = imports.seconds
        """The thread's seconds of importing, as of `since`."""
        self.executable: int | None = None


class _ThreadState(threading.local):
    step: _RunningStep | None = None


class Profiler(Listener):
    """A process's `Stopwatch`. As a listener, it also learns whether each request hit."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._thread = _ThreadState()
        self._unfinished: dict[int, _OngoingWork] = {}
        """By thread. Whether a trace leads to a request shows only at the next step."""
        self._parts = itertools.count(1)
        self._remembered: dict[Hashable, CallInputs] = {}
        """The inputs of each key's latest call, and of each function's first."""
        self._lock = threading.RLock()
        self._meter = MemoryMeter()
        self.steps = StepFile(run, self._meter)
        self._is_looking_up = False
        self.cache = ""
        """The one that requests go to."""

    @property
    def is_running(self) -> bool:
        return self._thread.step is not None

    def start(self, phase: Phase, name: str | None, frame: FrameType) -> _RunningStep | None:
        now, outer = time.perf_counter(), self._thread.step
        with failing_open(self._run):
            frames = JaxFrames(frame)
            call, users = frames.call(), UsersCall(frames)
            work = self._work_for(phase, name, users, call)
            if outer:
                outer.work.add_span(outer.phase, outer.since, now)
                outer.work.importing += imports.seconds - outer.imported
            elif work.call is call and work.ended is not None:
                # JAX times neither what it does to a trace before lowering it, nor to a module before compiling it.
                work.add_span("trace" if phase == "trace" else "lower", work.ended, now)
            elif phase == "trace":
                now = min(now, frames.tracing_since() or now)
            is_same_call, work.call, work.phase = work.call is call, call, phase
            if phase == "compile":
                work.inputs.add_arguments(users.compiling())
            work.is_called = frames.is_in_call
            # While requests are being looked up, this one will be too, which saves writing twice.
            opened = self.steps.begin(work.as_step("load" if phase == "compile" and self._is_looking_up else phase))
            is_lowered_here = busy.begin() and is_same_call and phase == "compile" and work.measurement
            if not is_lowered_here:
                work.measurement = self._measure(work, now) if phase != "trace" and busy.is_alone else None
            opened.measurement = work.measurement
            if phase == "compile" and work.measurement:
                work.measurement.to_come = frames.copied_bytes()
            step = self._thread.step = _RunningStep(work, now, outer, opened)
            return step
        return None

    def _measure(self, work: _OngoingWork, now: float) -> Measurement:
        return self._meter.measure(now - work.began, None if work.function["kind"] == "eager" else work.function_id)

    def _work_for(self, phase: Phase, name: str | None, users: UsersCall, call: object) -> _OngoingWork:
        work = self._unfinished.pop(threading.get_ident(), None)
        if work and work.call is call and phase != "trace" and not work.is_body:
            return work
        subject, frames = StepFunction(phase, name, users), users.frames
        if work is None or not work.goes_on_with(subject, phase, call):
            earlier, work = work, _OngoingWork(subject, frames, self._run.current_test())
            if earlier and earlier.is_body and earlier.call is call:
                work.interrupted, earlier.ended = earlier, None
            else:
                self._write(earlier)
        work.add(subject, frames)
        return work

    def _requesting(self) -> _RunningStep | None:
        step = self._thread.step
        return step if step and step.phase == "compile" else None

    def began(self, request: Request) -> None:
        self._is_looking_up = True
        if (step := self._requesting()) and step.opened.step["phase"] != "load":
            step.opened.step["phase"] = "load"
            self.steps.write()

    def compiling(self, request: Request) -> None:
        if step := self._requesting():
            miss = miss_event(request, step.opened.step.get("test", ""))
            step.opened.step.update({"phase": "compile", "miss": miss, "cache": self.cache})
            step.opened.get_record = lambda: request.record
            self.steps.begin_compile(step.opened)

    def hit(self, request: Request) -> None:
        if step := self._requesting():
            step.work.key, step.work.is_hit, self._meter.is_cold = request.key, True, False
            if request.served and request.served.entry.prepared:
                step.opened.measurement = None  # Another thread has taken the memory.

    def missed(self, request: Request) -> None:
        if step := self._requesting():
            step.work.key, step.work.is_hit, self._meter.is_cold = request.key, False, True

    def made(self, executable: object) -> None:
        if step := self._requesting():
            step.executable = id(executable)

    def passed_by(self) -> None:
        self._is_looking_up = False

    def _note_memory(self, step: _RunningStep, executable: int) -> None:
        work, size = step.work, None
        if (measurement := step.opened.measurement) and busy.is_alone:
            size, peak = self._meter.growth(measurement), measurement.peak()
            work.peak = None if peak is None else max(peak, size or 0)
        work.held = self._meter.add(executable, work.function_id, size)

    def stop(self, started: _RunningStep | None) -> None:
        if started is None:
            return
        self._thread.step = started.outer
        now, work = time.perf_counter(), started.work
        with failing_open(self._run):
            self.steps.end(
                started.opened, is_followed=started.phase == "lower" and work.is_called and not sys.exc_info()[0]
            )
            if started.executable:
                self._note_memory(started, started.executable)
            if not started.outer:
                busy.end()
            work.add_span("load" if work.is_hit else started.phase, started.since, now)
            work.importing += (imports.seconds - started.imported) * (started.phase != "compile")
            if started.outer:
                started.outer.since, started.outer.imported = now, imports.seconds
            if started.phase == "compile":
                interrupted, work.interrupted = work.interrupted, None
                self._write(work)
                self._keep(interrupted)
                return
            if now - started.since >= _SLOW_SECONDS:
                if work.function["kind"] in ("own", "library") and not started.outer:
                    from .direct.jax.jit_call import name_if_eligible

                    work.direct_name = work.direct_name or name_if_eligible(JaxFrames(sys._getframe()))
                self._write_part(work)
            self._keep(work)

    def abandon(self, since: float) -> None:
        step = self._thread.step
        while step and step.opened.began >= since:
            step = step.outer
        self._thread.step = step
        self.steps.drop(threading.get_native_id(), since)
        if not step:
            busy.end()

    def _keep(self, work: _OngoingWork | None) -> None:
        self._write(self._unfinished.pop(threading.get_ident(), None))
        if work:
            self._unfinished[threading.get_ident()] = work

    def _write_part(self, work: _OngoingWork) -> None:
        if (part_of := work.part_of or next(self._parts)) <= _WRITTEN_IN_PARTS:
            work.part_of = part_of
            self._run.journal.add_work(work.take_event())

    def flush(self) -> None:
        with failing_open(self._run):
            for thread in list(self._unfinished):
                self._write(self._unfinished.pop(thread, None))
            self._run.flush()

    def close(self) -> None:
        self.flush()
        with failing_open(self._run):
            self.steps.close()
            executables.sweep_soon()
            executables.sweep()
            if sample := self._meter.sample(is_last=True):
                self._run.journal.write(sample)

    def _write(self, work: _OngoingWork | None) -> None:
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

    def _compare(self, work: _OngoingWork, event: Work) -> None:
        function = work.function_id
        with self._lock:
            last = self._remembered.pop((function, work.key), None)
            first = self._remembered.pop(function, work.inputs)
            self._remembered |= {(function, work.key): work.inputs, function: first}
            while len(self._remembered) > _REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
        if (last or first) is not work.inputs:
            event["changes"], more = work.inputs.few_changes(last or first)
            if more:
                event["more_changes"] = more
        if last is None:
            (event["inputs"], more), event["likeness"] = work.inputs.first_few(), work.inputs.likeness()
            if more:
                event["more_inputs"] = more
