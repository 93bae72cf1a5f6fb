"""The guards that are in force, and which of them decides for a thread or a task."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

from ..jax.tracing.tripwire import Tripwire


@dataclass(frozen=True, eq=False)
class _Entered:
    guard: object
    thread: int
    is_strict: bool


_around: ContextVar[tuple[_Entered, ...]] = ContextVar("jaxcache_guards", default=())
"""The innermost last. A task inherits them, and may outlive them."""


class Guards:
    def __init__(self, on_request: Callable[[str, FrameType, bool], None]) -> None:
        """It is also told whether the guard that decides is a strict one."""
        self._on_request = on_request
        self._in_force: tuple[_Entered, ...] = ()
        self._tripwire: Tripwire | None = None
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._forked)

    def _own(self) -> tuple[_Entered, ...]:
        return tuple(each for each in _around.get() if each in self._in_force)

    def enter(self, guard: object, *, is_strict: bool) -> None:
        entered = _Entered(guard, threading.get_ident(), is_strict)
        with self._lock:
            self._tripwire = self._tripwire or Tripwire(self._tripped)
            self._in_force += (entered,)
        _around.set((*self._own(), entered))

    def leave(self, guard: object) -> None:
        """It may have been entered elsewhere, as when a server starts in one task and stops in another."""
        with self._lock:
            left = next((each for each in reversed(self._in_force + self._own()) if each.guard is guard), None)
            self._in_force = tuple(each for each in self._in_force if each is not left)
            if self._tripwire and not self._in_force:
                self._tripwire.remove()
                self._tripwire = None
        _around.set(self._own())

    def _tripped(self, label: str, frame: FrameType) -> None:
        """Code goes by the innermost guard around it or, with none, by the strictest anywhere."""
        if deciding := self._own()[-1:] or self._in_force:
            self._on_request(label, frame, any(each.is_strict for each in deciding))

    def _forked(self) -> None:
        """The other threads are gone, and would never leave theirs."""
        self._lock = threading.RLock()
        self._in_force = tuple(each for each in self._in_force if each.thread == threading.get_ident())
