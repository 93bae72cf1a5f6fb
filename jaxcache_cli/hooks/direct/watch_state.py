"""Sees what a trace sets for a while and puts back. A hit has none of that when it logs, nor has a later memo."""

from __future__ import annotations

import contextlib
import contextvars
from collections import deque
from types import FunctionType
from typing import Any

from ..capture.introspection import closure_of, owner_of_function, owner_of_module
from .allowlist import WATCHED, RefusalError
from .describers import members_of
from .fills import ABSENT
from .layouts import layout_of
from .side_effects import Baseline
from .walk import ATOMS

_Parts = dict[Any, object]


def _parts_of(value: Any) -> _Parts:
    kind = type(value)
    if kind is list or kind is deque or kind is set:
        return {None: len(value), **dict(enumerate(value))}
    if kind is FunctionType:
        return closure_of(value) if owner_of_function(value) in WATCHED else {}
    if issubclass(kind, type):
        return members_of(value) if owner_of_module(value.__module__) in WATCHED else {}
    items: Any = ()
    with contextlib.suppress(RefusalError, AttributeError):
        items = dict.items(value) if issubclass(kind, dict) else layout_of(kind).fields(value).items()
    # By identity, since hashing a key may run the program's code.
    return {key if type(key) is str else id(key): each for key, each in list(items)}


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and id(type(one)) in ATOMS and one == other)


class PassingState:
    """The program's objects at some moments of a trace, to be held against how it leaves them."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline, self._context = baseline, contextvars.copy_context()
        self._seen: dict[tuple[int, object], list[tuple[str, object, object, str]]] = {}
        """By an object's id and a part's name, each value that the part has had, with its label, holder and line."""
        self._variables: list[tuple[str, str]] = []

    def note(self, source: str) -> None:
        for variable, value in contextvars.copy_context().items():
            if self._context.get(variable, ABSENT) is not value and not variable.name.startswith("numpy"):
                self._variables.append((variable.name, source))
        for label, holder in self._baseline.own_objects():
            read = self._baseline.reads.names.get(id(holder))
            for name, value in _parts_of(holder).items():
                earlier = self._seen.setdefault((id(holder), name), []) if read is None or name in read else None
                if earlier is not None and not (earlier and _is_same(earlier[-1][2], value)):
                    earlier.append((label, holder, value, source))

    def conclude(self) -> tuple[str, str] | None:
        """The label of something that was otherwise than it is now, and the line at which it was.

        It lets go of what it has seen, or `Baseline.change` would take that for the program's holding it.
        """
        now: dict[int, _Parts] = {}
        seen, self._seen = self._seen, {}
        for (number, name), values in seen.items():
            for label, holder, value, source in values:
                parts = now[number] = now.get(number) or _parts_of(holder)
                if not _is_same(parts.get(name, ABSENT), value):
                    is_variable = type(holder) is FunctionType
                    return (str(name) if is_variable else f"{label}.{name}" if type(name) is str else label), source
        return next(iter(self._variables), None)
