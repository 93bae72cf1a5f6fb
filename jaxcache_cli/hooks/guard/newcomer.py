"""A request under a guard, and what sets it apart from the nearest call that has an executable."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

from ...debug import swallowing
from ...encoding import digest
from ...runs.events import InputChange
from ..capture.origin import defining_scope, layers
from ..capture.statics import describe_statics
from ..capture.users_call import UsersCall
from ..jax import mlir
from ..jax.tracing.context import context_changes
from ..jax.tracing.frames import Frames
from ..jax.tracing.memory import Lowering, lowerings
from ..profiling.inputs import Inputs
from ..profiling.ongoing import Subject, placed

_COMPARED = 64


class Newcomer:
    """Do not keep it."""

    def __init__(self, label: str, frame: FrameType) -> None:
        self._frames = Frames(frame)
        self._call = UsersCall(self._frames)
        self._subject = Subject("compile", label, self._call)
        self._compiling = self._call.compiling()
        self.function = placed(self._subject, self._frames)
        self.arguments = [(name or "a closed-over array", kind) for name, kind, _ in self._compiling.arguments or ()]
        jitted = self._call.jitted
        self.statics = describe_statics(jitted.statics) if jitted else {}

    def program(self) -> str:
        """The same for two requests for one program."""
        module = self._frames.module()
        contents = mlir.contents(module) if module is not None else (self.arguments, self.statics)
        return digest(ascii((self.function, contents, self._compiling.placements)).encode())

    def scope(self) -> str | None:
        """The function that defines this one, anew in each call."""
        if self._subject.callable is None or self.function["kind"] != "own":
            return None
        *_, innermost = layers(self._subject.callable)
        return defining_scope(innermost)

    def changes(self) -> list[InputChange] | None:
        """None if no earlier call is known. Empty if what differs from one is not."""
        with swallowing(Exception):
            known, module = lowerings(), self._frames.module()
            if now := next((each for each in known if each.module is module), None):
                earlier = [each for each in known if each.has_executable and self._is_same_function(each, now)]
                earlier.sort(key=lambda each: _distance(_type_changes(each, now)))
                inputs = self._inputs(now)
                compared = (self._compare(each, now, inputs) for each in earlier[:_COMPARED])
                return min(compared, key=_distance, default=None)
        return None

    def _is_same_function(self, earlier: Lowering, now: Lowering) -> bool:
        """One definition in a library can stand for many functions."""
        if earlier.trace and now.trace and earlier.trace.function is now.trace.function:
            return True
        is_own = self.function["kind"] == "own" and not self._frames.relay()
        return is_own and earlier.source == now.source and bool(earlier.trace) == bool(now.trace)

    def _inputs(self, lowering: Lowering) -> Inputs:
        inputs = Inputs()
        inputs.add_arguments(lowering.compiling)
        if lowering.trace:
            inputs.add_function(lowering.trace.function)
            with swallowing(Exception):  # It runs the code that unflattens the program's classes.
                if not self._frames.relay() and (call := lowering.trace.call()):
                    inputs.add_call(call)
        return inputs

    def _compare(self, earlier: Lowering, now: Lowering, inputs: Inputs) -> list[InputChange]:
        names = zip(now.compiling.arguments or (), self._compiling.arguments or (), strict=False)
        users_names = {for_jax[0]: users[0] for for_jax, users in names}
        changes = [
            (kind, users_names.get(name) or name, before, after)
            for kind, name, before, after in inputs.changes_since(self._inputs(earlier))
        ]
        if earlier.trace and now.trace:
            changes += context_changes(earlier.trace.context, now.trace.context)
            if self._frames.relay():
                changes += islice(_packed_changes(earlier.trace.statics, now.trace.statics), _COMPARED)
        return changes


def _packed_changes(before: Any, after: Any) -> Iterator[InputChange]:
    """Equinox packs the static values of a call into tuples, without their names."""
    if type(before) is type(after) is tuple and len(before) == len(after):
        for old, new in zip(before, after, strict=True):
            yield from _packed_changes(old, new)
    elif type(before) in (bool, int, float, str) and before != after:
        texts = describe_statics({"before": before, "after": after})
        yield "setting", "a static value", texts.get("before"), texts.get("after")


def _type_changes(earlier: Lowering, now: Lowering) -> list[InputChange]:
    before, after = ({name: kind for name, kind, _ in each.compiling.arguments or ()} for each in (earlier, now))
    return [("argument", "", before.get(n), after.get(n)) for n in before | after if before.get(n) != after.get(n)]


def _numbers(text: str | None) -> list[float]:
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", text or "")]


def _distance(changes: list[InputChange]) -> tuple[int, int, float]:
    """A new batch size is one change, however many arrays have it. A new dtype or rank is further than any length."""
    steps: set[object] = set()
    reshaped, gap = 0, 0.0
    for kind, name, before, after in changes:
        is_resized = kind == "argument" and before and after and _form(before) == _form(after)
        pairs = {pair for pair in zip(_numbers(before), _numbers(after), strict=False) if pair[0] != pair[1]}
        steps |= pairs if is_resized else {(kind, name, before, after)}
        reshaped += not is_resized
        gap += sum(abs(old - new) for old, new in pairs)
    return len(steps), reshaped, gap


def _form(kind: str) -> tuple[str, int]:
    return kind.partition("[")[0], len(_numbers(kind))
