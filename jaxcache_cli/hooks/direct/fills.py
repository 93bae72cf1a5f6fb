"""What a trace puts where there was nothing, such as a `cached_property` or a library's memo. A hit does the same."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .allowlist import RefusalError
from .layouts import layout_of

ABSENT = object()


class Fill(NamedTuple):
    holder: object
    key: object
    old: object
    new: object


def table_of(value: Any) -> dict[Any, object] | None:
    """A dict itself, or the one in which an instance keeps its attributes."""
    if (kind := type(value)) is dict:
        return value  # type: ignore[no-any-return]
    if not issubclass(kind, (type, FunctionType, ModuleType, dict, tuple)):
        with contextlib.suppress(RefusalError, AttributeError):
            if (layout := layout_of(kind)).has_dict:
                table = layout.base.__getattribute__(value, "__dict__")  # type: ignore[call-arg]
                return table if type(table) is dict else None
    return None


def put(holder: object, key: object, value: object) -> None:
    table: Any = table_of(holder)
    if value is ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def take_back(fills: list[Fill]) -> None:
    for holder, key, old, _ in fills:
        put(holder, key, old)


@contextlib.contextmanager
def taken_back(fills: list[Fill]) -> Iterator[None]:
    """Have things as they were before the trace, for a while."""
    take_back(fills)
    try:
        yield
    finally:
        for holder, key, _, new in fills:
            put(holder, key, new)
