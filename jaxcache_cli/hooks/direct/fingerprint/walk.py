"""Follows all that can be reached from some values, and writes it down as plain tokens.

It calls nothing of the program's: no `repr`, no `hash`, no `==`. It does not follow a function's globals or a module's
attributes, since the manifest says which of those are read.
"""

from __future__ import annotations

import enum
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

from ...jax.direct import values
from ...jax.direct.support import RefusalError
from ...jax.direct.sweep import Sweep
from .arrays import Arrays
from .rows import Place, Rows, Spot, hashed

ATOMS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes, type(...))))
"""The ids of their classes, since hashing a class may run its metaclass's code."""

_MAX_OBJECTS = 500_000
_MAX_NAMED_FIELDS = 200
_LONGEST_INLINE = 8

Describer = Callable[["Walk", Any], None]


class Memo(NamedTuple):
    """Results that were kept, and that a trace may add to."""

    spot: Spot
    holder: object
    entries: list[tuple[object, object]]

    @property
    def label(self) -> str:
        return f"what {self.spot.label} has kept"


class WalkError(RefusalError):
    def __init__(self, reason: str, spot: Spot) -> None:
        super().__init__(reason)
        self.spot = spot


class Walk:
    def __init__(
        self, sweep: Sweep, arrays: Arrays, tested: Iterable[str], choose: Callable[[type], Describer]
    ) -> None:
        self.sweep, self.arrays, self._choose = sweep, arrays, choose
        self._tested = frozenset(tested)
        self.spot = Spot("", is_own=True)
        self.rows = Rows()
        self.objects: dict[Place, Any] = {}
        self.texts: list[str | bytes] = []
        self.codes: dict[int, CodeType] = {}
        """Of the functions that were met, if they are the program's or a library's."""
        self.memos: list[Memo] = []
        self.serial_numbers: dict[int, int] = {}
        """Each with its place in the order that they were met."""
        self.is_lenient = False
        """It then passes over what it would refuse."""
        self._tokens: dict[int, object] = {}
        self._alive: list[object] = []
        self._met: Counter[str] = Counter()
        self._waiting: deque[tuple[Spot, Any]] = deque()
        self._by_kind: dict[int, tuple[values.Recipe | None, Describer]] = {}

    def add(self, label: str, value: object, *, is_own: bool = True, name: str = "") -> None:
        self.add_at(Spot(label, is_own, 0, label), value, name)

    def add_at(self, spot: Spot, value: object, name: str = "") -> None:
        self.spot = spot
        try:
            self.rows.append((spot.label, self._named_token(name, value)))
        except RefusalError as error:
            self._refuse(error)

    def _refuse(self, error: RefusalError) -> None:
        if not self.is_lenient:
            raise WalkError(str(error), self.spot) from None

    def take_as_known(self, values: Iterable[object]) -> None:
        """Each goes by its identity, and is not followed. The caller keeps them alive."""
        self._tokens |= {id(value): id(value) for value in values}

    def finish(self, most_objects: int = sys.maxsize) -> Rows:
        """Follow all that was added, and hand over the rows since the last call."""
        while self._waiting and len(self.objects) < most_objects:
            self.spot, value = self._waiting.popleft()
            try:
                if name := self.sweep.places.get(id(value)):
                    self.write(name)
                else:
                    self._by_kind[id(type(value))][1](self, value)
            except RefusalError as error:
                self._refuse(error)
        rows, self.rows = self.rows, Rows()
        return rows

    def give_up(self) -> None:
        """On what was waiting when it refused."""
        self._waiting.clear()

    def has_other_holders(self, place: Place) -> bool:
        return sys.getrefcount(self.objects[place]) > 3  # `objects`, `_alive`, and the argument.

    def token(self, value: Any) -> object:
        """An immutable value is spelled out. Any other gets a place, so that it shows which objects are one."""
        if id(kind := type(value)) in ATOMS:
            if kind is str or kind is bytes:
                self.texts.append(value)
            return value
        if (found := self._tokens.get(id(value))) is None:
            if id(kind) not in self._by_kind:
                self._alive.append(kind)
                self._by_kind[id(kind)] = values.recipe_for(kind), self._choose(kind)
            if kind is tuple:
                found = tuple(map(self.token, value))
                found = found if len(found) <= _LONGEST_INLINE else [hashed(found)]
            elif kind is frozenset and len(value) < 2:
                found = ["frozenset", *map(self.token, value)]
            elif recipe := self._by_kind[id(kind)][0]:
                found = [hashed([recipe.name, *map(self.token, recipe.take_apart(value))])]
            else:
                found = list(self._place(value))
            self._tokens[id(value)] = found
            self._alive.append(value)
        return found

    def _place(self, value: object) -> Place:
        if len(self.objects) >= _MAX_OBJECTS:
            raise RefusalError(f"it can reach more than {_MAX_OBJECTS:,} objects, which take too long to fingerprint")
        label = self.spot.label
        self._met[label] += 1
        self.objects[place := (label, self._met[label])] = value
        self._waiting.append((self.spot, value))
        return place

    def write(self, *parts: object) -> None:
        self.rows.append((self.spot.label, list(map(self.token, parts))))

    def write_fields(self, fields: dict[Any, object], spelling: str = ".{}") -> None:
        """Near the top of the program's own values, each gets a label."""
        spot = self.spot
        if spot.names_parts and len(fields) <= _MAX_NAMED_FIELDS and all(type(name) is str for name in fields):
            self.write(*fields)
            for name, value in fields.items():
                self.spot = spot if name.startswith("__") else spot.inner(spelling.format(name))
                self.rows.append((self.spot.label, self._named_token(name, value)))
            self.spot = spot
        else:
            tokens = [(self.token(name), self._named_token(name, value)) for name, value in fields.items()]
            self.rows.append((spot.label, tokens))

    def _named_token(self, name: object, value: Any) -> object:
        """A set's order differs from run to run, unless it has only numbers. It is no matter to a mere `in`."""
        is_set = type(value) is set or type(value) is frozenset
        if not (is_set and type(name) is str and self.spot.is_own) or all(type(each) in (int, float) for each in value):
            return self.token(value)
        members = [type(value).__name__, *map(self.token, in_fixed_order(value))]
        if name not in self._tested:
            self.rows.append((f"the order of the set {self.spot.label}", list(map(self.token, value))))
        return members


def _sort_key(member: Any) -> str:
    kind = type(member)
    if id(kind) in ATOMS:
        return repr(member)
    if kind is tuple:
        return " ".join(map(_sort_key, member))
    if issubclass(kind, enum.Enum):
        return str(member._name_)
    if issubclass(kind, sys.modules["numpy"].dtype):
        return str(member)
    is_named = issubclass(kind, type) or kind is type(_sort_key)
    return f"{member.__module__}.{member.__qualname__}" if is_named else kind.__qualname__


def in_fixed_order(members: Iterable[object]) -> list[object]:
    """Where two sort alike the order may still differ, which costs a hit and no more."""
    return sorted(members, key=_sort_key)
