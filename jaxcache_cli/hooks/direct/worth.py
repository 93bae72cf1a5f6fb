"""What direct mode saves, net, and which functions trace sooner than a hit could check them."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from ...clock import time
from ...debug import swallowing
from ...encoding import short_digest, to_json
from ...errors import JaxCacheError, MissingError
from ...runs.events import DirectState
from ...schema import from_json
from ...store.user import PerCacheStore
from ..request import Listener, Request
from .jax.jit_call import JittedFunction

_FILE, _MOST_FUNCTIONS, _MOST_BYTES = "trace-times.v1", 2000, 1 << 20
_CALLS_TO_JUDGE_BY = 3
_GROWTH = 2

Timing = tuple[float, float]
"""The seconds of a trace with its lowering, and of a hit's check."""


class Reporter(Protocol):
    def __call__(self, state: DirectState, message: str, seconds: float = 0.0, /) -> None: ...


class TraceTimes:
    """By function, its slowest trace on this machine. Only a function with no slow one is passed by."""

    def __init__(self, store: PerCacheStore) -> None:
        self._store = store
        self._known = self._read()
        self._earlier = frozenset(self._known)
        self._calls: Counter[str] = Counter()
        self._passed_by: dict[str, Timing] = {}
        """Those stay so in this process, even if they grow, since a later call may use a trace that was not watched."""

    def _read(self) -> dict[str, Timing]:
        with swallowing(OSError, JaxCacheError), contextlib.suppress(MissingError):
            found = from_json(self._store.read_within(_FILE, _MOST_BYTES), dict[str, tuple[float, float]])
            return found or {}
        return {}

    def if_too_quick(self, jitted: JittedFunction, minimum: float | None) -> Timing | None:
        """Its timing, if that rules it out. A first small call says little of the next, so a few are looked at."""
        key = _key(jitted)
        timing = self._known.get(key) if key in self._earlier or self._calls[key] >= _CALLS_TO_JUDGE_BY else None
        if timing and is_too_quick(timing, minimum):
            self._passed_by[key] = timing
        return self._passed_by.get(key)

    def has_slow_calls(self, jitted: JittedFunction, minimum: float | None) -> bool:
        return (timing := self._known.get(_key(jitted))) is not None and not is_too_quick(timing, minimum)

    def note(self, jitted: JittedFunction, timing: Timing, minimum: float | None) -> None:
        self._calls[key := _key(jitted)] += 1
        known = self._known.get(key)
        if known is None or (is_too_quick(known, minimum) and not is_too_quick(timing, minimum)):
            self._known[key] = round(timing[0], 4), round(timing[1], 4)
            with swallowing(OSError):
                every = self._read() | {key: self._known[key]}
                self._store.write(_FILE, to_json(dict(list(every.items())[-_MOST_FUNCTIONS:])))


def _key(jitted: JittedFunction) -> str:
    """It has no line, so that it outlasts an edit. It has the script, since a library's wrapper hides the file."""
    script = vars(sys.modules["__main__"]).get("__file__")
    return short_digest(ascii((jitted.name, (jitted.source or "").rpartition(":")[0], script)))


def is_too_quick(timing: Timing, minimum: float | None) -> bool:
    return timing[0] < (timing[1] if minimum is None else minimum)


def too_quick(timing: Timing, minimum: float | None) -> str:
    limit = f"a hit's check takes {timing[1]:.2f} s" if minimum is None else f"the minimum is {minimum:g} s"
    return f"its trace takes {timing[0]:.2f} s, and {limit}"


class NetReporter:
    """Reports a call's states, each with what it has spared less what direct mode has added since the last."""

    def __init__(self, report: Reporter, started: float) -> None:
        self._report, self.cost = report, 0.0
        self._busy_since: float | None = started

    def resume(self) -> None:
        self._busy_since = self._busy_since or time.perf_counter()

    def pause(self) -> None:
        """Stop counting the time as direct mode's own."""
        if self._busy_since is not None:
            self.cost, self._busy_since = self.cost + time.perf_counter() - self._busy_since, None

    def __call__(self, state: DirectState, message: str, seconds: float = 0.0, /) -> None:
        if self._busy_since is not None:
            self.pause()
            self.resume()
        net, self.cost = seconds - self.cost, 0.0
        self._report(state, message, net)


class TimedCall(Listener):
    """The plan for a call that is not worth it: JAX's own trace, timed in case the function has grown."""

    def __init__(
        self,
        listening: Callable[[Listener], contextlib.AbstractContextManager[None]],
        limit: float,
        on_growth: Callable[[float], None],
    ) -> None:
        self._listening, self._limit, self._on_growth = listening(self), limit * _GROWTH, on_growth
        self._started, self._seconds = time.thread_time(), 0.0

    def serve(self) -> None:
        return None

    def __enter__(self) -> None:
        self._listening.__enter__()

    def began(self, request: Request) -> None:
        self._seconds = time.thread_time() - self._started

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._listening.__exit__(None, None, None)
        if (seconds := self._seconds or time.thread_time() - self._started) > self._limit:
            self._on_growth(seconds)

    def staged(self, lowered: Any) -> Any:
        return lowered
