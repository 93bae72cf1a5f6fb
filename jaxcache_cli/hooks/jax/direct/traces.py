"""The traces that JAX has made of the program's functions.

JAX keeps them, and uses them inside later traces without running the function again. So a later trace depends on what
such a function read then, which no watcher sees, and which may have changed since.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from ..names import Direct
from . import origins
from .support import RefusalError
from .values import source_of

Key = int | tuple[str, int]
"""An object's id, or the file and line of a function."""

_KEPT_FOR_A_FUNCTION = 64


@dataclass(eq=False)
class Trace:
    jaxpr: Any
    """None if the function has had more than are kept."""
    watch: object
    """What was recording at the time, if anything was."""


def _layers(function: Any) -> Iterator[Any]:
    for _ in range(16):
        yield function
        kind = type(function)
        if kind is MethodType:
            yield function.__self__
            function = function.__func__
        elif issubclass(kind, functools.partial):
            function = function.func
        elif kind is FunctionType and "__wrapped__" in vars(function):
            function = function.__wrapped__
        else:
            return


def _is_foreign(value: Any) -> bool:
    if type(value) is FunctionType:
        return origins.of_function(value) in origins.WATCHED
    if type(value) is BuiltinFunctionType:  # Such as `operator.call`, which runs an argument's method.
        return True
    return callable(value) and origins.of_module_named(type(value).__module__) in origins.WATCHED


def _arguments_if_static(frame: FrameType | None) -> list[Any]:
    """The program may give its functions to a jitted one of JAX's, such as `piecewise`."""
    if frame is None or frame.f_code is not Direct.TRACE_JIT.get().__code__:
        return []
    given = frame.f_locals
    has_statics = given["ji"].static_argnums or given["ji"].static_argnames
    return [*given["args"], *given["kwargs"].values()] if has_statics else []


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind in (tuple, frozenset, list):
        return list(value)
    if kind is dict:
        return list(value.values())
    if issubclass(kind, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    is_jaxs = callable(value) and origins.of_module_named(kind.__module__) == "jax"
    return list(getattr(value, "__dict__", {}).values()) if is_jaxs and not issubclass(kind, type) else ()


def _foreign_within(values: list[Any]) -> list[Any]:
    """A partial or one of JAX's objects, such as a ufunc, may hold a function of the program's."""
    found: list[Any] = []
    for _ in range(4):
        found += filter(_is_foreign, values)
        values = [part for each in values for part in _parts(each)]
    return found


class _Thread(threading.local):
    watch: object = None


def _has_traced_the_programs() -> bool:
    return any(_is_foreign(layer) for key in Direct.KEPT_TRACES.get().cache_keys() for layer in _layers(key[0]()))


class Traces:
    """A trace is kept for as long as the object that was traced, as in JAX."""

    def __init__(self) -> None:
        if _has_traced_the_programs():
            raise RefusalError("JAX has traced a function of the program's already. Call install() earlier")
        self.is_incomplete = False
        self.keyed_flattens: dict[int, object] = {}
        """By the id of a pytree's class. JAX's registry hides them."""
        self._thread = _Thread()
        self._begun: dict[int, tuple[weakref.ref[Any], list[Key]]] = {}
        self._by_key: dict[Key, dict[int, list[Trace]]] = {}

    def probes(self) -> list[tuple[CodeType, Callable[..., None], Callable[..., None] | None]]:
        """What to call when each code starts, and when it returns."""
        tracing, old_tracing, registering = (
            inspect.unwrap(name.get()).__code__ for name in (Direct.TRACE, Direct.OLD_TRACE, Direct.REGISTER_NODE)
        )
        return [
            (tracing, self._began, self._ended),
            (old_tracing, self._began, self._ended),
            (registering, self._registered, None),
        ]

    @contextlib.contextmanager
    def watched_by(self, watch: object) -> Iterator[None]:
        self._thread.watch = watch
        try:
            yield
        finally:
            self._thread.watch = None

    def _registered(self, frame: FrameType) -> None:
        self.keyed_flattens[id(frame.f_locals["nodetype"])] = frame.f_locals["flatten_with_keys_func"]

    def _began(self, frame: FrameType) -> None:
        self._begun.pop(id(frame), None)  # Of one that ended in an error.
        given = frame.f_locals
        function = given["fun"].f if type(given["fun"]) is Direct.WRAPPED.get() else given["fun"]
        source = source_of(given["debug_info"] if "debug_info" in given else given["fun"].debug_info)
        holders = _foreign_within([*_layers(function), *_arguments_if_static(frame.f_back)])
        keys: list[Key] = list(dict.fromkeys(map(id, holders)))
        if source and not keys:
            keys.append(source)  # A function of JAX's around the program's, as in `fori_loop` or `grad`.
        if keys:
            with contextlib.suppress(TypeError):  # JAX keeps nothing either for what takes no weak reference.
                self._begun[id(frame)] = weakref.ref(function), keys

    def _ended(self, frame: FrameType, result: Any) -> None:
        reference, keys = self._begun.pop(id(frame), (None, []))
        if reference is None or (function := reference()) is None:
            return
        jaxpr = result[0].with_consts(result[2]) if len(result) == 3 else result[0]
        for key in keys:
            holders = self._by_key.setdefault(key, {})
            if id(function) not in holders:
                weakref.finalize(function, self._forget, key, id(function)).atexit = False
            kept = holders.setdefault(id(function), [])
            if len(kept) < _KEPT_FOR_A_FUNCTION:
                kept.append(Trace(jaxpr, self._thread.watch))
            elif kept[-1].jaxpr is not None or kept[-1].watch is not self._thread.watch:
                kept.append(Trace(None, self._thread.watch))

    def _forget(self, key: Key, holder: int) -> None:
        if (holders := self._by_key.get(key)) is not None and holders.pop(holder, None) is not None and not holders:
            self._by_key.pop(key, None)

    def of(self, function: Any) -> list[Trace]:
        keys: list[Key] = [id(function)]
        if type(function) is FunctionType:
            keys.append((function.__code__.co_filename, function.__code__.co_firstlineno))
        return [trace for key in keys for kept in list(self._by_key.get(key, {}).values()) for trace in kept]
