"""`forbid_compiles`: makes a request after warm-up an error, or a line in the log."""

from __future__ import annotations

import functools
import inspect
import logging
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar, cast

from ..debug import swallowing
from ..errors import JaxCacheError
from ..hooks.jax.timers import CompileInterceptor
from ..words import printable
from .program import interruptible

F = TypeVar("F", bound=Callable[..., Any])

_REMEMBERED = 100_000
_log = logging.getLogger("jaxcache")
_logged: dict[str, object] = {}
"""The programs that were logged, the oldest first."""


def _is_first_time(program: str) -> bool:
    mark = object()
    is_first = _logged.setdefault(program, mark) is mark
    if len(_logged) > _REMEMBERED:
        _logged.pop(next(iter(_logged)), None)
    return is_first


@interruptible
def _message(label: str, frame: FrameType, is_strict: bool) -> str | None:
    from ..explainer.guard import UnexpectedCompile

    verb = "would compile" if is_strict else "compiles"
    with swallowing(Exception):
        request = UnexpectedCompile(label, frame)
        return request.describe(verb) if is_strict or _is_first_time(request.program()) else None
    return f"{label} {verb}."


@dataclass(frozen=True, eq=False)
class _Entered:
    guard: object
    thread: int
    is_strict: bool


_around: ContextVar[tuple[_Entered, ...]] = ContextVar("jaxcache_guards", default=())
"""The guards around the running code, the innermost last. A task inherits them, and may outlive them."""


class _ActiveGuards:
    """The guards that are in force, and which of them decides for a thread or a task."""

    def __init__(self) -> None:
        self._in_force: tuple[_Entered, ...] = ()
        self._interceptor: CompileInterceptor | None = None
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._forked)

    def _own(self) -> tuple[_Entered, ...]:
        return tuple(each for each in _around.get() if each in self._in_force)

    def enter(self, guard: object, *, is_strict: bool) -> None:
        entered = _Entered(guard, threading.get_ident(), is_strict)
        with self._lock:
            self._interceptor = self._interceptor or CompileInterceptor(self._intercepted)
            self._in_force += (entered,)
        _around.set((*self._own(), entered))

    def leave(self, guard: object) -> None:
        """End a guard. It may have been entered elsewhere, as when a server starts in one task and stops in another."""
        with self._lock:
            left = next((each for each in reversed(self._in_force + self._own()) if each.guard is guard), None)
            self._in_force = tuple(each for each in self._in_force if each is not left)
            if self._interceptor and not self._in_force:
                self._interceptor.remove()
                self._interceptor = None
        _around.set(self._own())

    def _intercepted(self, label: str, frame: FrameType) -> None:
        # Code goes by the innermost guard around it or, with none, by the strictest anywhere.
        deciding = self._own()[-1:] or self._in_force
        is_strict = any(each.is_strict for each in deciding)
        if deciding and (message := _message(label, frame, is_strict)):
            if is_strict:
                raise JaxCacheError(printable(message))
            _log.warning("jaxcache: warning: %s", printable(message))

    def _forked(self) -> None:
        # The other threads are gone, and would never leave theirs.
        self._lock = threading.RLock()
        self._in_force = tuple(each for each in self._in_force if each.thread == threading.get_ident())


_guards = _ActiveGuards()


class Guard:
    """What `forbid_compiles` returns: a context manager, and a decorator."""

    def __init__(self, *, is_strict: bool) -> None:
        self._is_strict = is_strict

    def __enter__(self) -> None:
        _guards.enter(self, is_strict=self._is_strict)

    def __exit__(self, *_: object) -> None:
        _guards.leave(self)

    def __call__(self, function: F) -> F:
        # A coroutine or a generator does its work after the call has returned, so each has a wrapper of its kind.
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            items = function(*args, **kwargs)
            resume, value = items.send, None
            while True:
                try:
                    with self:
                        item = resume(value)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, value = items.send, (yield item)
                except BaseException as error:
                    resume, value = items.throw, error

        async def stream(*args: Any, **kwargs: Any) -> Any:
            items = function(*args, **kwargs)
            resume, value = items.asend, None
            while True:
                try:
                    with self:
                        item = await resume(value)
                except StopAsyncIteration:
                    return
                try:
                    resume, value = items.asend, (yield item)
                except BaseException as error:
                    resume, value = items.athrow, error

        kinds: dict[Callable[[object], bool], Callable[..., Any]] = {
            inspect.isgeneratorfunction: generator,
            inspect.iscoroutinefunction: coroutine,
            inspect.isasyncgenfunction: stream,
        }
        wrapper = next((wrapper for is_kind, wrapper in kinds.items() if is_kind(function)), plain)
        return cast(F, functools.wraps(function)(wrapper))


def forbid_compiles(*, warn: bool = False) -> Guard:
    """A context manager and a decorator. Inside it a new request, on any thread, raises `JaxCacheError`.

    With `warn`, each new program is logged once instead. It needs neither `install` nor a cache.
    """
    return Guard(is_strict=not warn)
