"""Times what JAX does on its way to an executable, through context managers that JAX itself enters.

A wrapper around the tracing would be a frame in each operation's source location, and a key can hash those.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

from ...encoding import short_digest
from ...runs.events import InputChange, Phase
from . import capabilities, names
from .signals import shielded

_PHASES: dict[str, Phase] = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "compile",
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


class Context:
    """The mesh and the settings that JAX's memory cache goes by."""

    def __init__(self, parts: tuple[Any, ...]) -> None:
        flat = (each for part in parts for each in (part if type(part) is tuple else [part]))
        meshes = [each for each in flat if type(each).__name__ in ("Mesh", "AbstractMesh") and each.axis_names]
        self._mesh = ", ".join(f"{name}={size}" for name, size in meshes[-1].shape.items()) if meshes else None
        # Most releases do not name the parts, so a setting counts if its value is among them.
        among, settings = set(map(id, parts)), sys.modules["jax"].config.values
        self._settings = {name: str(value) for name, value in settings.items() if id(value) in among}
        self.digest = short_digest(f"{self._mesh} {self._settings}")

    def changes_since(self, earlier: Context) -> Iterator[InputChange]:
        if self._mesh != earlier._mesh:
            yield "mesh", "", earlier._mesh, self._mesh
        for name, value in self._settings.items():
            if earlier._settings.get(name, value) != value:
                yield "setting", name, earlier._settings[name], value


_context_of = functools.lru_cache(maxsize=16)(Context)


def trace_context() -> Context:
    return _context_of(() if names.TRACE_CONTEXT.problem else names.TRACE_CONTEXT.get()())
