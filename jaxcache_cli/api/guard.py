"""`forbid_compiles`: makes a request after warm-up an error, or a line in the log."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

from ..debug import swallowing
from ..errors import JaxCacheError
from ..hooks.guard.guards import Guards
from ..words import printable
from .interruption import interruptible

F = TypeVar("F", bound=Callable[..., Any])

_REMEMBERED = 100_000
_log = logging.getLogger("jaxcache")
_logged: dict[str, object] = {}
"""By program, the oldest first."""


def _is_news(program: str) -> bool:
    mark = object()
    is_news = _logged.setdefault(program, mark) is mark
    if len(_logged) > _REMEMBERED:
        _logged.pop(next(iter(_logged)), None)
    return is_news


@interruptible
def _message(label: str, frame: FrameType, is_strict: bool) -> str | None:
    from ..explainer.newcomers import describe
    from ..hooks.guard.newcomer import Newcomer

    verb = "would compile" if is_strict else "compiles"
    with swallowing(Exception):
        newcomer = Newcomer(label, frame)
        return describe(newcomer, verb) if is_strict or _is_news(newcomer.program()) else None
    return f"{label} {verb}."


def _on_request(label: str, frame: FrameType, is_strict: bool) -> None:
    if message := _message(label, frame, is_strict):
        if is_strict:
            raise JaxCacheError(printable(message))
        _log.warning("jaxcache: warning: %s", printable(message))


_guards = Guards(_on_request)


class Guard:
    def __init__(self, *, is_strict: bool) -> None:
        self._is_strict = is_strict

    def __enter__(self) -> None:
        _guards.enter(self, is_strict=self._is_strict)

    def __exit__(self, *_: object) -> None:
        _guards.leave(self)

    def __call__(self, function: F) -> F:
        """A coroutine or a generator does its work after the call has returned, so each has a wrapper of its kind."""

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
