"""Which parts of the program's objects a trace has read so far. Only those go into its fingerprint.

An object is *partial* while each read of it is seen, and otherwise whole. An instance's class reports its reads. A
record, which is a dict, a named tuple, a `SimpleNamespace` or a `threading.local`, is partial only if `lookahead`
follows each way to it.
"""

from __future__ import annotations

import argparse
import enum
from _thread import _local
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

from ..capture.introspection import closure_of, owner_of_module
from .allowlist import WATCHED
from .describers import KEYS, named_parts, write_body, write_parts
from .layouts import TUPLE_GETTER, is_native, layout_of
from .lookahead import Path, paths_of, paths_of_keyword
from .shortcut import EVERY_FUNCTION
from .walk import Position, Reads, Walk

WalkStep = Callable[[Walk], None]
TAPPED = ("__getattribute__", "__setattr__", "__delattr__")

_BYPASSES = (object.__getattribute__, vars(object).get("__getstate__"))


def is_record(value: Any) -> bool:
    kind = type(value)
    if kind is dict or kind is SimpleNamespace or kind is _local:
        return all(type(key) is str for key in (value if kind is dict else vars(value)))
    is_plain_tuple = issubclass(kind, tuple) and kind.__getattribute__ is tuple.__getattribute__
    return is_plain_tuple and not kind.__dictoffset__ and len(getattr(kind, "_fields", ())) == tuple.__len__(value) > 0


def _is_field(kind: type, name: str) -> bool:
    if kind is SimpleNamespace or kind is _local:
        return not name.startswith("__")
    fields: Any = getattr(kind, "_fields", ())
    getter: Any = name in fields and getattr(kind, name)
    return type(getter) is TUPLE_GETTER and getter.__reduce__()[1][0] == fields.index(name)


class SeenReads(Reads):
    """A baseline's walk takes only what each object is. Each first read adds a step to `due`, which takes that part."""

    def __init__(self) -> None:
        self.names: dict[int, set[str] | None] = {}
        """By id, the names that were read of each object that has been partial. None if it is no longer."""
        self.ran: set[str] = set()
        self.due: deque[WalkStep] = deque()
        self.is_replaying = False
        self.classes: dict[int, type | None] = {}
        """By id, each class that was met, if its instances can be partial."""
        self.on_class: Callable[[type], None] | None = None
        self._objects: dict[int, Any] = {}
        self._positions: dict[int, Position] = {}
        self._unrun: dict[str, list[tuple[FunctionType, Position]]] = defaultdict(list)
        self._followed: Counter[int] = Counter()
        """By id, the ways to a record that are followed, and that the walk has yet to take."""
        self._whole: set[int] = set()
        self._bypassed_slots: set[str] = set()
        self._is_blind = False
        self._keywords: list[object] | None = []
        """Those of each `partial`, until some code may look at them."""
        self.written_aside: set[int] = set()
        """The objects that have been changed by what is no part of the trace, such as a handler."""

    def is_partial(self, value: object) -> bool:
        return self.names.get(id(value)) is not None

    # What the walk asks.

    def parts_of(self, walk: Walk, value: Any) -> Collection[str] | None:
        if not self.is_replaying and id(value) not in self.names and self._can_tap(type(value)):
            self._begin(value)
        if type(value) is partial and type(value.func) is FunctionType and not self.is_replaying:
            self._follow_keywords(value.func, value.keywords)
        if id(value) not in self.names:
            return None
        self._positions.setdefault(id(value), walk.position)
        walk.write(id(value))  # Nothing else would tell it from another of its class.
        return ()

    def has_run(self, walk: Walk, function: FunctionType) -> bool:
        walk.write(id(function))
        if not self.is_replaying:
            name = function.__code__.co_qualname
            self._unrun[name].append((function, walk.position))
            if name in self.ran or EVERY_FUNCTION in self.ran:
                self.run(name)
        return False

    def reach(self, value: object) -> None:
        if self.is_replaying:
            return
        if self._followed.get(id(value)):
            self._followed[id(value)] -= 1
        elif issubclass(type(value), (dict, tuple, SimpleNamespace, _local)):
            self._whole.add(id(value))
            self.read_all(value)
        elif value is _BYPASSES[0] or value is _BYPASSES[1]:
            self.go_blind()

    def _follow_keywords(self, function: FunctionType, keywords: dict[str, object]) -> None:
        if self._keywords is None:
            return
        self._keywords.append(keywords)
        self.expect(keywords)
        for name in [KEYS, *keywords] if self.is_followed(keywords) else ():
            self.follow(self.read(keywords, name), paths_of_keyword(function, name))

    def _begin(self, value: object) -> None:
        self.names[id(value)], self._objects[id(value)] = set(), value

    def _can_tap(self, kind: Any) -> bool:
        if id(kind) not in self.classes:
            layout = layout_of(kind)
            is_plain = layout.base is object and not is_native(kind) and not issubclass(kind, enum.Enum)
            is_known = kind is argparse.Namespace or owner_of_module(kind.__module__) in WATCHED
            can = is_plain and is_known and kind.__getattribute__ is object.__getattribute__
            can = can and all(vars(kind).get(name) is not vars(object)[name] for name in TAPPED)
            self.classes[id(kind)] = kind if can and self._bypassed_slots.isdisjoint(dict(layout.slots)) else None
            if self.classes[id(kind)] and self.on_class:
                self.on_class(kind)
        return self.classes[id(kind)] is not None and not self._is_blind

    # What the watch tells.

    def expect(self, value: object) -> None:
        """Say that a step is about to reach this value by a way that is followed."""
        if not (self._is_blind or id(value) in self._whole) and (id(value) in self.names or is_record(value)):
            if id(value) not in self.names:
                self._begin(value)
            self._followed[id(value)] += 1

    def is_followed(self, value: object) -> bool:
        """Whether it is a partial record, so that each load of it must be looked at."""
        return self.is_partial(value) and not self.classes.get(id(type(value)))

    def read(self, holder: object, name: str, *, is_followed: bool = True) -> object:
        """Note a part of a partial object, and return it."""
        value, names = named_parts(holder).get(name), self.names[id(holder)]
        if names is not None and name not in names:
            names.add(name)
            if is_followed:
                self.expect(value)
            self.due.append(partial(self._write, holder, (name,)))
        return value

    def read_all(self, holder: object) -> None:
        if self.is_partial(holder):
            self.names[id(holder)] = None
            self.due.append(partial(self._write, holder, None))

    def _write(self, holder: object, names: Collection[str] | None, walk: Walk) -> None:
        walk.position = self._positions[id(holder)]
        walk.guarded(write_parts, holder, names)

    def follow(self, value: object, paths: list[Path], *, is_as_dict: bool = False) -> None:
        """Note what those paths read of a record, or of an instance's `__dict__`."""
        for path in paths:
            self._follow(value, path, is_as_dict)

    def _follow(self, value: object, path: Path, is_as_dict: bool) -> None:
        for kind, name, is_variable in path:
            if not (self.is_partial(value) if is_as_dict else self.is_followed(value)) or kind == "nothing":
                return
            is_dict = is_as_dict or type(value) is dict
            # A manifest spells out the names, and one that is no key may be a secret.
            if is_dict and (kind == "keys" or (kind == "item" and is_variable and name not in named_parts(value))):
                self.read(value, KEYS, is_followed=False)
                return
            if not (kind == "item" if is_dict else kind == "attribute" and _is_field(type(value), name)):
                break
            value, is_as_dict = self.read(value, name), False
        if is_as_dict or self.is_followed(value):
            self.read_all(value)

    def follow_variable(self, function: FunctionType, name: str, value: object) -> None:
        self.expect(value)
        if self.is_followed(value):
            self.follow(value, paths_of(function, name))

    def run(self, name: str) -> None:
        """Note that a function of this qualified name is starting, and so may read its closure."""
        self.ran.add(name)
        for function, position in self._unrun.pop(name, ()):
            self.due.append(partial(_write_body, function, position))
            for word, value in closure_of(function).items():
                self.follow_variable(function, word, value)

    def bypass_slots(self, names: Collection[str]) -> None:
        """Note names that may be read through `super()`, which takes a slot past its class."""
        self._bypassed_slots.update(names)
        slots = (layout_of(kind).slots for kind in self.classes.values() if kind and hasattr(kind, "__slots__"))
        if "__dict__" in names or any(name in names for each in slots for name, _ in each):
            self.go_blind()

    def read_keywords(self) -> None:
        for keywords in self._keywords or ():
            self.read_all(keywords)
        self._keywords = None

    def run_all(self) -> None:
        for name in [EVERY_FUNCTION, *self._unrun]:
            self.run(name)

    def go_blind(self) -> None:
        """Count all of each object, since the trace has a way to read any of them unseen."""
        self._is_blind = True
        for value in list(self._objects.values()):
            self.read_all(value)


def _write_body(function: FunctionType, position: Position, walk: Walk) -> None:
    walk.position = position
    walk.guarded(write_body, function)
