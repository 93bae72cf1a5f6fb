"""Loading ahead for one cache. A program may have several backends, and may make them anew."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from ...debug import log, swallowing
from ..caches.folder import FolderCache
from ..jax import compiling, executables, state
from .forecast import Forecast
from .program import Program, identify, is_our_worker


class Forecasts:
    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache
        self._by_backend: weakref.WeakKeyDictionary[Any, Forecast | None] = weakref.WeakKeyDictionary()
        self._by_program: dict[Program, Forecast] = {}
        self._lock = threading.RLock()

    def of(self, backend: Any) -> Forecast | None:
        """It starts at the first call for that backend."""
        if backend is None:
            return None
        with self._lock:
            if backend not in self._by_backend:
                self._by_backend[backend] = None
                with swallowing(Exception):  # The ordinary path will meet the same fault, if it is one.
                    self._start(backend)
            return self._by_backend[backend]

    def _start(self, backend: Any) -> None:
        if problem := _problem(backend) if self._cache.settings.load_ahead else "it is turned off":
            log(f"not loading ahead: {problem}")
            return
        program = identify(backend)
        if forecast := self._by_program.get(program):
            forecast.stop()  # What it holds is of a backend that the program has cleared.
            self._by_backend[backend] = forecast
        else:
            forecast = self._by_backend[backend] = self._by_program[program] = Forecast(self._cache, program)
            forecast.start(backend)

    def let_go(self) -> None:
        for forecast in list(self._by_program.values()):
            forecast.let_go()

    def stop(self) -> None:
        for forecast in list(self._by_program.values()):
            forecast.stop()

    def forked(self) -> None:
        self._by_backend, self._by_program, self._lock = weakref.WeakKeyDictionary(), {}, threading.RLock()

    def close(self) -> None:
        for forecast in list(self._by_program.values()):
            forecast.close()


def _problem(backend: Any) -> str | None:
    if is_our_worker():
        return "this is a worker of jaxcache's"
    if executables.is_inherited(backend):
        return "the backend's threads stayed with the parent process"
    if state.uses_pgle() or state.setting(state.CHECKS_CONTENTS):
        return "JAX is set to compile what it may have"
    return compiling.loading_ahead_problem()
