"""Says what sets a request that `forbid_compiles` has caught apart from the nearest call that has an executable."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

from ..debug import swallowing
from ..encoding import digest
from ..hooks.capture.arguments import UsersCall, describe_statics
from ..hooks.capture.call_inputs import CallInputs, StepFunction
from ..hooks.capture.introspection import attribute, defining_scope, layers
from ..hooks.jax import mlir
from ..hooks.jax.frames import JaxFrames, kept_context
from ..hooks.jax.jax_patterns import CONTROL_FLOW
from ..hooks.jax.memory_cache import CachedLowering, CachedTrace, lowerings_like
from ..keys.signature import differences, is_weak, resizing, type_differences, types_by_name, unsized
from ..runs.events import InputChange
from ..words import listing
from .profile.wording import describe_change, subject_of
from .profile.work import function_id

_COMPARED = 64
_LISTED_ARGUMENTS = 8
_OF_THE_CALL = {
    "defined": "it is a new function object",
    "wrapped": "jit is given a new wrapper of it",
    "structure": "the structure of its arguments changed, or a static field in them",
    "statics": "a static argument changed",
}


class UnexpectedCompile:
    """One request under a guard. Do not keep it: it holds JAX's frames.

    A call under `grad` is not compared with a plain one, nor a `scan` outside `jit` with another.
    """

    def __init__(self, label: str, frame: FrameType) -> None:
        self._frames = JaxFrames(frame)
        self._call = UsersCall(self._frames)
        self._subject = StepFunction("compile", label, self._call)
        self._compiling = self._call.compiling()
        self._function = self._subject.located(self._frames)
        statics = describe_statics(self._call.jitted.statics) if self._call.jitted else {}
        self._signature = self._compiling.signature._replace(statics=tuple(statics.items()))

    def program(self) -> str:
        """A digest that is the same for two requests for one program."""
        module = self._frames.module()
        contents = mlir.contents(module) if module is not None else self._signature
        return digest(ascii((self._function, contents, self._compiling.placements)).encode())

    def describe(self, verb: str) -> str:
        changes = self._changes()
        cause = f"{listing(list(map(_cause, changes)))}." if changes else self._describe_call(changes is not None)
        outside = " outside jit" if self._function["kind"] == "eager" else ""
        return f"{function_id(self._function)} {verb}{outside}: {cause}"

    def _describe_call(self, has_earlier: bool) -> str:
        arguments = [f"{each.name}: {each.type}" for each in self._signature.arguments]
        arguments += [f"{name}={value}" for name, value in self._signature.statics or ()]
        call = f"it is called with {listing(arguments, ', ', _LISTED_ARGUMENTS)}. " if arguments else ""
        rest = "What differs from its earlier calls is unknown." if has_earlier else "No earlier call of it is known."
        if not has_earlier and (scope := self._scope()):
            rest += f" Each call of {scope} defines it anew."
        return call + (rest if call else rest[0].lower() + rest[1:])

    def _scope(self) -> str | None:
        """The function that defines this one, anew in each call."""
        if self._subject.callable is None or self._function["kind"] != "own":
            return None
        *_, innermost = layers(self._subject.callable)
        return defining_scope(innermost)

    def _changes(self) -> list[InputChange] | None:
        """What differs from the nearest earlier call. None if no such call is known, and empty if no difference is."""
        with swallowing(Exception):
            known = lowerings_like(module := self._frames.module())
            if now := next((each for each in known if each.module is module), None):
                earlier = [each for each in known if each.has_executable and self._is_same_function(each, now)]
                earlier.sort(key=lambda each: _distance(_type_changes(each, now)))
                inputs = self._inputs(now)
                compared = (self._compare(each, now, inputs) for each in earlier[:_COMPARED])
                return min(compared, key=_distance, default=None)
        return None

    def _is_same_function(self, earlier: CachedLowering, now: CachedLowering) -> bool:
        # One definition in a library can stand for many functions.
        if earlier.trace and now.trace and earlier.trace.function is now.trace.function:
            return True
        if earlier.source != now.source or bool(earlier.trace) != bool(now.trace):
            return False
        if self._function["kind"] == "eager":
            # JAX makes a function for each length of a slice, or shape of `zeros`. Only the results tell those apart.
            is_alike = earlier.name == now.name and self._function["name"] not in CONTROL_FLOW
            return is_alike and not _type_changes(earlier, now) and bool(_result_changes(earlier, now))
        return self._function["kind"] == "own" and not self._frames.relay() and _code(earlier) == _code(now)

    def _inputs(self, lowering: CachedLowering) -> CallInputs:
        inputs = CallInputs()
        inputs.add_arguments(lowering.compiling)
        if lowering.trace:
            inputs.add_function(lowering.trace.function)
            with swallowing(Exception):  # It runs the code that unflattens the program's classes.
                if not self._frames.relay() and (call := lowering.trace.call()):
                    inputs.add_call(call)
        return inputs

    def _compare(self, earlier: CachedLowering, now: CachedLowering, inputs: CallInputs) -> list[InputChange]:
        if self._function["kind"] == "eager" and _traced(earlier) is not _traced(now):
            return _result_changes(earlier, now)
        names = zip(now.compiling.arguments or (), self._compiling.arguments or (), strict=False)
        users_names = {for_jax[0]: users[0] for for_jax, users in names}
        changes = [
            (kind, users_names.get(name) or name, before, after)
            for kind, name, before, after in inputs.changes_since(self._inputs(earlier))
        ]
        if earlier.trace and now.trace:
            was, context = kept_context(earlier.trace.context), kept_context(now.trace.context)
            # Entering a mesh sets other parts too.
            changes += context.changes_since(was)[: 1 if context.mesh != was.mesh else None]
            changes += _unlisted_changes(earlier.trace, now.trace, changes, is_packed=bool(self._frames.relay()))
        return changes


def _cause(change: InputChange) -> str:
    kind, name, before, after = change
    if kind == "argument" and None in (before, after):
        return f"{name}, of type {before or after}, is {'gone' if before else 'new'}"
    if kind == "function":
        return _OF_THE_CALL[name]
    if before == after:
        return f"{subject_of(kind, name)} is another object, which is not equal to the earlier one"
    return describe_change(change)


def _traced(lowering: CachedLowering) -> object:
    return lowering.trace.function if lowering.trace else None


def _code(lowering: CachedLowering) -> object:
    """Its code object, since one line can have two lambdas."""
    return [attribute(layer, "__code__") for layer in layers(_traced(lowering))][-1:]


def _unlisted_changes(
    earlier: CachedTrace, now: CachedTrace, listed: list[InputChange], *, is_packed: bool
) -> list[InputChange]:
    """What JAX finds unequal, though no name was found for it. A new length must not hide that."""
    kinds = {"field" if kind == "argument" and None in values else kind for kind, _, *values in listed}
    found = list(islice(_packed_changes(earlier.statics, now.statics), _COMPARED)) if is_packed else []
    if earlier.structure != now.structure and kinds.isdisjoint(("field", "keywords", "static")):
        found.append(("function", "structure", None, None))
    elif earlier.statics != now.statics and not found and kinds.isdisjoint(("field", "static")):
        found.append(("function", "statics", None, None))
    return found


def _result_changes(earlier: CachedLowering, now: CachedLowering) -> list[InputChange]:
    changed = type_differences(earlier.signature.results, now.signature.results)
    return [("argument", "its result", before, after) for _, before, after in changed]


def _packed_changes(before: Any, after: Any) -> Iterator[InputChange]:
    """What differs among the static values that Equinox packs into tuples, without their names."""
    if type(before) is type(after) is tuple and len(before) == len(after):
        for old, new in zip(before, after, strict=True):
            yield from _packed_changes(old, new)
    elif type(before) in (bool, int, float, str) and before != after:
        # Its name is not known, and may be a secret's.
        was, now = (describe_statics({"secret": value}).get("secret") for value in (before, after))
        yield "setting", "a static value", was, now


def _type_changes(earlier: CachedLowering, now: CachedLowering) -> list[InputChange]:
    changed = differences(types_by_name(earlier.signature.arguments), types_by_name(now.signature.arguments))
    return [("argument", "", before, after) for _, before, after in changed]


def _distance(changes: list[InputChange]) -> tuple[int, int, float]:
    """How far apart two calls are: the number of changes, how many are more than a new length, and by how much.

    A new batch size is one change, however many arrays have it.
    """
    steps: set[object] = set()
    reshaped, gap = 0, 0.0
    for kind, name, was, now in changes:
        if kind == "argument" and was and now and (unsized(was), is_weak(was)) == (unsized(now), is_weak(now)):
            steps |= resizing([(was, now)])
        else:
            steps.add((kind, name, was, now))
            reshaped += 1
        numbers = (map(float, re.findall(r"\d+(?:\.\d+)?", text or "")) for text in (was, now))
        gap += sum(abs(a - b) for a, b in set(zip(*numbers, strict=False)))
    return len(steps), reshaped, gap
