"""Sees into an object whose class is written in C, or derives from one that is. A class that is not here is refused."""

from __future__ import annotations

import _thread
import collections
import contextvars
import functools
import gc
import operator
import re
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...jax.direct import origins
from ...jax.direct.support import RefusalError

Contents = Callable[[Any], Iterable[object]]

_POINTER_BYTES = 8
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def _nothing(_: object) -> tuple[()]:
    return ()


def _attributes(*names: str) -> Contents:
    return lambda value: [getattr(value, name, None) for name in names]


def _items(kind: Any) -> Contents:
    return lambda value: [part for item in list(kind.items(value)) for part in item]


def _descriptor(value: Any) -> tuple[object, ...]:
    return (value.__name__, value.__objclass__)


def _current(variable: Any) -> list[object]:
    try:
        return [variable.get()]
    except LookupError:
        return []


def _dtype(dtype: Any) -> tuple[object, ...]:
    return dtype.name, dtype.str, dtype.names, dtype.subdtype, tuple((dtype.fields or {}).values()), dtype.metadata


@functools.cache
def _known() -> dict[int, Contents]:
    numpy = sys.modules["numpy"]
    kinds: dict[Any, Contents] = {
        **dict.fromkeys((object, _thread._local, _thread.LockType, _thread.RLock), _nothing),
        **{kind: vars(kind)["__getnewargs__"] for kind in (int, float, complex, str, bytes)},
        **{kind: kind.__iter__ for kind in (tuple, list, set, frozenset, bytearray)},
        **dict.fromkeys((types.MemberDescriptorType, types.GetSetDescriptorType), _attributes("__name__")),
        **dict.fromkeys((types.WrapperDescriptorType, types.MethodDescriptorType), _descriptor),
        **dict.fromkeys(
            (operator.itemgetter, operator.attrgetter, operator.methodcaller), lambda each: each.__reduce__()
        ),
        **dict.fromkeys((staticmethod, classmethod), _attributes("__func__")),
        **dict.fromkeys((range, slice), _attributes("start", "stop", "step")),
        dict: _items(dict),
        collections.OrderedDict: _items(collections.OrderedDict),
        collections.defaultdict: lambda value: [value.default_factory, *_items(dict)(value)],
        collections.deque: lambda value: [value.maxlen, *collections.deque.__iter__(value)],
        type(vars(Layout)["contents"]): lambda getter: getter.__reduce__()[1][:1],
        types.SimpleNamespace: _nothing,
        types.MappingProxyType: gc.get_referents,
        types.ClassMethodDescriptorType: _descriptor,
        types.MethodType: _attributes("__func__", "__self__"),
        types.MethodWrapperType: _attributes("__name__", "__self__"),
        types.GenericAlias: _attributes("__origin__", "__args__"),
        types.UnionType: _attributes("__args__"),
        property: _attributes("fget", "fset", "fdel"),
        functools.partial: _attributes("func", "args", "keywords"),
        weakref.ref: lambda reference: [weakref.ref.__call__(reference)],
        contextvars.ContextVar: _current,
        re.Pattern: _attributes("pattern", "flags"),
        numpy.ndarray: _nothing,
        numpy.dtype: _dtype,
        numpy.generic: lambda scalar: [scalar.dtype, scalar.tobytes()],
    }
    for name in ("TypeVar", "ParamSpec", "TypeVarTuple", "TypeAliasType"):
        kinds[getattr(typing, name)] = _attributes("__name__")
    return {id(kind): contents for kind, contents in kinds.items()}


class Layout(NamedTuple):
    contents: Contents
    """Of its native part."""
    base: type
    slots: list[tuple[str, Any]]
    has_dict: bool

    def fields(self, value: object) -> dict[str, object]:
        """It passes by any `__getattribute__` of the program's."""
        found = dict(self.base.__getattribute__(value, "__dict__")) if self.has_dict else {}  # type: ignore[call-arg,arg-type]
        for name, slot in self.slots:
            try:
                found[name] = slot.__get__(value)
            except AttributeError:
                continue
        return found


def is_native(kind: type) -> bool:
    return not kind.__flags__ & _HEAP_TYPE or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def layout_of(kind: type) -> Layout:
    """An instance that is any larger than its known base and its slots has state that cannot be seen."""
    known, base, slots = _known(), kind, []
    while id(base) not in known and base.__base__:
        slots += [(name, each) for name, each in vars(base).items() if type(each) is types.MemberDescriptorType]
        base = base.__base__
    is_numpys = base.__module__ == "numpy" and origins.of_module_named(kind.__module__) == "numpy"
    if kind.__basicsize__ != base.__basicsize__ + _POINTER_BYTES * len(slots) and not is_numpys:
        name = f"{kind.__module__}.{kind.__qualname__}".lstrip("_").removeprefix("builtins.")
        raise RefusalError(f"it can reach an object of type {name}, which cannot be fingerprinted")
    has_dict = bool(kind.__dictoffset__) or base is _thread._local
    return Layout(known[id(base)], base, slots, has_dict)
