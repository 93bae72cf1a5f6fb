"""Decides what becomes of a wanted call. A process whose functions are all too quick never imports this."""

from __future__ import annotations

import contextlib
import functools
import sys
import unicodedata  # noqa: F401 - Python imports it to compile some sources, so a run without bytecode would differ.
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..cache import FolderCache, HookedCache
from ..jax.call import will_use_cache
from .call_fingerprints import CallFingerprints
from .direct_call import DirectCall
from .earlier_calls import withdraw_if_changed, withdraw_if_printing
from .jax.executable import DirectExecutable
from .jax.jit_call import CallPlan, JitCall, default_backend, setting_against
from .jax.patch_scan import PatchScanner
from .lru_caches import LruHistory
from .process import DirectHost, ProcessState
from .serving import serve_from
from .shortcut_store import ShortcutStore
from .worth import Reporter

_MAX_RECORDINGS = 32
"""The limit for each function, so that one which is traced without end costs a bounded time."""


class _RepeatedCall(contextlib.nullcontext[None]):
    """The plan for a call that was served before, and that JAX's fast path cannot make by itself."""

    def __init__(self, program: DirectExecutable, call: JitCall) -> None:
        super().__init__()
        self.serve: Callable[[], Any] = functools.partial(serve_from, program, call)

    def staged(self, lowered: Any) -> Any:
        return lowered


class Planner:
    def __init__(self, host: DirectHost, shared: ProcessState) -> None:
        self._host, self._shared = host, shared
        self._scanner, self._history = PatchScanner(shared.keyed_flattens), LruHistory()
        self._recordings: Counter[str] = Counter()

    def plan(self, call: JitCall, report: Reporter, started: float) -> CallPlan | None:
        if reason := setting_against():
            report("refused", reason)
        elif (call.placed, call.is_lowering) in call.memory.decided:
            served = call.memory.decided[call.placed, call.is_lowering]
            return _RepeatedCall(served, call) if served else None
        else:
            call.memory.decided[call.placed, call.is_lowering] = None
            if plan := self._timed_as_trace(call, report, started):
                return plan
        self.leave_to_jax(call, report)
        return None

    def leave_to_jax(self, call: JitCall, report: Reporter) -> None:
        """Give up on a call. From then on JAX has a trace in every run, as it has with no hooks."""
        call.traces.is_traced = True
        if call.traces.earlier_calls:
            withdraw_if_changed(CallFingerprints(call, self._scanner, self._history), report)
            withdraw_if_printing(call, report)
            call.traces.earlier_calls.clear()

    def _timed_as_trace(self, call: JitCall, report: Reporter, started: float) -> CallPlan | None:
        """Look for a shortcut. The fingerprint stands in for the trace, so the profile counts it as that."""
        step = self._host.stopwatch.start("trace", call.jitted.name, sys._getframe())
        try:
            return self._look_for_shortcut(call, report, started)
        finally:
            self._host.stopwatch.stop(step)

    def _look_for_shortcut(self, call: JitCall, report: Reporter, started: float) -> CallPlan | None:
        cache = self._host.current_cache()
        if (reason := _obstacle(cache)) or not isinstance(cache, FolderCache):
            report("refused", reason or "the cache is not a folder")
            return None
        fingerprints = CallFingerprints(call, self._scanner, self._history)
        identity = fingerprints.identity()
        store = ShortcutStore(cache, identity, fingerprints.kind_of_call())
        direct_call = DirectCall(fingerprints, store, cache, self._shared, report, started)
        if direct_call.is_ruled_out():
            return None
        if self._recordings[identity.home] >= _MAX_RECORDINGS:
            report("refused", f"it was traced more than {_MAX_RECORDINGS} times in one process")
            return None
        if not direct_call.search():
            if direct_call.keeps_changing():
                return None
            self._recordings[identity.home] += 1
        return direct_call


def _obstacle(cache: HookedCache | None) -> str | None:
    if cache is None or not will_use_cache(default_backend()):
        return "JAX's compilation cache is off"
    if cache.job or sys.modules["jax"].process_count() > 1:
        return "the ranks of a multi-process job must all take the same way"
    return None
