"""Direct mode in one process: which functions it takes, and what it reports of them."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import sys
import threading
import unicodedata  # noqa: F401 - Python imports it to compile some sources, so a run without bytecode would differ.
import weakref
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

from ...clock import time
from ...debug import log, swallowing
from ...runs.events import Direct, DirectState
from ...runs.membership import Membership
from ...store.direct.shortcuts import ShortcutName
from ..caches.base import HookedCache
from ..caches.folder import FolderCache
from ..faults import failing_open
from ..jax.call import will_use_cache
from ..jax.direct import support
from ..jax.direct.call import (
    JitCall,
    JitPatch,
    Jitted,
    Outcome,
    Plan,
    call_to_stage,
    code_of,
    default_backend,
    forget,
    is_the_programs,
)
from ..jax.direct.program import Program
from ..jax.direct.sweep import Sweeps
from ..jax.names import Direct as Names
from ..jax.signals import shielded
from ..jax.tracing.timers import Stopwatch
from ..listeners.base import Listener
from .attempt import Attempt, Means, Reliance, withdraw_if_changed
from .inquiry import Inquiry
from .memos import Basis
from .shelf import Shelf
from .watching.monitor import Monitor

_MAX_RECORDINGS = 32
"""For each function, so that one which is traced without end costs a bounded time."""


class Host(Protocol):
    run: Membership

    @property
    def stopwatch(self) -> Stopwatch: ...

    def current_cache(self) -> HookedCache | None: ...
    def listening(self, listener: Listener) -> contextlib.AbstractContextManager[None]: ...


class _Again(contextlib.nullcontext[None]):
    """For a call that was served before, and that JAX's fast path cannot make by itself."""

    def __init__(self, program: Program, call: JitCall) -> None:
        super().__init__()
        self.serve: Callable[[], Outcome | None] = functools.partial(program.call, call)


class _Function(NamedTuple):
    mode: DirectMode
    jitted: Jitted

    def before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
        return self.mode.plan(self.jitted, args, kwargs)


class DirectMode:
    """Raises JaxCacheError if it cannot work here."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.patterns: tuple[str, ...] = ()
        self.is_checking = False
        self._sweeps, self._monitor = Sweeps(), Monitor()
        for code, probe in self._sweeps.probes().items():
            self._monitor.probe(code, probe)
        self._monitor.probe(code_of(Names.TRACE), functools.partial(shielded, self._staging))
        self._monitor.probe(code_of(Names.CLEAR_CACHE), forget)
        self._relying: dict[ShortcutName, Reliance] = {}
        self._bases: weakref.WeakSet[Basis] = weakref.WeakSet()
        self._patch = JitPatch(self._choose)
        self._watching, self._started_ns = threading.Lock(), time.time_ns()
        self._recordings: Counter[str] = Counter()
        self._told: set[tuple[str | None, ...]] = set()

    def close(self) -> None:
        self.patterns = ()
        self._patch.remove()
        self._monitor.close()

    def _is_wanted(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns)

    def _choose(self, jitted: Jitted) -> _Function | None:
        return _Function(self, jitted) if self._is_wanted(jitted.name) and is_the_programs(jitted) else None

    @property
    def called(self) -> set[str]:
        return {str(told[0]) for told in self._told}

    def _tell(self, jitted: Jitted, state: DirectState, message: str) -> None:
        log(f"direct {jitted.name}: {state}: {message}")
        if (told := (jitted.name, jitted.source, state, message)) not in self._told:
            self._told.add(told)
            event = Direct(event="direct", function=jitted.name, source=jitted.source, state=state, message=message)
            self._host.run.journal.write(event)
            if state == "stale":
                self._host.run.warn("stale", f"the shortcut for {jitted.name} was stale, and is dropped: {message}.")

    def plan(self, jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
        call = None
        with swallowing(Exception):  # JAX will say what is wrong with the arguments.
            call = JitCall(jitted, args, kwargs) if self._is_wanted(jitted.name) else None
        if call is None:
            return None
        with failing_open(self._host.run):
            if call.is_inside_a_trace:
                self._leave_to_jax(call)
            elif reason := support.setting_against():
                self._tell(jitted, "refused", reason)
                self._leave_to_jax(call)
            elif call.placed in call.memory.decided:
                served = call.memory.decided[call.placed]
                return _Again(served, call) if served else None
            else:
                call.memory.decided[call.placed] = None
                if plan := self._timed_attempt(call):
                    return plan
                self._leave_to_jax(call)
        return None

    def _staging(self, frame: FrameType) -> None:
        with swallowing(Exception):
            if (staged := call_to_stage(frame)) and self._is_wanted(staged[0].name):
                self._leave_to_jax(JitCall(*staged))

    def _leave_to_jax(self, call: JitCall) -> None:
        """From then on JAX has a trace in every run, as it has with no hooks."""
        if call.relying:
            withdraw_if_changed(Inquiry(call, self._sweeps, self._bases), functools.partial(self._tell, call.jitted))
            call.relying.clear()

    def _timed_attempt(self, call: JitCall) -> Plan | None:
        """The fingerprint stands in for the trace, so the profile counts it as that."""
        started = self._host.stopwatch.start("trace", call.jitted.name, sys._getframe())
        try:
            return self._attempt(call)
        finally:
            self._host.stopwatch.stop(started)

    def _attempt(self, call: JitCall) -> Plan | None:
        jitted, cache = call.jitted, self._host.current_cache()
        tell = functools.partial(self._tell, jitted)
        if (reason := self._obstacle(cache)) or not isinstance(cache, FolderCache):
            tell("refused", reason or "the cache is not a folder")
            return None
        inquiry = Inquiry(call, self._sweeps, self._bases)
        identity = inquiry.identity()
        means = Means(
            self._monitor, self._host.listening, self._watching, self._started_ns, self.is_checking, self._relying
        )
        attempt = Attempt(inquiry, Shelf(cache, identity, inquiry.kind_of_call()), cache, means, tell)
        if reason := attempt.known_refusal():
            tell("refused", reason)
            return None
        if self._recordings[identity.home] >= _MAX_RECORDINGS:
            tell("refused", f"it was traced more than {_MAX_RECORDINGS} times in one process")
            return None
        if not attempt.search():
            self._recordings[identity.home] += 1
        return attempt

    def _obstacle(self, cache: HookedCache | None) -> str | None:
        if cache is None or not will_use_cache(default_backend()):
            return "JAX's compilation cache is off"
        if cache.job or sys.modules["jax"].process_count() > 1:
            return "the ranks of a multi-process job must all take the same way"
        return None
