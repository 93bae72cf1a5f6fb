"""Calls back before each request, from where JAX starts to time it, so that no frame of ours is in the request."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import names
from .timers import REQUEST_EVENT


@functools.cache
def _problem() -> str | None:
    """Found once, since a decorated function sets a tripwire at each call."""
    if names.TIMER.problem:
        return names.TIMER.problem
    texts = (each for each in vars(names.TIMER.owner()).values() if type(each) is str)
    return None if REQUEST_EVENT in texts else "it has no event for compiling"


class Tripwire:
    def __init__(self, on_request: Callable[[str, FrameType], None]) -> None:
        """It is given JAX's name for the function, and may raise."""
        if problem := _problem():
            raise names.UnrecognisedError(
                f"JAX {sys.modules['jax'].__version__} has changed ({problem}), "
                "so forbid_compiles cannot see what it compiles. Upgrade jaxcache-cli."
            )
        self._original, self._is_armed = names.TIMER.get(), True
        bind = names.binder(names.TIMER)

        @functools.wraps(self._original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._is_armed and (arguments := bind(args, kwargs))["event"] == REQUEST_EVENT:
                on_request(str(arguments["fun_name"]), sys._getframe(1))
            return self._original(*args, **kwargs)

        self._wrapper = wrapper
        names.TIMER.set(wrapper)

    def remove(self) -> None:
        """If somebody has wrapped it since, it stays, and does nothing."""
        self._is_armed = False
        if names.TIMER.get() is self._wrapper:
            names.TIMER.set(self._original)
