"""Finds a trace's side effects on Python's objects, and takes back those of our own extra trace."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import sys
import weakref
from _thread import LockType, _local
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

from .allowlist import RefusalError
from .describers import ANNOTATIONS, flat_items, is_native, layout_of, new_walk
from .fingerprint import Roots, add_call, add_global, add_settings, differing_labels, read_global
from .jax.patch_scan import PatchScan
from .shortcut import Fact
from .walk import ArrayDigests, LruCache, Position, Rows, Walk, WalkError

_WalkStep = Callable[[Walk], None]


class Baseline:
    """All that a trace has been able to reach, as it was when the trace first could."""

    def __init__(self, roots: Roots, scan: PatchScan, arrays: ArrayDigests) -> None:
        self._walk = new_walk(arrays, scan)
        self._steps: list[_WalkStep] = []
        self._rows = Rows()
        self._undo_steps: list[_Undo] | None = None
        self._copied = 0
        self.lru_caches: list[LruCache] = []
        self.error: WalkError | None = None
        """The first refusal. It then takes no more, unless it is keeping copies."""
        self._add(lambda walk: add_call(walk, roots))
        self._add(add_settings)

    def add_global(self, fact: Fact) -> bool:
        """Add a global, and return whether it could. The watcher sees it set, unless through `__dict__`."""
        value, is_whole = read_global(fact), fact.detail == "__dict__"
        return self._add(lambda walk: add_global(walk, fact, read_global(fact) if is_whole else value))

    def _add(self, step: _WalkStep) -> bool:
        walk, steps = self._walk, [step]
        try:
            while steps and not (self.error and self._undo_steps is None):
                self._rows += _take(walk, step := steps.pop())
                self._steps.append(step)
                steps += [functools.partial(_add_contents, cache) for cache in walk.lru_caches]
                self.lru_caches += walk.lru_caches
                walk.lru_caches = []
        except WalkError as error:
            self.error = self.error or error.with_traceback(None)
            walk.give_up()
            return False
        finally:
            self._copy()
        return True

    def change(self, scan: PatchScan) -> str | None:
        """The label of what differs now."""
        walk = new_walk(self._walk.arrays, scan)
        rows = Rows(row for step in self._steps for row in _take(walk, step))
        if rows.digest != self._rows.digest:
            return next(iter(differing_labels(self._rows.notes(), rows.notes())), "an object")
        return None if self._undo_steps else self._replaced(walk)  # Our copies would pass for holders.

    def _replaced(self, walk: Walk) -> str | None:
        """The label of a named container that has given way to its like while something still holds it."""
        for (label, number), now in walk.objects.items():
            is_new = number == 1 and type(now) in (list, dict, set) and now is not self._walk.objects[label, 1]
            if is_new and self._walk.has_other_holders((label, 1)):
                return label
        return None

    def keep_copies(self) -> None:
        """Copy each object from now on, so that `undo` can put things back as they are."""
        self._undo_steps = []
        self._copy()

    def _copy(self) -> None:
        if self._undo_steps is not None:
            objects = self._walk.objects.values()
            self._undo_steps += (undo for value in islice(objects, self._copied, None) for undo in _undoers(value))
            self._copied = len(objects)

    def undo(self) -> None:
        for undo in self._undo_steps or ():
            undo()


def _take(walk: Walk, step: _WalkStep) -> Rows:
    walk.is_lenient = False
    step(walk)
    return walk.finish()


def _add_contents(cache: LruCache, walk: Walk) -> None:
    """Add what an `lru_cache` held. A trace may add to it, but not change that."""
    walk.is_lenient = True
    walk.add_at(
        Position(cache.label, False, sys.maxsize, cache.position.root), tuple(value for _, value in cache.entries)
    )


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
        yield partial(_reset, value, dict(vars(value)))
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
