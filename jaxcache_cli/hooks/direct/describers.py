"""How the walk takes each kind of object. `describer_for` chooses the way for a class."""

from __future__ import annotations

import abc
import collections.abc
import contextlib
import dataclasses
import enum
import functools
import inspect
import logging
import numbers
import os
import pathlib
import re
import sys
import typing
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, GenericAlias, ModuleType, SimpleNamespace, UnionType
from typing import Any

from ..capture.introspection import (
    closure_of,
    defined_as,
    is_plain_module,
    module_named,
    namespace_of,
    nested_code,
    owner_of_file,
    owner_of_function,
    owner_of_module,
    registered_name,
)
from . import allowlist
from .allowlist import WATCHED, RefusalError
from .jax import values
from .jax.patch_scan import PatchScan
from .layouts import ObjectLayout, entries_of, flat_items, is_native, layout_of
from .walk import (
    ATOMS,
    ArrayDigests,
    Describer,
    Intrusion,
    LruCache,
    Position,
    Walk,
    code_digest,
    hashed,
    in_fixed_order,
    variables_of,
)

# Functions, classes and modules.

CODE_LABEL = "the code that it runs from "
ANNOTATIONS = ("__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__")
_UNREAD_MEMBERS = frozenset(
    {"_abc_impl", "__firstlineno__", "__slotnames__", "__classdictcell__", "__dict__", "__weakref__", *ANNOTATIONS}
    | allowlist.NATIVE_MEMBERS
)
"""Python's own notes on a class."""
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_UNREAD_FIELDS = ("__annotations__", "__annotate__")
_IMPORT_NOTES = ("__builtins__", "__spec__", "__loader__", "__cached__", "__warningregistry__", *ANNOTATIONS)
_DISPATCH_NOTES = ("dispatch_cache", "cache_token")
"""What `singledispatch` works out from its registry."""

_DATA = (slice, range, set, frozenset, re.Pattern, functools.partial, SimpleNamespace, OrderedDict, defaultdict)
"""Those of Python's own classes that `Annotated` may carry for the program to read."""

_mentioned: dict[int, tuple[object, object]] = {}
"""What stands for each annotation that cannot change. A library repeats a few large ones thousands of times."""


def _joined(parts: tuple[object, ...]) -> object:
    """One text for plain parts, which the walk takes much sooner."""
    return hashed(parts).hex() if all(id(type(part)) in ATOMS for part in parts) else parts


def _mention(annotation: Any) -> object:
    """What stands for an annotation. Another's class goes by name, since it may be unused and not be walkable."""
    if known := _mentioned.get(id(annotation)):
        return known[1]
    kind = type(annotation)
    if id(kind) in ATOMS:
        return annotation
    if kind is tuple or kind is list or kind is dict:
        return _joined(tuple(map(_mention, (*annotation, *annotation.values()) if kind is dict else annotation)))
    if issubclass(kind, type):
        if owner_of_module(annotation.__module__) == "own":
            return annotation
        parts: tuple[object, ...] = annotation.__module__, annotation.__qualname__
    elif kind is GenericAlias or kind is UnionType or kind.__module__ in ("typing", "typing_extensions"):
        name = annotation.__forward_arg__ if kind.__name__ == "ForwardRef" else None
        parts = kind.__name__, name, _mention(typing.get_origin(annotation)), _mention(typing.get_args(annotation))
    else:
        is_data = kind in _DATA or (kind is FunctionType and owner_of_function(annotation) == "own")
        return kind.__name__ if owner_of_module(kind.__module__) == "python" and not is_data else annotation
    _mentioned[id(annotation)] = annotation, _joined(parts)
    return _mentioned[id(annotation)][1]


def _annotations(owner: Any) -> object:
    if type(owner) is not FunctionType and sys.version_info < (3, 14):
        return _mention(vars(owner).get("__annotations__", {}))  # Asking the class would add them to it.
    with contextlib.suppress(NameError):  # From Python 3.14 they are worked out when they are asked for.
        return _mention(vars(FunctionType if type(owner) is FunctionType else type)["__annotations__"].__get__(owner))
    return None


def own_code_label(code: CodeType) -> str | None:
    """The label for code in one of the program's files, by which a message can say which was edited."""
    is_own = owner_of_file(code.co_filename) == "own" and not code.co_filename.startswith("<")
    return CODE_LABEL + os.path.basename(code.co_filename) if is_own else None


def _code(walk: Walk, value: CodeType) -> None:
    walk.codes[id(value)] = value
    walk.rows.append((own_code_label(value) or walk.position.label, code_digest(value)))


def _without_own_id(members: dict[str, object], owner: object) -> dict[str, object]:
    """A library may note an object's `id` on it, to tell it from one that has only inherited its marks."""
    return {name: ("its id",) if type(each) is int and each == id(owner) else each for name, each in members.items()}


def _function(walk: Walk, value: FunctionType) -> None:
    owner, namespace, code = owner_of_function(value), value.__globals__, value.__code__
    module = str(namespace.get("__name__"))
    if owner in WATCHED:
        walk.position = walk.position._replace(is_own=owner == "own")
        walk.write(value.__qualname__, module)
        if owner == "own":
            arguments = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _STARRED).bit_count()
            signature = variables_of(code)[:arguments], code.co_argcount, code.co_posonlyargcount, code.co_flags
            walk.rows.append((own_code_label(code) or walk.position.label, signature))
            walk.write(_annotations(value), value.__doc__)
    else:
        if not code.co_filename.startswith("<") or registered_name(namespace):
            allowlist.check(owner, module, code.co_qualname)
        walk.write(module, code.co_qualname)
        if owner == "jaxcache" or (not value.__closure__ and defined_as(module, code.co_qualname) is value):
            return
    attributes = {
        word: each for word, each in vars(value).items() if word != "_clear_cache" and word not in ANNOTATIONS
    }
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(value.__defaults__ or ()), strict=False))
    walk.write(value.__name__)
    if defaults or value.__kwdefaults__ or attributes:
        defaults |= value.__kwdefaults__ or {}
        steady = dict(zip(code.co_varnames, variables_of(code), strict=True))
        walk.write_fields({steady.get(name, name): each for name, each in defaults.items()}, "'s default for {}")
        walk.write_fields(_without_own_id(attributes, value))
    if owner not in WATCHED or walk.reads.has_run(walk, value):
        write_body(walk, value)


def write_body(walk: Walk, value: FunctionType) -> None:
    """Write what matters only if a function runs: its code, and what it closes over."""
    owner, namespace, code = owner_of_function(value), value.__globals__, value.__code__
    closure, module, position = closure_of(value), str(namespace.get("__name__")), walk.position
    if owner in WATCHED:
        _code(walk, code)
        for word in allowlist.MADE_FLOATS.get((module, code.co_qualname), ()):
            closure[word] = float(number) if isinstance(number := closure.get(word), int) else number
        if registered_name(namespace) is None:  # No manifest can name these globals.
            mentioned = {word for each in nested_code(code) for word in each.co_names}
            walk.write_fields({word: namespace[word] for word in sorted(mentioned) if word in namespace})
    elif module == "functools":
        closure = {word: each for word, each in closure.items() if word not in _DISPATCH_NOTES}
    elif module == values.SHARD_MAP:
        closure = values.as_shard_map_leaves_it(closure)
    if owner == "own":  # The program knows these by their own names.
        for word, each in closure.items():
            walk.add_at(Position(word, True, 0, position.root), each, word)
    elif owner == "library":  # Mostly what the program gave to the function that made it.
        for word, each in closure.items():
            walk.add_at(Position(f"{position.label.partition(' (')[0]} ({word})", False, 0, position.root), each, word)
    else:
        walk.position = position._replace(depth=sys.maxsize)
        walk.write_fields(closure)


def _is_of_optree(value: Any) -> bool:
    name = value.__name__
    return name.startswith(allowlist.OPTREE_PURE) and (module_named(allowlist.OPTREE) or {}).get(name) is value


def _optree(walk: Walk, value: Any) -> None:
    registry = vars(sys.modules["optree.registry"])["_NODETYPE_REGISTRY"]
    walk.write(allowlist.OPTREE, value.__name__, registry)


def _native_function(walk: Walk, value: Any) -> None:
    bound_to = getattr(value, "__self__", None)
    if _is_of_optree(value):
        _optree(walk, value)
        return
    if bound_to is not None and not issubclass(type(bound_to), ModuleType):
        walk.write(value.__name__, bound_to)
        return
    module = getattr(value, "__module__", None) or (namespace_of(bound_to)["__name__"] if bound_to else "builtins")
    owner = owner_of_module(module)
    if owner is None or owner in WATCHED:
        raise RefusalError(f"it uses {module}.{value.__name__}, which is native code")
    allowlist.check(owner, module, value.__name__)
    walk.write(module, value.__name__)


def _ufunc(walk: Walk, value: Any) -> None:
    """Write a ufunc of NumPy's or SciPy's. Any other is refused, since one from `frompyfunc` hides its function."""
    homes = (module_named(name) or {} for name in ("numpy", "scipy.special"))
    if not any(home.get(value.__name__) is value for home in homes):
        raise RefusalError(f"it uses the ufunc {value.__name__}, which is native code")
    walk.write("ufunc", value.__name__)


def _cached_function(walk: Walk, value: Any) -> None:
    """Write an `lru_cache`, and note its entries, which may have come from other values than today's."""
    walk.write(vars(value)["__wrapped__"])
    walk.write_fields(
        {name: each for name, each in vars(value).items() if name[:2] != "__" and name != "cache_parameters"}
    )
    module, name = vars(value).get("__module__"), vars(value).get("__qualname__")
    if (module, name) in allowlist.PURE_LRU_CACHES:
        return
    owner = owner_of_module(module)
    is_own = owner == "own" or (owner not in WATCHED and walk.position.is_own)
    walk.lru_caches.append(LruCache(walk.position, value, entries_of(value), f"{module}.{name}" if is_own else ""))


def _registered_with(kind: type) -> set[weakref.ref[type]]:
    return sys.modules["_abc"]._get_dump(kind)[0] if "_abc_impl" in vars(kind) else set()


@functools.lru_cache(1)
def _standard_registry(token: object) -> dict[int, list[tuple[weakref.ref[type], str]]]:
    """By a class's id, the standard ABCs that it is registered with. Any registration changes the token."""
    found = defaultdict(list)
    for base in (*vars(collections.abc).values(), *vars(numbers).values()):
        for each in _registered_with(base) if type(base) is abc.ABCMeta else ():
            found[id(each())].append((each, base.__name__))
    return found


def _standard_bases(kind: type) -> list[str]:
    # The death of a class leaves the token as it is, and another may then get its id.
    return [name for each, name in _standard_registry(abc.get_cache_token()).get(id(kind), ()) if each() is kind]


def _registrations(kind: type) -> list[object]:
    """What `ABC.register` has done to a class, or with it, which `isinstance` goes by."""
    return [*_standard_bases(kind), *map(_mention, in_fixed_order(each() for each in _registered_with(kind)))]


def members_of(kind: type) -> dict[str, Any]:
    return {name: each for name, each in vars(kind).items() if not issubclass(type(each), Intrusion)}


def _class(walk: Walk, value: type) -> None:
    module, owner = value.__module__, owner_of_module(value.__module__)
    walk.write(module, value.__qualname__)
    if module in allowlist.NATIVE_ENUMS:
        return
    if _is_of_optree(value):
        _optree(walk, value)
        return
    if owner and owner not in WATCHED and (is_native(value) or defined_as(module, value.__qualname__) is value):
        allowlist.check(owner, module, value.__qualname__)
        standard = (name for base in value.__mro__ for name in _standard_bases(base))
        walk.write(*walk.scan.rules.get(id(value), ()), *standard)
        return
    if is_native(value):
        raise RefusalError(f"it uses {module}.{value.__qualname__}, which is native code")
    is_own = owner != "library"
    if owner == "own":
        walk.position = Position(value.__name__, True, 0, walk.position.root)
    else:
        walk.position = walk.position._replace(is_own=is_own)
    walk.write(type(value), value.__bases__, _annotations(value), *walk.scan.rules.get(id(value), ()))
    walk.write(*_registrations(value))
    members = {name: each for name, each in members_of(value).items() if name not in _UNREAD_MEMBERS}
    if type(by_value := members.get("_value2member_map_")) is dict:
        members["_value2member_map_"] = list(by_value.items())  # An enum's values must not become labels.
    if type(doc := members.get("__doc__")) is str:
        members["__doc__"] = is_own and re.sub("0x[0-9a-f]+", "", doc)  # A dataclass's shows its defaults.
    walk.write_fields(_without_own_id(members, value), ".{}", _unnamed(value))


def _module(walk: Walk, value: ModuleType) -> None:
    namespace = namespace_of(value)
    if (name := registered_name(namespace)) is None:
        walk.write_fields({word: each for word, each in namespace.items() if word not in _IMPORT_NOTES})
    elif not is_plain_module(value):
        raise RefusalError(f"the module {name} has a class of its own, so what is read from it cannot be seen")
    walk.write("module", name)


# Any other object.


def describe_logger(logger: logging.Logger) -> tuple[object, ...]:
    """A logger's levels and handlers. A record that gets past is refused, so only what can be asked counts."""
    handlers = tuple((type(each).__qualname__, each.level) for each in logger.handlers)
    levels = logger.level, logger.getEffectiveLevel(), logger.disabled, logger.manager.disable
    return *levels, logger.propagate, len(logger.filters), logger.hasHandlers(), handlers


KEYS = "<keys>"
"""Stands among the parts that were read for the list of their names."""


def _fields(layout: ObjectLayout, value: object) -> dict[str, object]:
    fields, kind = layout.fields(value), type(value)
    if "__orig_class__" in fields:
        fields["__orig_class__"] = _mention(fields["__orig_class__"])
    for name in (*_UNREAD_FIELDS, *allowlist.BOOKKEEPING.get((kind.__module__, kind.__qualname__), ())):
        fields.pop(name, None)
    return fields


def _unnamed(kind: type) -> str:
    """How those attributes begin that a message leaves out. A library's private ones would tell the user nothing."""
    is_private = owner_of_module(kind.__module__) == "library" or issubclass(kind, enum.Enum)
    return "_" if is_private else "__"


def named_parts(value: Any) -> dict[str, object]:
    """What can be read by name: a dict's items, a named tuple's, or else attributes."""
    if (kind := type(value)) is dict:
        return value  # type: ignore[no-any-return]
    if issubclass(kind, tuple):
        return dict(zip(getattr(kind, "_fields", ()), tuple.__iter__(value), strict=False))
    return _fields(layout_of(kind), value)


def write_parts(walk: Walk, value: Any, names: Collection[str] | None) -> None:
    """Write those parts of an object, or with None, all of it."""
    if names is None:
        _write_whole(layout_of(type(value)), walk, value)
    elif names:
        parts = named_parts(value)
        if KEYS in names:
            walk.write(*parts)
        spelling = "[{!r}]" if type(value) is dict else ".{}"
        walk.write_fields(
            {name: parts[name] for name in sorted(names) if name in parts}, spelling, _unnamed(type(value))
        )


def _instance(layout: ObjectLayout, walk: Walk, value: Any) -> None:
    function = value.func if type(value) is functools.partial else None
    if type(function) is FunctionType and function.__name__.isidentifier() and owner_of_function(function) == "own":
        walk.position = Position(function.__name__, True, 0, walk.position.root)  # A library may have it by any name.
    walk.write(type(value), *walk.scan.rules.get(id(value), ()))
    if (names := walk.reads.parts_of(walk, value)) is None:
        _write_whole(layout, walk, value)
    else:
        write_parts(walk, value, names)


def _write_whole(layout: ObjectLayout, walk: Walk, value: Any) -> None:
    # Copying a dict would hash any key but a string.
    if layout.base is dict and all(type(key) is str for key in dict.keys(value)):
        walk.write_fields(dict(dict.items(value)), "[{!r}]")
    elif layout.base is dict:
        walk.write_items(list(dict.items(value)))
    elif (layout.base is set or layout.base is frozenset) and not walk.position.is_own:
        walk.write(*in_fixed_order(layout.contents(value)))
    elif layout.base is sys.modules["numpy"].ndarray:
        walk.write(*walk.arrays.of_numpy(value))
    elif layout.base is tuple and len(getattr(type(value), "_fields", ())) == tuple.__len__(value):
        walk.write_fields(named_parts(value))
    else:
        walk.write(*layout.contents(value))
    if layout.has_dict or layout.slots:
        walk.write_fields(_fields(layout, value), ".{}", _unnamed(type(value)))


def _refused(reason: str, walk: Walk, value: object) -> None:
    raise RefusalError(reason)


def _class_only(walk: Walk, value: object) -> None:
    walk.write(type(value))


def _jax_array(walk: Walk, value: Any) -> None:
    walk.write("array", *walk.arrays.of_jax(value))


def _jax_wrapper(walk: Walk, value: Any) -> None:
    walk.write(type(value).__name__, *values.wrapped_by(value))


def _annotation(walk: Walk, value: Any) -> None:
    """Write a type of `typing`'s. Code may call it, as in `Box[int](3)`, so the class itself is walked."""
    walk.write(_mention(value), getattr(value, "__origin__", None))


def _field(walk: Walk, value: Any) -> None:
    walk.write(*(_mention(value.type) if name == "type" else getattr(value, name) for name in value.__slots__))


def _parameter(walk: Walk, value: Any) -> None:
    walk.write(value.name, value.kind.name, value.default, _mention(value.annotation))


def _signature(walk: Walk, value: Any) -> None:
    walk.write(*value.parameters.values(), _mention(value.return_annotation))


def _path(walk: Walk, value: Any) -> None:
    walk.write(type(value), str(value))


def _logger(walk: Walk, value: logging.Logger) -> None:
    walk.write(type(value), value.name, describe_logger(value))


def _weak_keys(walk: Walk, value: Any) -> None:
    walk.write(type(value), *flat_items(weakref.WeakKeyDictionary, value))


def _serial_number(walk: Walk, value: Any) -> None:
    walk.write(type(value), walk.serial_numbers.setdefault(value.id, len(walk.serial_numbers)))


def _native_enum(walk: Walk, value: Any) -> None:
    walk.write(type(value), int(value))


@functools.cache
def _by_exact_class() -> dict[int, Describer]:
    numpy = sys.modules["numpy"]
    chosen: dict[type, Describer] = {
        FunctionType: _function,
        CodeType: _code,
        BuiltinFunctionType: _native_function,
        type(numpy.concatenate): _native_function,
        numpy.ufunc: _ufunc,
        type(_by_exact_class): _cached_function,
        dataclasses.Field: _field,
        inspect.Parameter: _parameter,
        inspect.Signature: _signature,
        pathlib.PosixPath: _path,
        pathlib.PurePosixPath: _path,
        weakref.WeakKeyDictionary: _weak_keys,
        type(os.environ): _class_only,
        type(NotImplemented): _class_only,
        type(sys.version_info): _class_only,
        type(sys.float_info): _class_only,
    }
    return {id(kind): describe for kind, describe in chosen.items()}


def _for_jaxs(kind: type) -> Describer | None:
    if values.is_outside_any_trace(kind):
        return _class_only
    if values.is_transient(kind):
        return functools.partial(_refused, "it can reach a tracer or a ref")
    if values.is_array(kind):
        return _jax_array
    if values.is_earlier_trace(kind):
        return functools.partial(_refused, "it can reach a jaxpr, such as that of jax.vjp or jax.closure_convert")
    return _jax_wrapper if values.is_wrapper(kind) else None


def describer_for(kind: type) -> Describer:
    name = kind.__module__, kind.__qualname__
    if found := _by_exact_class().get(id(kind)) or _for_jaxs(kind):
        return found
    if issubclass(kind, type):
        return _class
    if issubclass(kind, BuiltinFunctionType) or kind.__name__ == "cython_function_or_method":
        return _native_function
    if issubclass(kind, ModuleType):
        return _module
    if issubclass(kind, logging.Logger):
        return _logger
    if kind.__module__ in ("typing", "typing_extensions") and owner_of_module(kind.__module__) == "python":
        return _annotation
    if name == allowlist.SERIAL_NUMBER:
        return _serial_number
    if kind.__module__ in allowlist.NATIVE_ENUMS:
        return _native_enum
    try:
        return functools.partial(_instance, layout_of(kind))
    except RefusalError as error:
        return functools.partial(_refused, str(error))


def new_walk(
    arrays: ArrayDigests, scan: PatchScan | None = None, tested: Iterable[str] = (), *, is_lenient: bool = False
) -> Walk:
    return Walk(scan or PatchScan(), arrays, tested, describer_for, is_lenient)
