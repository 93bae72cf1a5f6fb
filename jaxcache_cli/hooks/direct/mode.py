"""Direct mode in one process: which functions it takes, and what it reports of them."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import sys
import unicodedata  # noqa: F401 - Python imports it to compile some sources, so a run without bytecode would differ.
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from ...clock import time
from ...debug import log, swallowing
from ...runs.context import RunContext
from ...runs.events import DirectEvent, DirectState
from ..cache import FolderCache, HookedCache
from ..faults import failing_open
from ..jax.call import will_use_cache
from ..jax.names import DirectNames as Names
from ..jax.signals import shielded
from ..jax.timers import Stopwatch
from ..request import Listener
from .call_fingerprints import CallFingerprints
from .direct_call import DirectCall, withdraw_if_changed
from .jax.executable import DirectExecutable
from .jax.jit_call import (
    CallPlan,
    JitCall,
    JitPatch,
    JittedFunction,
    code_of,
    default_backend,
    forget_calls,
    is_tracing,
    setting_against,
)
from .monitor import Monitor
from .process import ProcessState
from .serving import serve_from
from .shortcut_store import ShortcutStore
from .worth import TimedCall, too_quick

_MAX_RECORDINGS = 32
"""The limit for each function, so that one which is traced without end costs a bounded time."""


class DirectHost(Protocol):
    """What direct mode needs of the hooks' session."""

    run: RunContext

    @property
    def stopwatch(self) -> Stopwatch: ...

    def current_cache(self) -> HookedCache | None: ...
    def listening(self, listener: Listener) -> contextlib.AbstractContextManager[None]: ...


class _RepeatedCall(contextlib.nullcontext[None]):
    """The plan for a call that was served before, and that JAX's fast path cannot make by itself."""

    def __init__(self, program: DirectExecutable, call: JitCall) -> None:
        super().__init__()
        self.serve: Callable[[], Any] = functools.partial(serve_from, program, call)

    def staged(self, lowered: Any) -> Any:
        return lowered


class DirectMode:
    """Direct mode while it is on. Making one raises JaxCacheError if it cannot work here."""

    def __init__(self, host: DirectHost) -> None:
        self._host = host
        self.patterns: tuple[str, ...] = ()
        self.shared = shared = ProcessState(Monitor(), host.listening)
        shared.monitor.probe(code_of(Names.REGISTER_NODE), shared.note_registration)
        shared.monitor.probe(code_of(Names.TRACE), functools.partial(shielded, self._staging))
        shared.monitor.probe(code_of(Names.CLEAR_CACHE), forget_calls)
        self._patch = JitPatch(self._is_wanted, self._plan)
        self._recordings: Counter[str] = Counter()
        self._reported: set[tuple[str | None, ...]] = set()

    def close(self) -> None:
        self.patterns = ()
        self._patch.remove()
        self.shared.monitor.close()

    def _is_wanted(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns)

    @property
    def called(self) -> set[str]:
        return {str(reported[0]) for reported in self._reported}

    def _report(self, jitted: JittedFunction, state: DirectState, message: str, seconds: float = 0.0, /) -> None:
        log(f"direct {jitted.name}: {state}: {message}")
        if (reported := (jitted.name, jitted.source, state, message)) not in self._reported or round(seconds, 2):
            self._reported.add(reported)
            event = DirectEvent(
                event="direct", function=jitted.name, source=jitted.source, state=state, message=message
            )
            self._host.run.journal.write({**event, "seconds_saved": round(seconds, 3)})
            if state == "stale":
                self._host.run.warn("stale", f"the shortcut for {jitted.name} was stale, and is dropped: {message}.")

    def _plan(
        self, jitted: JittedFunction, args: tuple[Any, ...], kwargs: dict[str, Any], is_lowering: bool
    ) -> CallPlan | None:
        started, call, is_taken = time.perf_counter(), None, id(jitted.function) in self.shared.taken
        if not self._is_wanted(jitted.name) or (is_tracing() and not is_taken):
            return None
        with failing_open(self._host.run):
            if not is_taken and (timed := self._if_too_quick(jitted)):
                return timed
            with swallowing(Exception):  # JAX will say what is wrong with the arguments.
                call = JitCall(jitted, args, kwargs, is_lowering)
            if call is None:
                return None
            if call.is_inside_a_trace:
                self._leave_to_jax(call)
            elif reason := setting_against():
                self._report(jitted, "refused", reason)
                self._leave_to_jax(call)
            elif (call.placed, is_lowering) in call.memory.decided:
                served = call.memory.decided[call.placed, is_lowering]
                return _RepeatedCall(served, call) if served else None
            else:
                call.memory.decided[call.placed, is_lowering] = None
                if plan := self._timed_as_trace(call, started):
                    return plan
                self._leave_to_jax(call)
        return None

    def _if_too_quick(self, jitted: JittedFunction) -> TimedCall | None:
        minimum = self.shared.minimum
        if minimum == 0 or not isinstance(cache := self._host.current_cache(), FolderCache):
            return None
        if (timing := (times := self.shared.trace_times(cache)).if_too_quick(jitted, minimum)) is None:
            return None
        self._report(jitted, "not-worth-it", too_quick(timing, minimum))
        limit = timing[1] if minimum is None else minimum
        return TimedCall(self._host.listening, limit, lambda seconds: times.note(jitted, (seconds, timing[1]), minimum))

    def _staging(self, frame: FrameType) -> None:
        with swallowing(Exception):
            if call := self._patch.call_to_stage(frame):
                self._leave_to_jax(call)

    def _leave_to_jax(self, call: JitCall) -> None:
        """Give up on a call. From then on JAX has a trace in every run, as it has with no hooks."""
        call.traces.is_traced = True
        if call.traces.earlier_calls:
            withdraw_if_changed(self._fingerprints_of(call), functools.partial(self._report, call.jitted))
            call.traces.earlier_calls.clear()

    def _timed_as_trace(self, call: JitCall, started: float) -> CallPlan | None:
        """Look for a shortcut. The fingerprint stands in for the trace, so the profile counts it as that."""
        step = self._host.stopwatch.start("trace", call.jitted.name, sys._getframe())
        try:
            return self._look_for_shortcut(call, started)
        finally:
            self._host.stopwatch.stop(step)

    def _look_for_shortcut(self, call: JitCall, started: float) -> CallPlan | None:
        jitted, cache = call.jitted, self._host.current_cache()
        report = functools.partial(self._report, jitted)
        if (reason := self._obstacle(cache)) or not isinstance(cache, FolderCache):
            report("refused", reason or "the cache is not a folder")
            return None
        fingerprints = self._fingerprints_of(call)
        identity = fingerprints.identity()
        store = ShortcutStore(cache, identity, fingerprints.kind_of_call())
        direct_call = DirectCall(fingerprints, store, cache, self.shared, report, started)
        if direct_call.is_ruled_out():
            return None
        if self._recordings[identity.home] >= _MAX_RECORDINGS:
            report("refused", f"it was traced more than {_MAX_RECORDINGS} times in one process")
            return None
        if not direct_call.search():
            self._recordings[identity.home] += 1
        return direct_call

    def _fingerprints_of(self, call: JitCall) -> CallFingerprints:
        return CallFingerprints(call, self.shared.scanner, self.shared.provenances)

    def _obstacle(self, cache: HookedCache | None) -> str | None:
        if cache is None or not will_use_cache(default_backend()):
            return "JAX's compilation cache is off"
        if cache.job or sys.modules["jax"].process_count() > 1:
            return "the ranks of a multi-process job must all take the same way"
        return None
