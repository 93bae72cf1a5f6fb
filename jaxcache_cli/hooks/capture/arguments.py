"""A call's static values, fields and closure as short text, under the names that the user wrote.

It never calls the program's `repr`, which may be slow, fail, or hold an address.
"""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import inspect
import sys
import weakref
from collections.abc import Iterator, Sized
from functools import cached_property
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple, cast

from ...debug import swallowing
from ...encoding import short_digest
from ...keys.masking import masked
from ..jax.frames import CompileInputs, JaxFrames, JittedCall, frame_variables
from .introspection import (
    attribute,
    bytecode_digest,
    closure_of,
    is_elsewhere,
    layers,
    nested_code,
    source_of,
    unwrapped,
)

# Static values.

_LISTED = 64
_DEPTH = 3


def describe_statics(values: dict[str, object]) -> dict[str, str]:
    return {name: text for name, text, _ in islice(static_parts(values), _LISTED)}


def static_parts(values: dict[str, object], depth: int = 0) -> Iterator[tuple[str, str, object]]:
    """The name, text and value of each part. An object that compares by value is taken apart."""
    for name, value in values.items():
        if (text := _plain_text(value, 0)) is not None:
            yield name, masked(name, text if len(text) <= 80 else f"{text[:64]}...{short_digest(text)}"), value
        elif depth < _DEPTH and (fields := _compared_fields(value)):
            yield from static_parts({f"{name}.{field}": item for field, item in fields.items()}, depth + 1)
        else:
            yield name, f"a {type(value).__name__}", value


def identities(value: object, depth: int = 0) -> int | None:
    """A number that stands for the parts that are equal only to themselves, and keeps none alive."""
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


# The static fields of pytrees, by the names that the program has for them.

_NODES = 10_000
_LISTED_FIELDS = 128


def describe_fields(arguments: dict[str, object]) -> dict[str, str]:
    parts = ((name, text) for fields in static_fields(arguments) for name, text, _ in static_parts(fields))
    # One with no name of its own may be a class's bookkeeping.
    return dict(islice((part for part in parts if ".aux_data" not in part[0]), _LISTED_FIELDS))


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
    """Finds the names of the bare values that a node flattens to, among its attributes."""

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


# What a function reads from outside its arguments.

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_USES = ("STORE_", "RETURN_", "YIELD_", "POP_JUMP", "JUMP_IF", "GET_ITER", "BEFORE_WITH", "SETUP_WITH", "LIST_APPEND")
_LISTED_VARIABLES = 64
_LISTED_QUICKLY = 8


class _Uses(NamedTuple):
    globals: tuple[str, ...]
    read: frozenset[str]
    """The variables and attributes whose values it uses."""
    idle: frozenset[str]
    """Those that it only prints, or assigns to, such as a count of its traces."""


def _read_for_use(steps: list[tuple[str, str]]) -> Iterator[str]:
    """The names that are read, except in a statement whose value is thrown away, such as a `print`."""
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
    steps = [(each.opname, each.argval) for inner in nested_code(code) for each in dis.get_instructions(inner)]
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
    return values | closure_of(own[-1])


def closed_over(function: object) -> dict[str, object]:
    """What a function encloses, and the globals that it reads."""
    if not (own := _own_layers(function)):
        return {}
    uses, scope = _uses(own[-1].__code__), own[-1].__globals__
    values = _enclosed(function) | {name: scope[name] for name in uses.globals if name in scope}
    return {name: value for name, value in values.items() if name not in uses.idle and type(value) is not ModuleType}


def _is_inert(kind: type) -> bool:
    """Whether such an object can be looked at. With a proxy or a lazy object, that would run the program's code."""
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
    """A few of the values that a function encloses. It reads no bytecode, so it is quick."""
    return dict(islice(_texts(_enclosed(function)), _LISTED_QUICKLY))


def describe_closure(function: object) -> dict[str, str]:
    """The values that a function reads. Of a configuration object, only the fields that it names."""
    if not (values := closed_over(function)):
        return {}
    read = _uses(_own_layers(function)[-1].__code__).read
    return dict(islice((part for part in _texts(values) if read.issuperset(part[0].split(".")[1:])), _LISTED_VARIABLES))


@functools.lru_cache(maxsize=256)
def _unchanged_parameters(code: CodeType) -> tuple[str, ...]:
    """Those that still hold what they were given. None are if reading them would change the function's `locals()`."""
    if sys.version_info < (3, 13) and {"locals", "vars"} & {*code.co_names}:
        return ()
    steps = (step for inner in nested_code(code) for step in dis.get_instructions(inner))
    written = (step.argval for step in steps if step.opname.startswith(("STORE_FAST", "STORE_DEREF")))
    names = {name for each in written for name in (each if isinstance(each, tuple) else [each])}
    return tuple(name for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if name not in names)


def given_objects(entered: FrameType) -> dict[str, object]:
    """The functions and objects that a library's function was called with. Arrays are new each time anyway."""
    names = _unchanged_parameters(entered.f_code)
    values = frame_variables(entered) if names else {}
    return {name: values[name] for name in names if name in values and not hasattr(type(values[name]), "__array__")}


# The call.

_LONGEST_LIST = 4096


class UsersCall:
    """A call as the user wrote it. It holds frames, so do not keep it.

    Equinox's and NNX's own `jit` repack a call, so that JAX sees other names, or none.
    """

    def __init__(self, frames: JaxFrames) -> None:
        self.frames, self._relay = frames, frames.relay()

    @cached_property
    def _for_jax(self) -> JittedCall | None:
        return self.frames.jitted()

    @cached_property
    def _given(self) -> dict[str, object]:
        """The arguments, by the names of the user's function. Empty unless a library repacked them."""
        if self._relay and self._for_jax:
            with swallowing(TypeError, ValueError):
                signature = inspect.signature(attribute(self._relay.wrapper, "__wrapped__"))
                return dict(signature.bind(*self._relay.args, **self._relay.kwargs).arguments)
        return {}

    @cached_property
    def _given_leaves(self) -> list[tuple[str, object]]:
        trees, seen = sys.modules["jax"].tree_util, dict[int, object]()
        may_have_cycles = not (self._relay and self._relay.hides_function)

        def is_leaf(node: object) -> bool:
            # NNX's modules may refer back to each other, and JAX does not recover from flattening those.
            is_again = may_have_cycles and id(node) in seen
            seen[id(node)] = node
            return is_again or (type(node) in (list, tuple) and len(cast(Sized, node)) > _LONGEST_LIST)

        with swallowing(Exception):
            return [
                (name + trees.keystr(path).removesuffix(".value"), leaf)  # NNX keeps each array in a variable.
                for name, tree in self._given.items()
                for path, leaf in trees.tree_leaves_with_path(tree, is_leaf)
            ]
        return []

    @cached_property
    def _traced_leaves(self) -> list[Any]:
        others = list(self._for_jax.others.values()) if self._for_jax else []
        return list(sys.modules["jax"].tree_util.tree_leaves(others))

    @cached_property
    def jitted(self) -> JittedCall | None:
        if not (self._relay and self._relay.hides_function and self._for_jax and self._given):
            return self._for_jax
        function = attribute(self._relay.wrapper, "__wrapped__")
        innermost = unwrapped(function)
        traced = set(map(id, self._traced_leaves))
        # Only so many are noted, and a rate matters more than what lies deep in a model.
        statics = sorted((each for each in self._given_leaves if id(each[1]) not in traced), key=lambda s: len(s[0]))
        # Equinox rebuilds any other callable each time that it is asked, so that would always seem new.
        lasting = innermost if isinstance(innermost, FunctionType) else None
        return JittedCall(source_of(function), lasting, dict(statics), self._given, self._for_jax.keywords)

    def fields(self) -> dict[str, str]:
        """The static fields of its arguments. NNX has packed its own into one that says nothing."""
        is_packed = self._relay and not self._relay.hides_function
        return describe_fields(self.jitted.others) if self.jitted and not is_packed else {}

    def _leaves_by_name(self, compiling: CompileInputs) -> dict[str, Any]:
        names = [name for name, _, _ in compiling.arguments or () if name]
        return dict(zip(names, self._traced_leaves, strict=True)) if len(names) == len(self._traced_leaves) else {}

    def compiling(self) -> CompileInputs:
        found = self.frames.compiling()
        if not (self._relay and self._given and self.jitted and found.arguments):
            return found
        paths: dict[int, list[str]] = {}
        for path, leaf in self._given_leaves:
            paths.setdefault(id(leaf), []).append(path)
        leaves = self._leaves_by_name(found).items()
        names: dict[str | None, str] = {name: left.pop(0) for name, leaf in leaves if (left := paths.get(id(leaf)))}
        return CompileInputs(
            self.jitted.source,
            [(names.get(name, name), kind, is_used) for name, kind, is_used in found.arguments],
            {names.get(name, name): place for name, place in found.placements.items()},
            {names.get(name, name) for name in found.on_mesh},
        )

    def committed(self, compiling: CompileInputs) -> list[str] | None:
        """The arguments that are committed to their devices. None if the arrays cannot be told."""
        if not (leaves := self._leaves_by_name(compiling)):
            return None
        return [name for name, leaf in leaves.items() if attribute(leaf, "committed") is True]
