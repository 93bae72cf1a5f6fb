"""Where an instance keeps its state. A native class that is not known here, or one that derives from it, is refused."""

from __future__ import annotations

import _thread
import collections.abc
import contextvars
import functools
import gc
import operator
import re
import sys
import types
import typing
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..capture.introspection import owner_of_module
from .allowlist import RefusalError

_Contents = Callable[[Any], Iterable[object]]

_POINTER_BYTES = 8
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def _nothing(_: object) -> tuple[()]:
    return ()


def _attributes(*names: str) -> _Contents:
    return lambda value: [getattr(value, name, None) for name in names]


def flat_items(kind: Any, mapping: Any) -> list[object]:
    """Keys and values by turns, as that base class has them."""
    return [part for item in list(kind.items(mapping)) for part in item]


def entries_of(cache: Any) -> list[tuple[object, object]]:
    """An `lru_cache`'s. It lists none, but the collector sees its class, and then a table or a chain of links."""
    held, info = gc.get_referents(cache)[1:], type(cache).cache_info(cache)
    links = held[: 3 * info.currsize]
    if info.maxsize is None and type(held[0]) is dict and len(held[0]) == info.currsize:
        return list(held[0].items())
    if all(getattr(link, "__name__", None) == "_lru_list_elem" for link in links[2::3]):
        return list(zip(links[::3], links[1::3], strict=True))
    raise RefusalError("what an lru_cache holds cannot be seen on this Python")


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
def _native_contents() -> dict[int, _Contents]:
    """By the id of each native class that is known, what gives an instance's contents."""
    numpy = sys.modules["numpy"]
    kinds: dict[Any, _Contents] = {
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
        dict: functools.partial(flat_items, dict),
        OrderedDict: functools.partial(flat_items, OrderedDict),
        defaultdict: lambda value: [value.default_factory, *flat_items(dict, value)],
        collections.deque: lambda value: [value.maxlen, *collections.deque.__iter__(value)],
        TUPLE_GETTER: lambda getter: getter.__reduce__()[1][:1],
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


class ObjectLayout(NamedTuple):
    """Where the instances of a class keep their state."""

    contents: _Contents
    """Gives what the native part of an instance holds."""
    base: type
    slots: list[tuple[str, Any]]
    has_dict: bool

    def fields(self, value: object) -> dict[str, object]:
        """An instance's attributes, past any `__getattribute__` of the program's."""
        found = dict(self.base.__getattribute__(value, "__dict__")) if self.has_dict else {}  # type: ignore[call-arg,arg-type]
        for name, slot in self.slots:
            try:
                found[name] = slot.__get__(value)
            except AttributeError:
                continue
        return found


TUPLE_GETTER = type(vars(ObjectLayout)["contents"])


def is_native(kind: type) -> bool:
    return not kind.__flags__ & _HEAP_TYPE or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def layout_of(kind: type) -> ObjectLayout:
    """A class's layout. It refuses one that is larger than its known base and its slots, as it has unseen state."""
    known, base, slots = _native_contents(), kind, []
    while id(base) not in known and base.__base__:
        slots += [(name, each) for name, each in vars(base).items() if type(each) is types.MemberDescriptorType]
        base = base.__base__
    is_numpys = base.__module__ == "numpy" and owner_of_module(kind.__module__) == "numpy"
    if kind.__basicsize__ != base.__basicsize__ + _POINTER_BYTES * len(slots) and not is_numpys:
        name = f"{kind.__module__}.{kind.__qualname__}".lstrip("_").removeprefix("builtins.")
        raise RefusalError(f"it can reach an object of type {name}, which cannot be fingerprinted")
    has_dict = bool(kind.__dictoffset__) or base is _thread._local
    return ObjectLayout(known[id(base)], base, slots, has_dict)
