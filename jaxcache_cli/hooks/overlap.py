"""Shares the time out between compilations that threads run at once, so that their savings add up to no more."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from ..clock import time


class _Overlap:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._running = threading.RLock(), set[object]()
        self._read_at = self._lost = 0.0
        """The seconds that each of those running has had to leave to the others."""

    def _read(self) -> tuple[float, float]:
        with self._lock:
            now = time.perf_counter()
            self._lost += (now - self._read_at) * (1 - 1 / max(len(self._running), 1))
            self._read_at = now
            return now, self._lost

    @contextlib.contextmanager
    def sharing(self) -> Iterator[Callable[[], float]]:
        """Yield a function that says what part of the time since then has been this one's."""
        with self._lock:
            began, lost = self._read()
            self._running.add(own := object())

        def share() -> float:
            now, lost_now = self._read()
            return 1 - (lost_now - lost) / (now - began) if lost_now > lost else 1.0

        try:
            yield share
        finally:
            with self._lock:
                self._read()
                self._running.discard(own)


compiling = _Overlap()
