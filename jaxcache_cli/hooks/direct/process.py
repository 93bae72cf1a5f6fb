"""What the direct calls of one process share."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from ...clock import time
from ...runs.context import RunContext
from ...store.user import PerCacheStore
from ..cache import FolderCache, HookedCache
from ..jax.timers import Stopwatch
from ..request import Listener
from .monitor import Monitor
from .worth import TraceTimes


class DirectHost(Protocol):
    """What direct mode needs of the hooks' session."""

    run: RunContext

    @property
    def stopwatch(self) -> Stopwatch: ...

    def current_cache(self) -> HookedCache | None: ...
    def listening(self, listener: Listener) -> contextlib.AbstractContextManager[None]: ...


@dataclass
class ProcessState:
    monitor: Monitor
    listening: Callable[[Listener], contextlib.AbstractContextManager[None]]
    is_checking: bool = False
    minimum: float | None = None
    """The shortest trace that is worth a shortcut, if that was given."""
    started_ns: int = field(default_factory=time.time_ns)
    watching: threading.Lock = field(default_factory=threading.Lock)
    """Held while a trace is watched, which is one at a time."""
    earlier_calls: dict[Any, Any] = field(default_factory=dict)
    """Those of all functions, by their shortcuts' names, since they may share an inner one's trace."""
    taken: weakref.WeakValueDictionary[int, Any] = field(default_factory=weakref.WeakValueDictionary)
    """By id, the functions that have had one."""
    keyed_flattens: dict[int, tuple[type, object]] = field(default_factory=dict)
    """By id, each pytree's class and its function to flatten with keys, which JAX's registry hides."""
    _trace_times: dict[str, TraceTimes] = field(default_factory=dict)

    def note_registration(self, frame: FrameType) -> None:
        """Note a pytree's class, from a frame of `REGISTER_NODE`. JAX keeps to the first registration."""
        kind, flatten = frame.f_locals["nodetype"], frame.f_locals["flatten_with_keys_func"]
        self.keyed_flattens.setdefault(id(kind), (kind, flatten))

    def trace_times(self, cache: FolderCache) -> TraceTimes:
        if (place := cache.location.place) not in self._trace_times:
            self._trace_times[place] = TraceTimes(PerCacheStore(place, cache.run.user_place))
        return self._trace_times[place]
