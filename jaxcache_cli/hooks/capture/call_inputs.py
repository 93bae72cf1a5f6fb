"""Which function one step of JAX's is for, and what it was called with. The profiler and the guard compare these."""

from __future__ import annotations

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from ...encoding import short_digest
from ...keys.fields import WEAK
from ...keys.signature import by_name, differences, tree_of
from ...runs.events import LISTED_CHANGES, FunctionKind, Input, InputChange, InputKind, Phase, TimedFunction
from ..jax.frames import CompileInputs, JaxFrames, JittedCall, TraceContext, trace_context
from ..jax.jax_patterns import CONTROL_FLOW, jax_folder
from .arguments import UsersCall, describe_enclosed, given_objects, identities, static_fields, static_parts
from .introspection import defining_scope, is_elsewhere, layers, source_of
from .origin import calling_frame, cell_of, describe_entry_frame, entry_frame, split_source, starting_frame

T = TypeVar("T")

_LISTED = 8
_STATIC_PARTS = 512
_BODIES = 8

_Value = tuple[str, int | None]
"""An input's text, and what tells it from another that reads the same: an identity, or whether it was on a mesh."""


@functools.lru_cache(maxsize=1024)
def _definition(source: str | None, label: str | None) -> tuple[str, FunctionKind, str, int]:
    """A function's name, kind, file and line. `label` is JAX's name for it, such as `jit(step)`."""
    name, file, line = split_source(source, re.sub(r"^(?:p?jit|pmap)\((.*)\)$", r"\1", label or "") or "(unnamed)")
    kind: FunctionKind = "eager" if file.startswith(jax_folder()) else "library" if is_elsewhere(file) else "own"
    return name, kind, file, line


class StepFunction:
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
        self.given: dict[str, object] = {}
        """The objects in the user's call of a library, once `located` has found one."""
        self.is_body = label is None and not self.jitted
        """JAX traces it for the sake of something else, such as `scan`."""

    def located(self, frames: JaxFrames) -> TimedFunction:
        """The function as a journal has it: with its own line or, if it is not the program's, its caller's."""
        name, kind, file, line = self.definition
        function = TimedFunction(name=name, kind=kind, file=file, line=line)
        if kind != "own":
            # The line to put under `jit` is `model.init(...)`, and not each line of the model.
            is_operation = kind == "eager" and name not in CONTROL_FLOW
            caller = starting_frame(frames.outside) if is_operation else calling_frame(frames.outside)
            function["file"] = caller.f_code.co_filename if caller else None
            function["line"] = caller.f_lineno if caller else None
            entered = entry_frame(caller, frames.outside, is_operation=is_operation)
            if entry := describe_entry_frame(entered, caller):
                function["entry"] = entry
                self.given = given_objects(entered) if entered and not is_operation else {}
        if cell := cell_of(function["file"]):
            function["cell"] = cell
        return function


class CallInputs:
    """What JAX's memory cache goes by, noted so that two calls can be compared. It holds nothing of the program's."""

    def __init__(self) -> None:
        self._functions: list[tuple[weakref.ref[Any], weakref.ref[Any]]] = []
        """Each function as JAX was given it, and unwrapped."""
        self._values: dict[tuple[InputKind, str], _Value] = {}
        self._context: TraceContext | None = None
        self._given: dict[str, tuple[str, weakref.ref[Any]]] = {}

    @property
    def has_call(self) -> bool:
        return self._context is not None

    def add_function(self, function: object) -> None:
        if function is not None and len(self._functions) < _BODIES:
            *_, innermost = layers(function)
            with contextlib.suppress(TypeError):  # It takes no weak reference.
                self._functions.append((weakref.ref(function), weakref.ref(innermost)))
            self._values |= {("closure", name): (text, None) for name, text in describe_enclosed(function).items()}

    def add_given(self, objects: dict[str, object]) -> None:
        for name, value in objects.items():
            with contextlib.suppress(TypeError):
                self._given[name] = f"a {type(value).__name__}", weakref.ref(value)

    def add_call(self, call: JittedCall) -> None:
        self._context = trace_context()
        if call.keywords:
            self._values["keywords", ""] = ", ".join(call.keywords), None
        self._add_static("static", static_parts(call.statics))
        self._add_static("field", (part for fields in static_fields(call.others) for part in static_parts(fields)))

    def _add_static(self, kind: InputKind, parts: Iterable[tuple[str, str, object]]) -> None:
        for name, text, value in islice(parts, _STATIC_PARTS):
            self._values[kind, name] = text, identities(value)

    def add_arguments(self, compiling: CompileInputs) -> None:
        arguments = by_name(compiling.signature.arguments).items()
        self._values |= {("argument", name): (each.type, None) for name, each in arguments}
        placed = ((name, each.sharding) for name, each in arguments if each.sharding)
        self._values |= {("placement", name): (place, name in compiling.on_mesh) for name, place in placed}

    def _texts(self) -> Iterator[Input]:
        return ((kind, name, text) for (kind, name), (text, _) in self._values.items())

    def first_few(self) -> tuple[list[Input], int]:
        """Some inputs, and how many are left. Each parameter has its turn, so that a model does not hide the batch."""
        inputs = [each for each in self._texts() if each[0] in ("static", "argument")]
        return _varied_first(inputs, lambda each: tree_of(each[1]), _LISTED), max(len(inputs) - _LISTED, 0)

    def likeness(self) -> str:
        """A digest of the inputs that leaves out weak types and placements."""
        texts = (f"{name} {text}" for kind, name, text in self._texts() if kind not in ("placement", "closure"))
        return short_digest("\n".join(texts).replace(WEAK, "") + (self._context.digest if self._context else ""))

    def changes_since(self, earlier: CallInputs) -> list[InputChange]:
        return list(self._changes(earlier))

    def few_changes(self, earlier: CallInputs) -> tuple[list[InputChange], int]:
        """Some of those, and how many are left."""
        changes = self.changes_since(earlier)
        chosen = _varied_first(changes, lambda each: (each[0], tree_of(each[1])), LISTED_CHANGES)
        return chosen, len(changes) - len(chosen)

    def _changes(self, earlier: CallInputs) -> Iterator[InputChange]:
        pairs = list(zip(self._functions, earlier._functions, strict=False))
        is_another = any(_is_another(now[0], then[0]) for now, then in pairs)
        if renewed := [now[1]() for now, then in pairs if _is_another(now[1], then[1])]:
            yield "function", "defined", None, defining_scope(renewed[0])
        elif is_another:
            yield "function", "wrapped", None, None
        for name, (text, reference) in self._given.items() if renewed or is_another else ():
            if name in earlier._given and _is_another(reference, earlier._given[name][1]):
                yield "given", name, text, text
        if self._context and earlier._context and self._context is not earlier._context:
            yield from self._context.changes_since(earlier._context)
        for (kind, name), was, now in differences(earlier._values, self._values):
            before, after = (value[0] if value else None for value in (was, now))
            if kind == "placement" and before == after:
                # `pmap` and `in_shardings` place it all the same, so only its type shows where it was.
                before, after = (None, after) if now and now[1] else (before, None)
            is_comparable = kind in ("argument", "placement") or (self.has_call and earlier.has_call)
            if kind == "closure":
                is_comparable = is_another  # JAX does not notice a change in what one function closes over.
            if is_comparable:
                yield kind, name, before, after


def _is_another(now: weakref.ref[Any], then: weakref.ref[Any]) -> bool:
    return then() is None or then() is not now()


def _varied_first(items: list[T], group_of: Callable[[T], object], limit: int) -> list[T]:
    """So many items, in their order, with the first of each group among them as far as there is room."""
    if len(items) <= limit:
        return items
    firsts = {group_of(item): place for place, item in reversed([*enumerate(items)])}
    chosen = list(dict.fromkeys([*sorted(firsts.values()), *range(limit)]))[:limit]
    return [items[place] for place in sorted(chosen)]
