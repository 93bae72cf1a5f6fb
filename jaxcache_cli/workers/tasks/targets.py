"""Finds what an item of a warm spec names, and the calls to compile it for."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import JaxCacheError
from ...hooks.jax.tracing.frames import static_parameters
from ..protocol import Case, Compilable, Function
from .arguments import abstract

Pair = tuple[tuple[Any, ...], Mapping[str, Any]]
"""A call's args and kwargs."""


class MistakeError(JaxCacheError):
    """The spec is wrong, as against the user's code failing."""


def _resolve(reference: str, field: str) -> Any:
    module, _, path = reference.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name and f"{module}.".startswith(f"{error.name}."):
            raise MistakeError(f"{field}: there is no module {module!r} in the spec's folder or installed.") from None
        raise
    for name in path.split("."):
        if not hasattr(found, name):
            raise MistakeError(f"{field}: {module} has no {path!r}.")
        found = getattr(found, name)
    if not callable(found):
        raise MistakeError(f"{field}: {reference} is a {type(found).__name__}, not a function.")
    return found


class _Bound:
    """A jitted method, or a partial of a jitted function. Jitting either again would give another key."""

    def __init__(self, target: Any, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.__signature__, self.function, self.skipped = inspect.signature(target), function, len(args)
        self.lower = functools.partial(function.lower, *args, **kwargs)

    def __call__(self) -> None:
        """Only so that `inspect.signature` takes it."""


def _unbound(target: Any) -> Any:
    if inspect.ismethod(target) and hasattr(target.__func__, "lower"):
        return _Bound(target, target.__func__, (target.__self__,), {})
    if isinstance(target, functools.partial) and hasattr(target.func, "lower"):
        return _Bound(target, target.func, target.args, target.keywords)
    return target


def _jitted(item: Function) -> Any:
    target, options = _unbound(_resolve(item["target"], "target")), item["jit"]
    if hasattr(target, "lower"):
        if options:
            raise MistakeError(f"{next(iter(options))}: the target is jitted already, and has its own options.")
        return target
    for field, value in options.items():
        try:
            sys.modules["jax"].jit(target, **{field: value})
        except (TypeError, ValueError) as error:
            raise MistakeError(f"{field}: {error}") from None
    try:
        return sys.modules["jax"].jit(target, **options)
    except ValueError as error:
        raise MistakeError(f"{' and '.join(options)}: {error}") from None


def _check_binding(function: Any, args: list[Any], kwargs: Mapping[str, Any]) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    field = "kwargs"
    try:
        signature.bind_partial(**kwargs)
        field = "args"
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise MistakeError(f"{field}: {error}. The function takes {signature}.") from None


def _written_case(function: Any, case: Case) -> Pair:
    args, kwargs = case["args"], case["kwargs"]
    _check_binding(function, args, kwargs)
    jitted, skipped = (function.function, function.skipped) if isinstance(function, _Bound) else (function, 0)
    statics = static_parameters(jitted)

    def positional(index: int) -> Any:
        is_static = statics and (index + skipped in statics[0] or index - len(args) in statics[0])
        return abstract(args[index], f"args[{index}]", is_static=is_static)

    def keyword(name: str) -> Any:
        return abstract(kwargs[name], f"kwargs.{name}", is_static=statics and name in statics[1])

    try:
        return tuple(map(positional, range(len(args)))), {name: keyword(name) for name in kwargs}
    except JaxCacheError as error:
        raise MistakeError(str(error)) from None


def _exported_case(exported: Any, function: Any, case: Case) -> Pair:
    jax = sys.modules["jax"]
    if exported.nr_devices > 1:
        raise MistakeError(f"inputs: needed to give shardings, as the artifact is for {exported.nr_devices} devices.")
    if case["args"] or case["kwargs"]:
        args, kwargs = _written_case(function, case)
        given = len(jax.tree_util.tree_leaves((args, kwargs)))
        if given != len(exported.in_avals):
            raise MistakeError(f"args: {given} arrays are given, and the artifact takes {len(exported.in_avals)}.")
        return args, kwargs
    for value in exported.in_avals:
        if not all(isinstance(size, int) for size in value.shape):
            raise MistakeError(f"args: needed, because the artifact has the symbolic shape {value.str_short()}.")
    shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in exported.in_avals]
    args, kwargs = jax.tree_util.tree_unflatten(exported.in_tree, shapes)
    return args, kwargs


def prepare(item: Compilable, case: Case) -> tuple[Any, Callable[[], Any]]:
    """Return the jitted function, and a way to get its (args, kwargs) pairs."""
    exported = None
    if item["kind"] == "exported":
        with open(item["path"], "rb") as file:
            exported = importlib.import_module("jax.export").deserialize(bytearray(file.read()))
        function = sys.modules["jax"].jit(exported.call)
    else:
        function = _jitted(item)
    if item["inputs"]:
        return function, _resolve(item["inputs"], "inputs")
    pair = _exported_case(exported, function, case) if exported else _written_case(function, case)
    return function, lambda: [pair]
