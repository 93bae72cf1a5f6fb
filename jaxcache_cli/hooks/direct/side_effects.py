"""Finds a trace's side effects on Python's objects, and takes back those of our own extra trace."""

from __future__ import annotations

import contextlib
import gc
import operator
import sys
import weakref
from _thread import LockType, _local
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from inspect import getattr_static
from itertools import islice
from types import FunctionType
from typing import Any

from ..capture.introspection import unwrapped
from .allowlist import RefusalError
from .describers import ANNOTATIONS, members_of, named_parts, new_walk
from .fills import ABSENT, Fill, table_of
from .fingerprint import Roots, SeenParts, add_call, add_global, add_settings, differing_labels, read_global
from .jax.patch_scan import PatchScan
from .layouts import entries_of, flat_items, is_native, layout_of
from .reads import SeenReads, WalkStep
from .shortcut import Fact
from .walk import ArrayDigests, LruCache, Position, Rows, Walk, WalkError


class Baseline:
    """All that a trace has read, as it was when the trace first did."""

    def __init__(self, roots: Roots, scan: PatchScan, arrays: ArrayDigests) -> None:
        self._walk = new_walk(arrays, scan)
        self.reads = self._walk.reads = SeenReads()
        self._steps: list[WalkStep] = []
        self._rows = Rows()
        self._tables: list[tuple[object, dict[Any, object]]] = []
        """Each dict, and each object that has one, with a copy of it."""
        self._undo_steps: list[_Undo] | None = None
        self._noted = self._copied = 0
        self.lru_caches: list[LruCache] = []
        self.cached_codes: dict[int, LruCache] = {}
        """By the id of a function's code, the `lru_cache` that keeps what it returns."""
        self._new_entries: set[int] = set()
        self.error: WalkError | None = None
        """The first refusal. It then takes no more, unless it is keeping copies."""
        given = list({id(each): each for _, value in roots[2:] for each in _members(value)}.values())
        kinds = Counter(id(type(each)) for each in given)
        self.static_values = {id(each) for each in given if kinds[id(type(each))] == 1}
        """The ids of those that JAX has hashed already, and could not take for another."""
        self.reads.due += [lambda walk: add_call(walk, roots), add_settings]
        if type(function := roots[0][1]) is FunctionType and not vars(function):
            code = function.__code__
            for name, value in roots[2:]:
                if name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                    self.reads.follow_variable(function, name, value)
        self.catch_up()

    def add_global(self, fact: Fact) -> bool:
        """Add a global, and return whether it could. The watcher sees it set, unless through `__dict__`."""
        value, is_whole = read_global(fact), fact.detail == "__dict__"
        if fact.kind == "global" and fact.detail and not is_whole and fact[1:] != ("sys", "modules"):
            self.reads.expect(value)
        self.reads.due.append(lambda walk: add_global(walk, fact, read_global(fact) if is_whole else value))
        return self.catch_up()

    def catch_up(self) -> bool:
        """Take the steps that are due, and return whether it could."""
        walk, due = self._walk, self.reads.due
        if not due:
            return True
        try:
            while due and not (self.error and self._undo_steps is None):
                self._rows += _take(walk, step := due.popleft())
                self._steps.append(step)
                while walk.lru_caches:
                    self._add_lru_cache(walk.lru_caches.pop(0))
        except WalkError as error:
            self.error = self.error or error.with_traceback(None)
            walk.give_up()
            return False
        finally:
            due.clear()
            self._copy()
        return True

    def _add_lru_cache(self, cache: LruCache) -> None:
        self.lru_caches.append(cache)
        self.reads.due.append(partial(_add_kept, cache, tuple(value for _, value in cache.entries), True))
        if type(function := unwrapped(cache.holder)) is FunctionType:
            self.cached_codes[id(function.__code__)] = cache

    def add_new_entry(self, cache: LruCache, value: object) -> None:
        """Add what an `lru_cache` has gained. A hit would leave that unmade, and so lose any change to it."""
        self._new_entries.add(id(value))
        self.reads.due.append(partial(_add_kept, cache, value, not cache.own_name))

    def unseen_entry(self) -> str | None:
        """The label of a cache of the program's with a new entry that can change, and whose making was not seen."""
        for cache in (cache for cache in self.lru_caches if cache.own_name):
            seen = self._new_entries | {id(value) for _, value in cache.entries}
            if any(id(value) not in seen and _can_change(value) for _, value in entries_of(cache.holder)):
                return cache.label
        return None

    def is_made_again(self, fill: Fill) -> bool:
        """Whether it is a `cached_property` of a new entry, which after a hit is worked out when that is."""
        is_new = id(fill.holder) in self._new_entries and type(fill.key) is str
        return is_new and type(getattr_static(type(fill.holder), str(fill.key), None)) is cached_property

    def own_objects(self) -> Iterator[tuple[str, object]]:
        return ((place[0], self._walk.objects[place]) for place in self._walk.own_places)

    @property
    def parts(self) -> SeenParts:
        """What was read of each object that the trace has met."""
        return {id(each): self.reads.names.get(id(each)) for each in self._walk.objects.values()}

    def has_met(self, value: object) -> bool:
        return self._walk.has_met(value)

    def change(self, scan: PatchScan) -> str | None:
        """The label of what differs now."""
        walk = new_walk(self._walk.arrays, scan)
        walk.reads, self.reads.is_replaying = self.reads, True
        try:
            rows = Rows(row for step in self._steps for row in _take(walk, step))
        finally:
            self.reads.is_replaying = False
        if rows.digest != self._rows.digest:
            return next(iter(differing_labels(self._rows.notes(), rows.notes())), "an object")
        return None if self._undo_steps else self._replaced(walk)  # Our copies would pass for holders.

    def _replaced(self, walk: Walk) -> str | None:
        """The label of a named container that has given way to its like while something still holds it."""
        for (label, number), now in walk.objects.items():
            if number == 1 and type(now) in (list, dict, set) and now is not self._walk.objects[label, 1]:
                old = id(self._walk.objects[label, 1])
                ours = sum(id(each) == old for table in self._tables for each in (table[0], *table[1].values()))
                if self._walk.holders_of((label, 1)) > ours:
                    return label
        return None

    def unseen_write(self) -> str | None:
        """The name of an attribute that has been set, though no tap saw that."""
        for holder, before in self._tables:
            names = self.reads.names.get(id(holder))
            if names is not None and id(holder) not in self.reads.written_aside and type(holder) is not dict:
                now, counted = table_of(holder) or {}, named_parts(holder)
                for name in (now.keys() & counted.keys() | before.keys() - now.keys()) - names:
                    if now.get(name, ABSENT) is not before.get(name, ABSENT) and name != "__orig_class__":
                        return f"{type(holder).__qualname__}.{name}"
        return None

    def made_for(self, fills: list[Fill]) -> list[object]:
        """The new objects in those fills."""
        walk = new_walk(self._walk.arrays, self._walk.scan, is_lenient=True)
        walk.take_as_known(self._walk.objects.values())
        walk.digest_of(tuple(fill.new for fill in fills))
        return list(walk.objects.values())

    def fills(self) -> list[Fill]:
        """What has been put where there was nothing, as a memo does."""
        found = []
        for holder, before in self._tables:
            names, counted = self.reads.names.get(id(holder)), named_parts(holder)
            # By identity, since hashing a key may run the program's code.
            earlier = {key if type(key) is str else id(key): value for key, value in before.items()}
            for key, value in list((table_of(holder) or {}).items()):
                old = earlier.get(key if type(key) is str else id(key), ABSENT)
                is_counted = (names is None or key in names) and (counted is holder or key in counted)
                if is_counted and old is not value and (old is ABSENT or old is None or old is False):
                    found.append(Fill(holder, key, old, value))
        return found

    def keep_copies(self) -> None:
        """Copy each object from now on, so that `undo` can put things back as they are."""
        self._undo_steps = []
        self._copy()

    def _copy(self) -> None:
        tables = ((value, table_of(value)) for value in self._met_since(self._noted))
        self._tables += ((value, table.copy()) for value, table in tables if table is not None)
        self._noted = len(self._walk.objects)
        if self._undo_steps is not None:
            self._undo_steps += (undo for value in self._met_since(self._copied) for undo in _undoers(value))
            self._copied = self._noted

    def _met_since(self, number: int) -> list[object]:
        return list(islice(reversed(self._walk.objects.values()), len(self._walk.objects) - number))[::-1]

    def undo(self) -> None:
        for undo in self._undo_steps or ():
            undo()


def _members(value: object) -> Iterator[object]:
    yield value
    if type(value) is tuple:
        yield from (member for each in value for member in _members(each))


def _take(walk: Walk, step: WalkStep) -> Rows:
    walk.is_lenient = False
    step(walk)
    return walk.finish()


def _can_change(value: Any) -> bool:
    if (kind := type(value)) is tuple:
        return any(map(_can_change, value))
    is_plain = table_of(value) is not None and not callable(value)
    return is_plain or issubclass(kind, (*_CONTAINERS, sys.modules["numpy"].ndarray))


def _add_kept(cache: LruCache, value: object, is_lenient: bool, walk: Walk) -> None:
    """Add what an `lru_cache` holds. A trace may add to it, but not change that."""
    walk.is_lenient = is_lenient
    walk.add_at(Position(cache.label, False, sys.maxsize, cache.position.root), value)


# Taking effects back, from shallow copies.

_Undo = Callable[[], object]

_CONTAINERS = (OrderedDict, dict, set, list, deque, bytearray)
_MOST_COPIED_BYTES = 256 << 20


def _undoers(value: Any) -> Iterator[_Undo]:
    """Functions that put a value back as it is now. None of this calls the program's code."""
    kind = type(value)
    if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
        yield partial(_refill, base, value, _items(base, value))
    if kind is sys.modules["numpy"].ndarray and value.flags.writeable and value.nbytes <= _MOST_COPIED_BYTES:
        yield partial(value.__setitem__, ..., value.copy())
    elif kind is FunctionType:
        yield from _undoers(vars(value))
        for cell in value.__closure__ or ():
            yield from (partial(setattr, cell, "cell_contents", held) for held in gc.get_referents(cell))
    elif issubclass(kind, type):
        yield partial(_reset, value, members_of(value))
    elif kind is weakref.WeakKeyDictionary:
        yield from _undoers(vars(value)["data"])
    elif kind is LockType and not value.locked():
        yield lambda: value.locked() and value.release()
    elif kind not in _CONTAINERS and (kind is _local or kind.__dictoffset__ or not is_native(kind)):
        with contextlib.suppress(RefusalError, AttributeError):
            layout = layout_of(kind)
            if layout.has_dict:
                yield from _undoers(layout.base.__getattribute__(value, "__dict__"))  # type: ignore[call-arg]
            yield from (partial(_set_slot, slot, value, slot.__get__(value)) for _, slot in layout.slots)


def _items(base: Any, value: Any) -> list[Any]:
    return flat_items(base, value) if issubclass(base, dict) else [*base.__iter__(value)]


def _refill(base: Any, value: Any, items: list[Any]) -> None:
    now = _items(base, value)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    base.clear(value)
    if issubclass(base, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(value, key, item)
    else:
        (base.update if base is set else base.extend)(value, items)


def _set_slot(slot: Any, value: object, held: object) -> None:
    with contextlib.suppress(AttributeError):
        slot.__set__(value, held)


def _reset(kind: type, members: dict[str, object]) -> None:
    for name in vars(kind).keys() - members.keys() - {*ANNOTATIONS}:
        type.__delattr__(kind, name)
    for name, member in members.items():
        if vars(kind).get(name, _reset) is not member:
            type.__setattr__(kind, name, member)
