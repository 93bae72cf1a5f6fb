"""How the walk takes any other object, and which way it chooses for each class."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
import os
import pathlib
import sys
import weakref
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from ...jax.direct import origins, values
from ...jax.direct.support import RefusalError
from .. import libraries
from . import definitions, natives
from .definitions import mention
from .surroundings import describe_logger
from .walk import Describer, Walk, in_fixed_order


def _instance(layout: natives.Layout, walk: Walk, value: Any) -> None:
    kind = type(value)
    walk.write(kind, *walk.sweep.rules.get(id(value), ()))
    if layout.base is dict:
        walk.write_fields(dict(dict.items(value)), "[{!r}]") if _has_plain_keys(value) else walk.write(
            *layout.contents(value)
        )
    elif (layout.base is set or layout.base is frozenset) and not walk.spot.is_own:
        walk.write(*in_fixed_order(layout.contents(value)))
    elif layout.base is sys.modules["numpy"].ndarray:
        walk.write(*walk.arrays.of_numpy(value))
    elif layout.base is tuple and len(names := getattr(kind, "_fields", ())) == tuple.__len__(value):
        walk.write_fields(dict(zip(names, layout.contents(value), strict=True)))
    else:
        walk.write(*layout.contents(value))
    if layout.has_dict or layout.slots:
        fields = layout.fields(value)
        if "__orig_class__" in fields:
            fields["__orig_class__"] = mention(fields["__orig_class__"])
        for name in (*_LEFT_OUT, *libraries.BOOKKEEPING.get((kind.__module__, kind.__qualname__), ())):
            fields.pop(name, None)
        walk.write_fields(fields)


_LEFT_OUT = ("__annotations__", "__annotate__")


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    """Copying it would hash any other."""
    return all(type(key) is str for key in dict.keys(value))


def _refused(reason: str, walk: Walk, value: object) -> None:
    raise RefusalError(reason)


def _class_only(walk: Walk, value: object) -> None:
    walk.write(type(value))


def _jax_array(walk: Walk, value: Any) -> None:
    walk.write("array", *walk.arrays.of_jax(value))


def _jax_wrapper(walk: Walk, value: Any) -> None:
    walk.write(type(value).__name__, *values.wrapped_by(value))


def _annotation(walk: Walk, value: Any) -> None:
    """Code may call it, as in `Box[int](3)`, so the class itself is walked."""
    walk.write(mention(value), getattr(value, "__origin__", None))


def _field(walk: Walk, value: Any) -> None:
    walk.write(*(mention(value.type) if name == "type" else getattr(value, name) for name in value.__slots__))


def _parameter(walk: Walk, value: Any) -> None:
    walk.write(value.name, value.kind.name, value.default, mention(value.annotation))


def _signature(walk: Walk, value: Any) -> None:
    walk.write(*value.parameters.values(), mention(value.return_annotation))


def _path(walk: Walk, value: Any) -> None:
    walk.write(type(value), str(value))


def _logger(walk: Walk, value: logging.Logger) -> None:
    walk.write(type(value), value.name, describe_logger(value))


def _weak_keys(walk: Walk, value: Any) -> None:
    walk.write(type(value), *(part for item in list(weakref.WeakKeyDictionary.items(value)) for part in item))


def _flag(flag: Any) -> tuple[object, ...]:
    return tuple(item for item in vars(flag).items() if item[0] not in libraries.FLAG_MACHINERY)


def _flags(walk: Walk, value: Any) -> None:
    fields = vars(value)
    flags = sorted(fields["__flags"].items())
    walk.write(type(value), fields["__flags_parsed"], *in_fixed_order({type(flag) for _, flag in flags}))
    walk.write_fields({name: _flag(flag) for name, flag in flags if not values.is_setting(name)})


def _serial_number(walk: Walk, value: Any) -> None:
    walk.write(type(value), walk.serial_numbers.setdefault(value.id, len(walk.serial_numbers)))


def _native_enum(walk: Walk, value: Any) -> None:
    walk.write(type(value), int(value))


@functools.cache
def _by_exact_class() -> dict[int, Describer]:
    numpy = sys.modules["numpy"]
    chosen: dict[type, Describer] = {
        FunctionType: definitions.function,
        CodeType: definitions.code,
        BuiltinFunctionType: definitions.native_function,
        type(numpy.concatenate): definitions.native_function,
        numpy.ufunc: definitions.ufunc,
        type(_by_exact_class): definitions.cached_function,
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


def choose(kind: type) -> Describer:
    name = kind.__module__, kind.__qualname__
    if found := _by_exact_class().get(id(kind)) or _for_jaxs(kind):
        return found
    if issubclass(kind, type):
        return definitions.class_
    if issubclass(kind, BuiltinFunctionType) or kind.__name__ == "cython_function_or_method":
        return definitions.native_function
    if issubclass(kind, ModuleType):
        return definitions.module
    if issubclass(kind, logging.Logger):
        return _logger
    if kind.__module__ in ("typing", "typing_extensions") and origins.of_module_named(kind.__module__) == "python":
        return _annotation
    if name == libraries.FLAG_VALUES:
        return _flags
    if name == libraries.SERIAL_NUMBER:
        return _serial_number
    if kind.__module__ in libraries.NATIVE_ENUMS:
        return _native_enum
    try:
        return functools.partial(_instance, natives.layout_of(kind))
    except RefusalError as error:
        return functools.partial(_refused, str(error))
