"""Times JAX's steps on its way to an executable, and intercepts requests, through the timers that JAX itself enters.

A wrapper around the tracing would be a frame in each operation's source location, and a key can hash those.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

from ...clock import time
from ...runs.events import Phase
from . import names, versions
from .frames import JaxFrames
from .signals import shielded

REQUEST_EVENT = "/jax/core/compile/backend_compile_duration"
_PHASES: dict[str, Phase] = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    REQUEST_EVENT: "compile",
}


class Stopwatch(Protocol):
    """Is told when each step starts and stops. No method raises an error of its own."""

    @property
    def is_running(self) -> bool:
        """Whether a step is under way on this thread."""

    def start(self, phase: Phase, name: str | None, frame: FrameType) -> Any:
        """Begin a step, and return what `stop` takes. A trace that `jit` did not start has no name."""

    def made(self, executable: object) -> None:
        """Note the executable that this thread's step has come to."""

    def stop(self, started: Any) -> None: ...

    def abandon(self, since: float) -> None:
        """Drop the steps that this thread has started since then, by `perf_counter`, and will never stop."""


_unstopped: set[weakref.ref[_TimedStep]] = set()
"""An exception from a signal handler can strike where no `finally` runs, so a step that is freed unstopped is dropped.

Not by `__del__`, which would run after every step, and swallow any such exception that struck there.
"""


def _abandon(stopwatch: Stopwatch, thread: int, since: float, step: weakref.ref[_TimedStep]) -> None:
    _unstopped.discard(step)
    if thread == threading.get_ident():
        stopwatch.abandon(since)


class _TimedStep:
    def __init__(self, inner: AbstractContextManager[Any], stopwatch: Stopwatch, phase: Phase, name: str | None):
        self._inner, self._stopwatch, self._phase, self._name = inner, stopwatch, phase, name

    def __enter__(self) -> Any:
        entered = self._inner.__enter__()
        try:
            abandon = functools.partial(_abandon, self._stopwatch, threading.get_ident(), time.perf_counter())
            _unstopped.add(weakref.ref(self, abandon))
            self._started = shielded(self._stopwatch.start, self._phase, self._name, sys._getframe(1))
        except BaseException:
            self._inner.__exit__(None, None, None)
            raise
        return entered

    def __exit__(self, *error: Any) -> bool | None:
        try:
            return self._inner.__exit__(*error)
        finally:
            shielded(self._stopwatch.stop, self._started)
            _unstopped.discard(weakref.ref(self))


def time_event(timer: AbstractContextManager[Any], arguments: names.Arguments, stopwatch: Stopwatch) -> Any:
    """Wrap one of JAX's timers. An inner function's trace belongs to whatever it is inside."""
    phase = _PHASES.get(arguments["event"])
    if phase is None or (phase == "trace" and stopwatch.is_running):
        return timer
    return _TimedStep(timer, stopwatch, phase, str(arguments["fun_name"]))


def time_trace(scope: AbstractContextManager[Any], caller: FrameType, stopwatch: Stopwatch) -> Any:
    """Time a trace that JAX has no event for: a `scan`'s body outside `jit`, or a jitted function under `grad`."""
    if stopwatch.is_running or not caller.f_code.co_name.startswith("trace_to_") or not versions.supports("timing"):
        return scope
    # From 0.12, JAX traces some operations, like `searchsorted`, only as it lowers the function that has them.
    return scope if JaxFrames(caller).is_inner_call else _TimedStep(scope, stopwatch, "trace", None)


@functools.cache  # A decorated function sets an interceptor at each call.
def _why_not_interceptable() -> str | None:
    if names.TIMER.problem:
        return names.TIMER.problem
    texts = (each for each in vars(names.TIMER.owner()).values() if type(each) is str)
    return None if REQUEST_EVENT in texts else "it has no event for compiling"


class CompileInterceptor:
    """Calls back before each request, from where JAX starts to time it, so that no frame of ours is in the request."""

    def __init__(self, on_request: Callable[[str, FrameType], None]) -> None:
        # The callback is given JAX's name for the function, and may raise.
        if problem := _why_not_interceptable():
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
        """Give JAX its function back. If somebody has wrapped ours since, that stays, and does nothing."""
        self._is_armed = False
        if names.TIMER.get() is self._wrapper:
            names.TIMER.set(self._original)
