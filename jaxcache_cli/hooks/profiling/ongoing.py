"""One call's way to an executable: which function it is for, and the time that it has taken so far."""

from __future__ import annotations

import functools
import re
import threading

from ...clock import time
from ...runs.events import Function, FunctionKind, Phase, Work
from ..capture.origin import calling_frame, cell_of, is_elsewhere, source_of, split_source, starting_frame
from ..capture.users_call import UsersCall
from ..jax.spellings import CONTROL_FLOW, jax_folder
from ..jax.tracing.frames import Frames
from .inputs import Inputs

_SPANS = 200


@functools.lru_cache(maxsize=1024)
def _definition(source: str | None, label: str | None) -> tuple[str, FunctionKind, str, int]:
    """`label` is JAX's name for it, such as `jit(step)`."""
    name, file, line = split_source(source, re.sub(r"^(?:p?jit|pmap)\((.*)\)$", r"\1", label or "") or "(unnamed)")
    kind: FunctionKind = "eager" if file.startswith(jax_folder()) else "library" if is_elsewhere(file) else "own"
    return name, kind, file, line


def _is_as_written(function: object) -> bool:
    """For a derivative, JAX makes a function of its own each time, and gives it the source of the user's."""
    return not is_elsewhere(split_source(source_of(function), "")[1])


class Subject:
    """The function that one step of JAX's is for."""

    def __init__(self, phase: Phase, label: str | None, call: UsersCall) -> None:
        self.jitted, frames = call.jitted, call.frames
        if self.jitted:
            source, self.callable = self.jitted.source, self.jitted.function
        else:
            source, self.callable = (frames.compiling().source, None) if phase == "compile" else frames.subject()
        self.definition = _definition(source, label)
        if not self.definition[2]:
            self.definition = _definition(source_of(self.callable), label)
        self.is_body = label is None and not self.jitted
        """JAX traces it for the sake of something else, such as `scan`."""


def placed(subject: Subject, frames: Frames) -> Function:
    name, kind, file, line = subject.definition
    function = Function(name=name, kind=kind, file=file, line=line)
    if kind != "own":
        # The line to put under `jit` is `model.init(...)`, and not each line of the model.
        is_operation = kind == "eager" and name not in CONTROL_FLOW
        caller = starting_frame(frames.outside) if is_operation else calling_frame(frames.outside)
        function["file"] = caller.f_code.co_filename if caller else None
        function["line"] = caller.f_lineno if caller else None
    if cell := cell_of(function["file"]):
        function["cell"] = cell
    return function


class Ongoing:
    def __init__(self, subject: Subject, frames: Frames, test: str) -> None:
        self.call: object = None
        self.spans: list[tuple[Phase, float, float]] = []
        """Each has its start and its end."""
        self.phase: Phase = "trace"
        self.ended: float | None = None
        self.interrupted: Ongoing | None = None
        """`cond` traces its branches, and may then need a program for its predicate before its own."""
        self.key: str | None = None
        self.is_hit = False
        self.part_of: int | None = None
        self._test = test
        self._thread = threading.get_native_id()
        self.inputs = Inputs()
        self._has_own_body = False
        self._name(subject, frames)

    def _name(self, subject: Subject, frames: Frames) -> None:
        self._definition, self.is_body = subject.definition, subject.is_body
        self.function = placed(subject, frames)
        if self._is_around_own():
            self.function["kind"] = "control-flow"

    def _is_around_own(self) -> bool:
        return self._has_own_body and self._definition[1] == "eager"

    def goes_on_with(self, subject: Subject, phase: Phase, call: object) -> bool:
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

    def add(self, subject: Subject, frames: Frames) -> None:
        """Work that began with a body takes the name of what that was traced for, and compares the user's functions."""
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
        """The spans so far go with it."""
        first = self.spans[0][1]
        spans = [(phase, round(start - first, 6), round(end - start, 6)) for phase, start, end in self.spans]
        began, self.spans = round(time.time() - (time.perf_counter() - first), 6), []
        event = Work(event="work", function=self.function, time=began, thread=self._thread, spans=spans)
        if self.part_of:
            event["part_of"] = self.part_of
        if self._test:
            event["test"] = self._test
        return event
