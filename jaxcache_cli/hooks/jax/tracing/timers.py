"""Times what JAX does on its way to an executable, through context managers that JAX itself enters.

A wrapper around the tracing would be a frame in each operation's source location, and a key can hash those.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

from ....runs.events import Phase
from .. import capabilities, names
from ..signals import shielded

REQUEST_EVENT = "/jax/core/compile/backend_compile_duration"
_PHASES: dict[str, Phase] = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    REQUEST_EVENT: "compile",
}


class Stopwatch(Protocol):
    """No method raises an error of its own."""

    @property
    def is_running(self) -> bool:
        """On this thread."""

    def start(self, phase: Phase, name: str | None, frame: FrameType) -> Any:
        """A trace that `jit` did not start has no name."""

    def stop(self, started: Any) -> None: ...


class _Timed:
    def __init__(self, inner: AbstractContextManager[Any], stopwatch: Stopwatch, phase: Phase, name: str | None):
        self._inner, self._stopwatch, self._phase, self._name = inner, stopwatch, phase, name

    def __enter__(self) -> Any:
        entered = self._inner.__enter__()
        try:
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


def time_event(timer: AbstractContextManager[Any], arguments: names.Arguments, stopwatch: Stopwatch) -> Any:
    """An inner function's trace belongs to whatever it is inside."""
    phase = _PHASES.get(arguments["event"])
    if phase is None or (phase == "trace" and stopwatch.is_running):
        return timer
    return _Timed(timer, stopwatch, phase, str(arguments["fun_name"]))


def time_trace(scope: AbstractContextManager[Any], caller: FrameType, stopwatch: Stopwatch) -> Any:
    """JAX has no event for tracing the body of a `scan` outside `jit`, or a jitted function under `grad`."""
    if stopwatch.is_running or not caller.f_code.co_name.startswith("trace_to_") or not capabilities.has("timing"):
        return scope
    return _Timed(scope, stopwatch, "trace", None)
