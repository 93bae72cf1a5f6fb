"""Shallow copies of objects, by which the side effects of our own extra trace are taken back."""

from __future__ import annotations

import contextlib
import gc
import operator
import sys
import weakref
from _thread import LockType, _local
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from ...jax.direct.support import RefusalError
from . import natives
from .definitions import ANNOTATIONS

Undo = Callable[[], object]

_CONTAINERS = (OrderedDict, dict, set, list, deque, bytearray)
_MOST_COPIED_BYTES = 256 << 20


def undoers(value: Any) -> Iterator[Undo]:
    """None of this calls the program's code."""
    kind = type(value)
    if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
        yield partial(_refill, base, value, _items(base, value))
    if kind is sys.modules["numpy"].ndarray and value.flags.writeable and value.nbytes <= _MOST_COPIED_BYTES:
        yield partial(value.__setitem__, ..., value.copy())
    elif kind is FunctionType:
        yield from undoers(vars(value))
        for cell in value.__closure__ or ():
            yield from (partial(setattr, cell, "cell_contents", held) for held in gc.get_referents(cell))
    elif issubclass(kind, type):
        yield partial(_reset, value, dict(vars(value)))
    elif kind is weakref.WeakKeyDictionary:
        yield from undoers(vars(value)["data"])
    elif kind is LockType and not value.locked():
        yield lambda: value.locked() and value.release()
    elif kind not in _CONTAINERS and (kind is _local or kind.__dictoffset__ or not natives.is_native(kind)):
        with contextlib.suppress(RefusalError, AttributeError):
            layout = natives.layout_of(kind)
            if layout.has_dict:
                yield from undoers(layout.base.__getattribute__(value, "__dict__"))  # type: ignore[call-arg]
            yield from (partial(_set_slot, slot, value, slot.__get__(value)) for _, slot in layout.slots)


def _items(base: Any, value: Any) -> list[Any]:
    return [part for item in base.items(value) for part in item] if issubclass(base, dict) else [*base.__iter__(value)]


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
