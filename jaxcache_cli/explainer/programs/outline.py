"""A program's operations in the order of its source, in a form that stays the same when its shapes change.

JAX shares one helper function between calls on equal shapes, and numbers the rest, so each call is followed here by
its body. A scalar is converted and broadcast before its use, so those steps are folded into the use.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...hooks.jax.jax_patterns import CUSTOM_PARTITIONING
from .stablehlo import TENSOR, VALUE_NAME, ConstantValue, Frame, Operation, RecordedProgram, short_type

ADDRESS = re.compile(r'backend_config = "[^"]*"')

_FOLDED = ("convert", "broadcast_in_dim", "reshape")
_ARRANGING = (*_FOLDED, "transpose", "slice", "pad", "concatenate", "iota", "sdy.sharding_constraint", "return", "")
_NUMBERED = re.compile(r"(@\w+?)_\d+\b")
_DEFINED = re.compile(r"(%[\w.]+)(?::\d+|(?:, %[\w.]+)*) = ")
_KIND = re.compile(r"applies \S+|(?<=compare) +[A-Z]{2}\b")
_AXES = re.compile(r"\bdim(?:ensions?)? = [\[\]\d, ]+")
# JAX chooses these by the shapes: the order of an einsum, and how much "SAME" pads.
_CHOSEN = re.compile(r"\w+_dims = \[[^\]]*\] x \[[^\]]*\],? ?|\bpad = \[\[.*?\]\]|\bpadding = dense<[^>]*>")
_MOST_STEPS = 100_000

_Bound = dict[str, ConstantValue | int]
"""For each value's name, the constant that it is, or the step that made it."""


@dataclass(frozen=True, eq=False)
class Step:
    """One operation, in one call of the function that holds it."""

    operation: Operation
    call: Step | None
    """The call whose body it is in."""
    kind: str
    text: str
    """Its line, with `%const` for each constant, and with no address or helper's number."""
    constants: tuple[ConstantValue, ...]
    operands: tuple[str | int, ...]

    @cached_property
    def path(self) -> str:
        return f"{self.call.path}/{self.kind}" if self.call else self.kind

    @property
    def is_arranging(self) -> bool:
        """Whether it only moves or converts values. Such steps come and go with shapes and dtypes."""
        return self.operation.name in _ARRANGING

    @property
    def types(self) -> list[str]:
        return [short_type(tensor) for tensor in TENSOR.findall(self.text)]

    @property
    def axes(self) -> list[str]:
        return _AXES.findall(self.text)

    @property
    def attributes(self) -> str:
        return _CHOSEN.sub("", TENSOR.sub("", self.unnamed))

    @property
    def unnamed(self) -> str:
        return VALUE_NAME.sub("%", self.text)


def without_numbers(text: str) -> str:
    return _NUMBERED.sub(r"\1", text) if "@" in text else text


def holds_pointer(operation: Operation) -> bool:
    """Whether it holds the address of a Python object, which is different in each process."""
    is_callback = "callback" in operation.name and re.search(r'backend_config = "\d+"', operation.text) is not None
    return is_callback or CUSTOM_PARTITIONING in operation.name


def fractions_of(steps: Sequence[Step]) -> set[str]:
    """The scalars between 0 and 1 that those steps use, as text. An index or a count is none."""
    scalars = (each for step in steps for each in step.constants if each.is_scalar)
    return {each.value for each in scalars if re.match(r"0\.\d*[1-9]|\d\.\d+[eE]-", each.value)}


class Outline:
    def __init__(self, program: RecordedProgram) -> None:
        self.program, self.steps = program, list[Step]()
        self._functions: dict[str, list[Operation]] = {}
        body = main = list[Operation]()
        for operation in program.operations:
            if operation.text.startswith("func.func"):
                body = self._functions[operation.name.rpartition(" ")[2]] = []
            elif operation.text != "}":
                body.append(operation)
        self._add(main, None, {})

    @cached_property
    def fractions(self) -> set[str]:
        return fractions_of(self.steps)

    def _add(self, body: list[Operation], call: Step | None, bound: _Bound) -> None:
        for operation in body:
            defined = _DEFINED.match(operation.text)
            start, own = defined.end() if defined else 0, iter(operation.constants)
            names = VALUE_NAME.findall(operation.text, start)
            values = [next(own) if name == "%const" else bound.get(name, name) for name in names]
            if defined and operation.name in _FOLDED and values and isinstance(values[0], ConstantValue):
                bound[defined[1]] = values[0]
                continue
            step = self._step(operation, call, start, values)
            bound |= dict.fromkeys(VALUE_NAME.findall(operation.text, 0, start), len(self.steps))
            self.steps.append(step)
            if operation.name == "while":
                bound |= _carried_arrays(names, values)
            if callee := self._callee(step):
                arguments = {f"%arg{index}": value for index, value in enumerate(values) if not isinstance(value, str)}
                self._add(callee, step, arguments)

    def _step(
        self, operation: Operation, call: Step | None, start: int, values: list[ConstantValue | int | str]
    ) -> Step:
        text, each = operation.text[start:], iter(values)
        if constants := tuple(value for value in values if isinstance(value, ConstantValue)):
            text = VALUE_NAME.sub(lambda name: "%const" if isinstance(next(each), ConstantValue) else name[0], text)
        if holds_pointer(operation):
            text = ADDRESS.sub("", text)
            if "callback" in operation.name:  # Its first operand is the address too.
                text, constants = text.replace("%const", "address", 1), constants[1:]
        kind = without_numbers(operation.name) + "".join(_KIND.findall(text))
        operands = tuple("%const" if isinstance(value, ConstantValue) else value for value in values)
        return Step(operation, call, kind, without_numbers(text), constants, operands)

    def _callee(self, step: Step) -> list[Operation] | None:
        verb, _, name = step.operation.name.partition(" ")
        is_followed = verb == "call" and len(self.steps) < _MOST_STEPS and step.path.count("/") < 64
        return self._functions.get(name) if is_followed else None

    def _has_own_line(self, step: Step) -> bool:
        """Older releases trace a helper like `jnp.where` once, and keep in it the line that called it first."""
        inner = self.program.users_frames(step.operation)
        if not (inner and step.call and (outer := self.program.users_frames(step.call.operation))):
            return bool(inner)
        callee = step.call.kind.partition("@")[2].strip("_")
        is_users = any(frame.function.rpartition(".")[2].strip("<>_") == callee for frame in inner)
        return is_users or outer[0] in inner or inner[-1].function != outer[-1].function

    def _at_users_line(self, step: Step | None) -> Step | None:
        while step and not self._has_own_line(step):
            step = step.call
        return step

    def users_source(self, step: Step | None) -> str | None:
        return self.program.users_source(step.operation) if (step := self._at_users_line(step)) else None

    def frames_in_libraries(self, step: Step | None) -> list[Frame]:
        frames: list[Frame] = []
        while step:
            frames += self.program.frames_in_libraries(step.operation)
            step = None if self.program.users_frames(step.operation) else step.call
        return frames

    def home(self, step: Step | None) -> tuple[str, str] | None:
        """The file and the name of the user's function that made it."""
        frames = self.program.users_frames(step.operation) if (step := self._at_users_line(step)) else []
        return (os.path.basename(frames[0].file), frames[0].function.rpartition(".")[2]) if frames else None

    def source(self, step: Step) -> str | None:
        return self.users_source(step) or self.program.source_of(step.operation)


def _carried_arrays(names: list[str], values: list[ConstantValue | int | str]) -> _Bound:
    """The constant arrays that a loop hands to its body. A scalar is more likely where a count starts."""
    return {
        name: value if isinstance(value, ConstantValue) and not value.is_scalar else -1
        for name, value in zip(names[::2], values[1::2], strict=False)
    }
