"""What one of the program's functions reads from outside its arguments."""

from __future__ import annotations

import contextlib
import dis
import functools
import weakref
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FunctionType, ModuleType, WrapperDescriptorType
from typing import NamedTuple

from ...debug import swallowing
from .origin import is_elsewhere, layers
from .statics import static_parts

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_USES = ("STORE_", "RETURN_", "YIELD_", "POP_JUMP", "JUMP_IF", "GET_ITER", "BEFORE_WITH", "SETUP_WITH", "LIST_APPEND")
_LISTED = 64
_LISTED_QUICKLY = 8


class _Uses(NamedTuple):
    globals: tuple[str, ...]
    read: frozenset[str]
    """Variables and attributes."""
    idle: frozenset[str]
    """Those that it only prints, or assigns to, such as a count of its traces."""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _read_for_use(steps: list[tuple[str, str]]) -> Iterator[str]:
    """A statement whose value is thrown away, such as a `print`, puts nothing in the program."""
    pending: list[str] = []
    for step, name in steps:
        if step in _LOADS:
            pending.append(name)
        elif step == "POP_TOP":
            pending.clear()
        elif step.startswith(_USES):
            yield from pending
            pending.clear()


@functools.lru_cache(maxsize=256)
def _uses(code: CodeType) -> _Uses:
    steps = [(each.opname, each.argval) for each in _instructions(code)]
    read = frozenset(_read_for_use(steps))
    written = {name for step, name in steps if step in ("STORE_GLOBAL", "STORE_DEREF")}
    return _Uses(
        tuple(dict.fromkeys(name for step, name in steps if step == "LOAD_GLOBAL")),
        read,
        frozenset(name for step, name in steps if step in _LOADS and name not in read) | written,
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
    """With the globals that it reads."""
    if not (own := _own_layers(function)):
        return {}
    uses, scope = _uses(own[-1].__code__), own[-1].__globals__
    values = _enclosed(function) | {name: scope[name] for name in uses.globals if name in scope}
    return {name: value for name, value in values.items() if name not in uses.idle and type(value) is not ModuleType}


def _is_inert(kind: type) -> bool:
    """Merely looking at a proxy or a lazy object would run the program's code."""
    is_disguised = any("__class__" in vars(base) for base in kind.__mro__[:-1])
    return (
        isinstance(kind.__getattribute__, WrapperDescriptorType) and not is_disguised and kind not in weakref.ProxyTypes
    )


def _texts(values: dict[str, object]) -> Iterator[tuple[str, str]]:
    for variable, value in values.items():
        with swallowing(Exception):
            for name, text, _ in static_parts({variable: value}) if _is_inert(type(value)) else ():
                yield name, text


def describe_enclosed(function: object) -> dict[str, str]:
    """Quicker than `describe_closure`, since it reads no bytecode."""
    return dict(islice(_texts(_enclosed(function)), _LISTED_QUICKLY))


def describe_closure(function: object) -> dict[str, str]:
    """Of a configuration object, only the fields that the function names."""
    if not (values := closed_over(function)):
        return {}
    read = _uses(_own_layers(function)[-1].__code__).read
    return dict(islice((part for part in _texts(values) if read.issuperset(part[0].split(".")[1:])), _LISTED))
