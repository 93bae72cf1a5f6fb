"""How the walk takes functions, classes and modules."""

from __future__ import annotations

import abc
import collections.abc
import contextlib
import functools
import gc
import numbers
import re
import sys
import typing
from collections import OrderedDict, defaultdict
from types import CodeType, FunctionType, GenericAlias, ModuleType, SimpleNamespace, UnionType
from typing import Any

from ...jax.direct import origins
from ...jax.direct.support import RefusalError
from .. import allowed, libraries
from . import changes
from . import code as codes
from .natives import is_native
from .rows import Spot, hashed
from .walk import ATOMS, Memo, Walk, in_fixed_order

ANNOTATIONS = ("__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__")
_UNREAD_MEMBERS = frozenset(
    {"_abc_impl", "__firstlineno__", "__slotnames__", "__classdictcell__", "__dict__", "__weakref__", *ANNOTATIONS}
)
"""Python's own notes on a class."""
_IMPORT_NOTES = ("__builtins__", "__spec__", "__loader__", "__cached__", "__warningregistry__", *ANNOTATIONS)
_DISPATCH_NOTES = ("dispatch_cache", "cache_token")
"""What `singledispatch` works out from its registry."""

_DATA = (slice, range, set, frozenset, re.Pattern, functools.partial, SimpleNamespace, OrderedDict, defaultdict)
"""Of Python's own classes, those that `Annotated` may carry for the program to read."""

_mentioned: dict[int, tuple[object, object]] = {}
"""Those that cannot change. A library repeats a few large ones thousands of times."""


def defined_as(module: object, qualified_name: str) -> object:
    first, *rest = qualified_name.split(".")
    found = (origins.module_named(module) or {}).get(first)
    for name in rest:
        found = vars(found).get(name) if issubclass(type(found), type) else None
    return found


def _joined(parts: tuple[object, ...]) -> object:
    """The walk takes one text much sooner than its parts."""
    return hashed(parts).hex() if all(id(type(part)) in ATOMS for part in parts) else parts


def mention(annotation: Any) -> object:
    """An annotation may name a class that could not be walked, and that nothing uses. Another's class goes by name."""
    if known := _mentioned.get(id(annotation)):
        return known[1]
    kind = type(annotation)
    if id(kind) in ATOMS:
        return annotation
    if kind is tuple or kind is list or kind is dict:
        return _joined(tuple(map(mention, (*annotation, *annotation.values()) if kind is dict else annotation)))
    if issubclass(kind, type):
        if origins.of_module_named(annotation.__module__) == "own":
            return annotation
        parts: tuple[object, ...] = annotation.__module__, annotation.__qualname__
    elif kind is GenericAlias or kind is UnionType or kind.__module__ in ("typing", "typing_extensions"):
        name = annotation.__forward_arg__ if kind.__name__ == "ForwardRef" else None
        parts = kind.__name__, name, mention(typing.get_origin(annotation)), mention(typing.get_args(annotation))
    else:
        is_data = kind in _DATA or (kind is FunctionType and origins.of_function(annotation) == "own")
        return kind.__name__ if origins.of_module_named(kind.__module__) == "python" and not is_data else annotation
    _mentioned[id(annotation)] = annotation, _joined(parts)
    return _mentioned[id(annotation)][1]


def _annotations(owner: Any) -> object:
    if type(owner) is not FunctionType and sys.version_info < (3, 14):
        return mention(vars(owner).get("__annotations__", {}))  # Asking the class would add them to it.
    with contextlib.suppress(NameError):  # From Python 3.14 they are worked out when they are asked for.
        return mention(vars(FunctionType if type(owner) is FunctionType else type)["__annotations__"].__get__(owner))
    return None


def closure_of(function: FunctionType) -> dict[str, object]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: value for name, cell in cells for value in gc.get_referents(cell)}


def code(walk: Walk, value: CodeType) -> None:
    """The program's code is written under its file's name, so that a message can say which was edited."""
    walk.codes[id(value)] = value
    walk.rows.append((changes.label_for(value) or walk.spot.label, codes.digest_of(value)))


def function(walk: Walk, value: FunctionType) -> None:
    origin, namespace = origins.of_function(value), value.__globals__
    closure, name = closure_of(value), value.__code__.co_qualname
    spot = walk.spot
    if origin in origins.WATCHED:
        walk.spot = spot._replace(is_own=origin == "own")
        code(walk, value.__code__)
        walk.write(
            value.__qualname__, namespace.get("__name__"), _annotations(value), origin == "own" and value.__doc__
        )
        for word in libraries.MADE_FLOATS.get((str(namespace.get("__name__")), name), ()):
            closure[word] = float(number) if isinstance(number := closure.get(word), int) else number
        if origins.registered_name(namespace) is None:  # No manifest can name these globals.
            mentioned = {word for each in codes.with_inner(value.__code__) for word in each.co_names}
            closure |= {word: namespace[word] for word in sorted(mentioned) if word in namespace}
    else:
        module = str(namespace.get("__name__"))
        if not value.__code__.co_filename.startswith("<") or origins.registered_name(namespace):
            allowed.check(origin, module, name)
        walk.write(module, name)
        if origin == "jaxcache" or (not closure and defined_as(module, name) is value):
            return
        if module == "functools":
            closure = {word: each for word, each in closure.items() if word not in _DISPATCH_NOTES}
    attributes = {
        word: each for word, each in vars(value).items() if word != "_clear_cache" and word not in ANNOTATIONS
    }
    positional = reversed(value.__code__.co_varnames[: value.__code__.co_argcount])
    defaults = dict(zip(positional, reversed(value.__defaults__ or ()), strict=False))
    walk.write(value.__name__)
    walk.write_fields(defaults | (value.__kwdefaults__ or {}), "'s default for {}")
    walk.write_fields(attributes)
    if origin == "own":  # The program knows these by their own names.
        for word, each in closure.items():
            walk.add_at(Spot(word, True, 0, spot.root), each, word)
    else:
        walk.spot = spot._replace(depth=sys.maxsize)
        walk.write_fields(closure)


def native_function(walk: Walk, value: Any) -> None:
    owner = getattr(value, "__self__", None)
    if owner is not None and not issubclass(type(owner), ModuleType):
        walk.write(value.__name__, owner)
        return
    module = getattr(value, "__module__", None) or (origins.namespace_of(owner)["__name__"] if owner else "builtins")
    origin = origins.of_module_named(module)
    if origin is None or origin in origins.WATCHED:
        raise RefusalError(f"it uses {module}.{value.__name__}, which is native code")
    allowed.check(origin, module, value.__name__)
    walk.write(module, value.__name__)


def ufunc(walk: Walk, value: Any) -> None:
    """NumPy's own, or SciPy's. One from `frompyfunc` hides its function."""
    homes = (origins.module_named(name) or {} for name in ("numpy", "scipy.special"))
    if not any(home.get(value.__name__) is value for home in homes):
        raise RefusalError(f"it uses the ufunc {value.__name__}, which is native code")
    walk.write("ufunc", value.__name__)


def cached_function(walk: Walk, value: Any) -> None:
    """What `lru_cache` holds may have been worked out from other values than today's."""
    walk.write(vars(value)["__wrapped__"])
    walk.write_fields(
        {name: each for name, each in vars(value).items() if name[:2] != "__" and name != "cache_parameters"}
    )
    if (vars(value).get("__module__"), vars(value).get("__qualname__")) in libraries.PURE_MEMOS:
        return
    # It has no way to list them, but the collector sees its class, and then a table or a chain of links.
    held, info = gc.get_referents(value)[1:], type(value).cache_info(value)
    links = held[: 3 * info.currsize]
    if info.maxsize is None and type(held[0]) is dict and len(held[0]) == info.currsize:
        walk.memos.append(Memo(walk.spot, value, list(held[0].items())))
    elif all(getattr(link, "__name__", None) == "_lru_list_elem" for link in links[2::3]):
        walk.memos.append(Memo(walk.spot, value, list(zip(links[::3], links[1::3], strict=True))))
    else:
        raise RefusalError("what an lru_cache holds cannot be seen on this Python")


def _registered_with(kind: type) -> list[object]:
    dump = sys.modules["_abc"]._get_dump
    return [each() for each in dump(kind)[0]] if "_abc_impl" in vars(kind) else []


@functools.lru_cache(1)
def _standard_registrations(token: object) -> dict[int, list[str]]:
    """By the id of a class. The token changes whenever any is registered."""
    found = defaultdict(list)
    for base in (*vars(collections.abc).values(), *vars(numbers).values()):
        for each in _registered_with(base) if type(base) is abc.ABCMeta else ():
            found[id(each)].append(base.__name__)
    return found


def _registrations(kind: type) -> list[object]:
    """What `ABC.register` has done to it, or with it, which `isinstance` goes by."""
    standard = _standard_registrations(abc.get_cache_token()).get(id(kind), [])
    return [*standard, *map(mention, in_fixed_order(_registered_with(kind)))]


def class_(walk: Walk, value: type) -> None:
    module, origin = value.__module__, origins.of_module_named(value.__module__)
    walk.write(module, value.__qualname__)
    if module in libraries.NATIVE_ENUMS:
        return
    if (
        origin
        and origin not in origins.WATCHED
        and (is_native(value) or defined_as(module, value.__qualname__) is value)
    ):
        allowed.check(origin, module, value.__qualname__)
        registered = _standard_registrations(abc.get_cache_token())
        walk.write(
            *walk.sweep.rules.get(id(value), ()),
            *(name for base in value.__mro__ for name in registered.get(id(base), ())),
        )
        return
    if is_native(value):
        raise RefusalError(f"it uses {module}.{value.__qualname__}, which is native code")
    is_own = origin != "library"
    walk.spot = Spot(value.__name__, True, 0, walk.spot.root) if origin == "own" else walk.spot._replace(is_own=is_own)
    walk.write(type(value), value.__bases__, _annotations(value), *walk.sweep.rules.get(id(value), ()))
    walk.write(*_registrations(value))
    members = {name: each for name, each in vars(value).items() if name not in _UNREAD_MEMBERS}
    if type(by_value := members.get("_value2member_map_")) is dict:
        members["_value2member_map_"] = list(by_value.items())  # An enum's values must not become labels.
    if type(doc := members.get("__doc__")) is str:
        members["__doc__"] = is_own and re.sub("0x[0-9a-f]+", "", doc)  # A dataclass's shows its defaults.
    walk.write_fields(members)


def module(walk: Walk, value: ModuleType) -> None:
    namespace = origins.namespace_of(value)
    if (name := origins.registered_name(namespace)) is None:
        walk.write_fields({word: each for word, each in namespace.items() if word not in _IMPORT_NOTES})
    elif not origins.is_plain_module(value):
        raise RefusalError(f"the module {name} has a class of its own, so what is read from it cannot be seen")
    walk.write("module", name)
