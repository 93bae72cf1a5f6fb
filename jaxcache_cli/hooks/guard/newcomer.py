"""A request under a guard, and what sets it apart from the nearest call that has an executable."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

from ...debug import swallowing
from ...encoding import digest
from ...runs.events import InputChange
from ..capture.origin import attribute, defining_scope, layers
from ..capture.statics import describe_statics
from ..capture.users_call import UsersCall
from ..jax import mlir
from ..jax.spellings import CONTROL_FLOW
from ..jax.tracing.context import context_changes
from ..jax.tracing.frames import Frames
from ..jax.tracing.memory import Lowering, Trace, lowerings
from ..profiling.inputs import Inputs
from ..profiling.ongoing import Subject, placed
from .distance import distance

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
                earlier.sort(key=lambda each: distance(_type_changes(each, now)))
                inputs = self._inputs(now)
                compared = (self._compare(each, now, inputs) for each in earlier[:_COMPARED])
                return min(compared, key=distance, default=None)
        return None

    def _is_same_function(self, earlier: Lowering, now: Lowering) -> bool:
        """One definition in a library can stand for many functions."""
        if earlier.trace and now.trace and earlier.trace.function is now.trace.function:
            return True
        if earlier.source != now.source or bool(earlier.trace) != bool(now.trace):
            return False
        if self.function["kind"] == "eager":
            # JAX makes a function for each length of a slice, or shape of `zeros`. Only the results tell those apart.
            is_alike = earlier.name == now.name and self.function["name"] not in CONTROL_FLOW
            return is_alike and not _type_changes(earlier, now) and bool(_result_changes(earlier, now))
        return self.function["kind"] == "own" and not self._frames.relay() and _code(earlier) == _code(now)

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
        if self.function["kind"] == "eager" and _function(earlier) is not _function(now):
            return _result_changes(earlier, now)
        names = zip(now.compiling.arguments or (), self._compiling.arguments or (), strict=False)
        users_names = {for_jax[0]: users[0] for for_jax, users in names}
        changes = [
            (kind, users_names.get(name) or name, before, after)
            for kind, name, before, after in inputs.changes_since(self._inputs(earlier))
        ]
        if earlier.trace and now.trace:
            changes += context_changes(earlier.trace.context, now.trace.context)
            changes += _unlisted_changes(earlier.trace, now.trace, changes, is_packed=bool(self._frames.relay()))
        return changes


def _function(lowering: Lowering) -> object:
    return lowering.trace.function if lowering.trace else None


def _code(lowering: Lowering) -> object:
    """One line can have two lambdas."""
    return [attribute(layer, "__code__") for layer in layers(_function(lowering))][-1:]


def _unlisted_changes(earlier: Trace, now: Trace, listed: list[InputChange], *, is_packed: bool) -> list[InputChange]:
    """What JAX finds unequal, though no name was found for it. A new length must not hide that."""
    kinds = {"field" if kind == "argument" and None in values else kind for kind, _, *values in listed}
    found = list(islice(_packed_changes(earlier.statics, now.statics), _COMPARED)) if is_packed else []
    if earlier.structure != now.structure and kinds.isdisjoint(("field", "keywords", "static")):
        found.append(("function", "structure", None, None))
    elif earlier.statics != now.statics and not found and kinds.isdisjoint(("field", "static")):
        found.append(("function", "statics", None, None))
    return found


def _result_changes(earlier: Lowering, now: Lowering) -> list[InputChange]:
    pairs = zip(earlier.results, now.results, strict=False)
    return [("argument", "its result", before, after) for before, after in pairs if before != after]


def _packed_changes(before: Any, after: Any) -> Iterator[InputChange]:
    """Equinox packs the static values of a call into tuples, without their names."""
    if type(before) is type(after) is tuple and len(before) == len(after):
        for old, new in zip(before, after, strict=True):
            yield from _packed_changes(old, new)
    elif type(before) in (bool, int, float, str) and before != after:
        # Its name is not known, and may be a secret's.
        was, now = (describe_statics({"secret": value}).get("secret") for value in (before, after))
        yield "setting", "a static value", was, now


def _type_changes(earlier: Lowering, now: Lowering) -> list[InputChange]:
    before, after = ({name: kind for name, kind, _ in each.compiling.arguments or ()} for each in (earlier, now))
    return [("argument", "", before.get(n), after.get(n)) for n in before | after if before.get(n) != after.get(n)]
