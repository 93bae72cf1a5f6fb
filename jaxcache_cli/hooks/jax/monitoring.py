"""Follows requests through `jax.monitoring`, on a release that lacks a function which we would wrap for that."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable

from .tracing.timers import REQUEST_EVENT

_HIT = "/jax/compilation_cache/cache_hits"


class Listeners:
    """They stay registered, since older releases have no public way to take one back."""

    def __init__(self, on_hit: Callable[[], None], on_end: Callable[[], None]) -> None:
        self._reactions = {
            "register_event_listener": (_HIT, on_hit),
            "register_event_duration_secs_listener": (REQUEST_EVENT, on_end),
        }
        self._registered: weakref.WeakValueDictionary[str, Callable[..., None]] = weakref.WeakValueDictionary()

    def ensure(self) -> None:
        """Only JAX holds them, so one that the program has cleared is gone from here too."""
        for register, (event, react) in self._reactions.items():
            if register not in self._registered:
                self._registered[register] = listener = _listener(event, react)
                getattr(sys.modules["jax"].monitoring, register)(listener)


def _listener(wanted: str, react: Callable[[], None]) -> Callable[..., None]:
    def listen(event: str, *_: object, **__: object) -> None:
        if event == wanted:
            react()

    return listen
