"""The static fields of a call's pytrees, by the names that the program has for them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import islice

from .origin import attribute
from .statics import static_parts

_NODES = 10_000
_LISTED = 128


def describe_fields(arguments: dict[str, object]) -> dict[str, str]:
    parts = ((name, text) for fields in static_fields(arguments) for name, text, _ in static_parts(fields))
    # One with no name of its own may be a class's bookkeeping.
    return dict(islice((part for part in parts if ".aux_data" not in part[0]), _LISTED))


def static_fields(arguments: dict[str, object]) -> Iterator[dict[str, object]]:
    """For each node of a registered class, its static data by name."""
    flatten = sys.modules["jax"].tree_util.default_registry.flatten_one_level
    pending = list(reversed(arguments.items()))
    for _ in range(_NODES):
        if not pending:
            return
        path, node = pending.pop()
        if type(node) is dict:
            pending += [
                (f"{path}[{key!r}]" if type(key) is str else f"{path}[...]", item) for key, item in node.items()
            ]
        elif type(node) is list or type(node) is tuple:
            pending += [(f"{path}[{index}]", item) for index, item in enumerate(node[:_NODES])]
        elif flat := flatten(node):
            names = _Attributes(node)
            pending += [(path + names.take(item, f"[{index}]"), item) for index, item in enumerate(flat[0])]
            yield dict(_named(flat[1], path, "", names))


class _Attributes:
    """A class flattens to bare values, which are known again by being its attributes."""

    def __init__(self, node: object) -> None:
        self._names: dict[int, list[str]] = {}
        values = attribute(node, "__dict__")
        fields = attribute(node, "_fields") if isinstance(node, tuple) else attribute(node, "__slots__")
        if not isinstance(values, dict):
            values = {name: attribute(node, name) for name in fields or ()}
        for name, value in dict.items(values):
            self._names.setdefault(id(value), []).append(name)

    def take(self, value: object, otherwise: str = "") -> str:
        return f".{names.pop(0)}" if (names := self._names.get(id(value))) else otherwise


def _named(data: object, path: str, position: str, names: _Attributes) -> Iterator[tuple[str, object]]:
    if name := names.take(data):
        yield path + name, data
    elif type(data) is tuple and position.count("[") < 2:
        for index, item in enumerate(data):
            yield from _named(item, path, f"{position}[{index}]", names)
    elif data is not None:
        yield f"{path}.aux_data{position}", data
