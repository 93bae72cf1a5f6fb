"""Sees what a trace sets for a while and puts back. A hit has none of that when it logs, nor has a later memo."""

from __future__ import annotations

import contextlib
import contextvars
from collections import deque
from operator import is_
from types import FunctionType
from typing import Any, NamedTuple

from ..capture.introspection import closure_of, owner_of_function, owner_of_module
from .allowlist import WATCHED, RefusalError
from .describers import members_of
from .fills import ABSENT
from .layouts import layout_of
from .side_effects import Baseline
from .walk import ATOMS

_Parts = dict[Any, object]
_END = object()


def _parts_of(value: Any) -> _Parts:
    kind = type(value)
    if kind is list or kind is deque or kind is set:
        return dict(enumerate([*value, _END]))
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


class _Moment(NamedTuple):
    label: str
    holder: object
    parts: _Parts
    source: str


class PassingState:
    """The program's objects at some moments of a trace, to be held against how it leaves them."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline, self._context = baseline, contextvars.copy_context()
        self._seen: dict[int, list[_Moment]] = {}
        """By an object's id, each state that it has had."""
        self._variables: list[tuple[str, str]] = []

    def note(self, source: str) -> None:
        for variable, value in contextvars.copy_context().items():
            if self._context.get(variable, ABSENT) is not value and not variable.name.startswith("numpy"):
                self._variables.append((variable.name, source))
        for label, holder in self._baseline.own_objects():
            parts, read = _parts_of(holder), self._baseline.reads.names.get(id(holder))
            parts = parts if read is None else {name: parts[name] for name in read if name in parts}
            earlier = self._seen.setdefault(id(holder), [])
            last = earlier[-1].parts if earlier else {}
            if parts.keys() != last.keys() or not all(map(is_, parts.values(), map(last.get, parts))):
                earlier.append(_Moment(label, holder, parts, source))

    def conclude(self) -> tuple[str, str] | None:
        """The label of something that was otherwise than it is now, and the line at which it was.

        It lets go of what it has seen, or `Baseline.change` would take that for the program's holding it.
        """
        seen, self._seen = self._seen, {}
        for moments in filter(None, seen.values()):
            now = _parts_of(moments[0].holder)
            for label, holder, parts, source in moments:
                for name in (name for name, value in parts.items() if not _is_same(now.get(name, ABSENT), value)):
                    is_variable = type(holder) is FunctionType
                    return (name if is_variable else f"{label}.{name}" if type(name) is str else label), source
        return next(iter(self._variables), None)
