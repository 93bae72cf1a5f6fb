"""Static arguments as short text. It never calls the program's `repr`, which may be slow, fail, or hold an address."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MethodType

from ...encoding import short_digest
from ...keys.masking import masked
from .origin import attribute, bytecode_digest

_LISTED = 64
_DEPTH = 3


def describe_statics(values: dict[str, object]) -> dict[str, str]:
    return {name: text for name, text, _ in islice(static_parts(values), _LISTED)}


def static_parts(values: dict[str, object], depth: int = 0) -> Iterator[tuple[str, str, object]]:
    """Name, text and value. An object that compares by value is taken apart."""
    for name, value in values.items():
        if (text := _plain_text(value, 0)) is not None:
            yield name, masked(name, text if len(text) <= 80 else f"{text[:64]}...{short_digest(text)}"), value
        elif depth < _DEPTH and (fields := _compared_fields(value)):
            yield from static_parts({f"{name}.{field}": item for field, item in fields.items()}, depth + 1)
        else:
            yield name, f"a {type(value).__name__}", value


def identities(value: object, depth: int = 0) -> int | None:
    """Stands for the parts that are equal only to themselves, and keeps none alive."""
    if isinstance(value, MethodType):
        return id(value.__self__)
    if type(value).__eq__ is object.__eq__:
        return id(value)
    if depth > _DEPTH or isinstance(value, (str, int, float)):
        return None
    parts = value if isinstance(value, (tuple, list)) else _compared_fields(value).values()
    return hash(tuple(identities(part, depth + 1) for part in islice(parts, _LISTED)))


def _compared_fields(value: object) -> dict[str, object]:
    """The attributes of an object that compares by value. Any other's may change without mattering."""
    if dataclasses.is_dataclass(kind := type(value)):
        return {field.name: attribute(value, field.name) for field in dataclasses.fields(kind) if field.compare}
    if isinstance(value, tuple):
        return dict(zip(attribute(value, "_fields") or (), value, strict=False))
    attributes = attribute(value, "__dict__") if type(value).__eq__ is not object.__eq__ else None
    # An attribute-dict is often its own `__dict__`, with keys of any type and methods of its own.
    items = dict.items(attributes) if isinstance(attributes, dict) else ()
    return {name: item for name, item in items if isinstance(name, str) and not name.startswith("_")}


def _plain_text(value: object, depth: int) -> str | None:
    if type(value) is int and value.bit_length() > 1024:
        return hex(value)  # Python refuses to write a very long one in decimal.
    if value is None or type(value) in (bool, int, float, complex, str):
        return repr(value)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if type(value) is tuple and len(value) <= 32 and depth < _DEPTH:
        items = [_plain_text(item, depth + 1) for item in value]
        return None if None in items else f"({', '.join(map(str, items))}{',' if len(items) == 1 else ''})"
    if type(value).__module__.startswith("numpy") and not attribute(value, "ndim"):
        is_text = getattr(attribute(value, "dtype"), "kind", "O") in "USOVT"
        return repr(str(value)) if is_text and not isinstance(value, type) else str(value)
    return _callable_text(value, depth) if callable(value) and depth < _DEPTH else None


def _callable_text(value: object, depth: int) -> str | None:
    if isinstance(value, functools.partial):
        given = [_plain_text(item, depth + 1) or "..." for item in (value.func, *value.args)]
        given += [f"{name}={_plain_text(item, depth + 1) or '...'}" for name, item in value.keywords.items()]
        return f"partial({', '.join(given)})"
    if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
        return f"lambda #{bytecode_digest(value.__code__)[:4]}"
    name = attribute(value, "__name__")
    return name if isinstance(name, str) else None
