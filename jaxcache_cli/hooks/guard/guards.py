"""The guards that are in force, and which of them decides for a thread."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from ..jax.tracing.tripwire import Tripwire


class _Entered(NamedTuple):
    guard: object
    thread: int
    is_strict: bool


class Guards:
    def __init__(self, on_request: Callable[[str, FrameType, bool], None]) -> None:
        """It is also told whether the guard that decides is a strict one."""
        self._on_request = on_request
        self._entered: tuple[_Entered, ...] = ()
        self._tripwire: Tripwire | None = None
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._forked)

    def enter(self, guard: object, *, is_strict: bool) -> None:
        with self._lock:
            self._tripwire = self._tripwire or Tripwire(self._tripped)
            self._entered += (_Entered(guard, threading.get_ident(), is_strict),)

    def leave(self, guard: object) -> None:
        """Tasks and generators may leave in any order, and on another thread."""
        with self._lock:
            entered, thread = list(self._entered), threading.get_ident()
            own = [index for index, each in enumerate(entered) if each.guard is guard]
            if own:
                del entered[max(own, key=lambda index: (entered[index].thread == thread, index))]
            self._entered = tuple(entered)
            if self._tripwire and not entered:
                self._tripwire.remove()
                self._tripwire = None

    def _tripped(self, label: str, frame: FrameType) -> None:
        """A thread goes by its own innermost guard. One that has none goes by the strictest of the others'."""
        if innermost := {each.thread: each.is_strict for each in self._entered}:
            self._on_request(label, frame, innermost.get(threading.get_ident(), any(innermost.values())))

    def _forked(self) -> None:
        """The other threads are gone, and would never leave theirs."""
        self._lock = threading.RLock()
        self._entered = tuple(each for each in self._entered if each.thread == threading.get_ident())
