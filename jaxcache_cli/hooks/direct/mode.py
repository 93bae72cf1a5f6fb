"""Direct mode in one process: which functions it takes, and what it reports of them."""

from __future__ import annotations

import fnmatch
import functools
from types import FrameType
from typing import TYPE_CHECKING, Any

from ...clock import time
from ...debug import log, swallowing
from ...runs.events import DirectEvent, DirectState
from ..cache import FolderCache
from ..faults import failing_open
from ..jax.jax_patterns import is_library
from ..jax.names import DirectNames as Names
from ..jax.signals import shielded
from .jax.jit_call import (
    CallPlan,
    JitCall,
    JitPatch,
    JittedFunction,
    code_of,
    forget_calls,
    is_tracing,
)
from .monitor import Monitor
from .process import DirectHost, ProcessState
from .worth import TimedCall, too_quick

if TYPE_CHECKING:
    from .planner import Planner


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
        # A library jits many small functions, and calls them only inside the program's.
        is_inner = is_tracing()
        if not self._is_wanted(jitted.name) or (is_inner and not is_taken and is_library(jitted.source or "")):
            return None
        with failing_open(self._host.run):
            if not (is_taken or is_inner) and (timed := self._if_too_quick(jitted)):
                return timed
            with swallowing(Exception):  # JAX will say what is wrong with the arguments.
                call = JitCall(jitted, args, kwargs, is_lowering)
            if call and call.is_inside_a_trace:
                self._leave_to_jax(call)
            elif call:
                return self._planner.plan(call, functools.partial(self._report, jitted), started)
        return None

    @functools.cached_property
    def _planner(self) -> Planner:
        from .planner import Planner

        return Planner(self._host, self.shared)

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
        if call.traces.earlier_calls:
            self._planner.leave_to_jax(call, functools.partial(self._report, call.jitted))
        else:  # Which spares the planner's import.
            call.traces.is_traced = True
