"""What one of the program's functions reads from outside its arguments."""

from __future__ import annotations

import contextlib
import dis
import functools
import re
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from ...encoding import short_digest
from .origin import is_elsewhere, layers
from .statics import static_parts

_LISTED = 64
_LISTED_QUICKLY = 8
_LONGEST_QUOTED = 14


class _Uses(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    written: frozenset[str]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


@functools.lru_cache(maxsize=256)
def _uses(code: CodeType) -> _Uses:
    steps = [(each.opname, each.argval) for each in _instructions(code)]
    return _Uses(
        tuple(dict.fromkeys(name for step, name in steps if step == "LOAD_GLOBAL")),
        frozenset(name for step, name in steps if step in ("LOAD_ATTR", "LOAD_METHOD")),
        frozenset(name for step, name in steps if step in ("STORE_GLOBAL", "STORE_DEREF")),
    )


def _own_layers(function: object) -> list[FunctionType]:
    found = (layer for layer in layers(function) if isinstance(layer, FunctionType))
    return [layer for layer in found if not is_elsewhere(layer.__code__.co_filename)]


def _enclosed(function: object) -> dict[str, object]:
    """What a `partial` binds, and the variables of the functions around it."""
    values: dict[str, object] = {}
    if not (own := _own_layers(function)):
        return values
    for layer in layers(function):
        if isinstance(layer, functools.partial):
            values |= dict(zip(own[-1].__code__.co_varnames, layer.args, strict=False)) | layer.keywords
    for name, cell in zip(own[-1].__code__.co_freevars, own[-1].__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not bound yet.
            values[name] = cell.cell_contents
    return values


def closed_over(function: object) -> dict[str, object]:
    """With the globals that it reads, and without what it assigns to, such as a count of its traces."""
    if not (own := _own_layers(function)):
        return {}
    uses, scope = _uses(own[-1].__code__), own[-1].__globals__
    values = _enclosed(function) | {name: scope[name] for name in uses.globals if name in scope}
    return {name: value for name, value in values.items() if name not in uses.written and type(value) is not ModuleType}


def _texts(values: dict[str, object]) -> Iterator[tuple[str, str]]:
    """A long string is no part of a program, and may be a secret that a callback uses."""
    for name, text, _ in static_parts(values):
        yield name, f"#{short_digest(text)}" if len(text) > _LONGEST_QUOTED and re.search("['\"]", text) else text


def describe_enclosed(function: object) -> dict[str, str]:
    """Quicker than `describe_closure`, since it reads no bytecode."""
    return dict(islice(_texts(_enclosed(function)), _LISTED_QUICKLY))


def describe_closure(function: object) -> dict[str, str]:
    """Of a configuration object, only the fields that the function names."""
    if not (values := closed_over(function)):
        return {}
    read = _uses(_own_layers(function)[-1].__code__).attributes
    return dict(islice((part for part in _texts(values) if read.issuperset(part[0].split(".")[1:])), _LISTED))
