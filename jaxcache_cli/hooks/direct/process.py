"""What the direct calls of one process share."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any, Protocol

from ...clock import time
from ...runs.events import DirectState
from ...store.user import PerCacheStore
from ..cache import FolderCache
from ..request import Listener
from .jax.patch_scan import PatchScanner
from .monitor import Monitor
from .worth import TraceTimes


class Reporter(Protocol):
    def __call__(self, state: DirectState, message: str, seconds: float = 0.0, /) -> None: ...


@dataclass
class ProcessState:
    monitor: Monitor
    listening: Callable[[Listener], contextlib.AbstractContextManager[None]]
    is_checking: bool = False
    minimum: float | None = None
    """The shortest trace that is worth a shortcut, if that was given."""
    started_ns: int = field(default_factory=time.time_ns)
    provenances: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    watching: threading.Lock = field(default_factory=threading.Lock)
    """Held while a trace is watched, which is one at a time."""
    earlier_calls: dict[Any, Any] = field(default_factory=dict)
    """Those of all functions, by their shortcuts' names, since they may share an inner one's trace."""
    taken: set[int] = field(default_factory=set)
    """The ids of the functions that have had one."""
    _keyed_flattens: dict[int, object] = field(default_factory=dict)
    """By the id of a pytree's class, its function to flatten with keys, which JAX's registry hides."""
    _trace_times: dict[str, TraceTimes] = field(default_factory=dict)

    def note_registration(self, frame: FrameType) -> None:
        """Note a pytree's class, from a frame of `REGISTER_NODE`."""
        self._keyed_flattens[id(frame.f_locals["nodetype"])] = frame.f_locals["flatten_with_keys_func"]

    @cached_property
    def scanner(self) -> PatchScanner:
        return PatchScanner(self._keyed_flattens)

    def trace_times(self, cache: FolderCache) -> TraceTimes:
        if (place := cache.location.place) not in self._trace_times:
            self._trace_times[place] = TraceTimes(PerCacheStore(place, cache.run.user_place))
        return self._trace_times[place]
