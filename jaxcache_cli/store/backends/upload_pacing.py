"""Uploads that share one link: how many go at once, and when they count as stalled.

obstore tells nothing of a request's progress, and its timeouts run while a body is being sent. But on a link that
moves at all, some upload ends within the time that all those under way would take at the slowest rate.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import IO

from ...clock import time

SLOWEST_BYTES_PER_SECOND = 100_000
PART_BYTES = 5 << 20
"""The smallest part that S3 takes."""
PARTS_AT_ONCE = 4
WHOLE_UP_TO_BYTES = 32 << 20
_NEVER_WAITS_UP_TO_BYTES = 32 << 10
_LATENCY_SECONDS = 1.0
_NARROWEST_WINDOW_BYTES = 512 << 10
_WIDEST_WINDOW_BYTES = 40 << 20
"""The most that may be under way, which bounds the memory and the time to notice a stall."""


class AbandonedError(Exception):
    pass


class Uplink:
    def __init__(self, answer_seconds: float) -> None:
        self._answer_seconds = answer_seconds
        self._changed = threading.Condition()
        self._bytes_under_way = 0
        self._window = _NARROWEST_WINDOW_BYTES
        """An upload waits while so much is under way."""
        self._progressed_at = 0.0
        self._is_abandoned = False

    def part_seconds(self) -> float:
        """The seconds that a part may take with the window full. Its client times it, as only that can abort it."""
        return self._seconds_for(_WIDEST_WINDOW_BYTES + WHOLE_UP_TO_BYTES)

    def _seconds_for(self, size: int) -> float:
        return self._answer_seconds + size / SLOWEST_BYTES_PER_SECOND

    def abandon(self) -> None:
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()

    def _go_on(self) -> None:
        if self._is_abandoned:
            raise AbandonedError

    def send_whole(self, size: int, request: Callable[[], object]) -> None:
        """Make a request in its turn. A stall raises TimeoutError, and leaves nothing half made."""
        with self._under_way(size), self._changed:
            started, outcome = time.monotonic(), self._start(request)
            while not outcome:
                self._go_on()
                deadline = max(started, self._progressed_at) + self._seconds_for(self._bytes_under_way)
                if time.monotonic() >= deadline:
                    raise TimeoutError("timed out")
                self._changed.wait(deadline - time.monotonic())
            self._adapt(size, time.monotonic() - started)
        if outcome[0]:
            raise outcome[0]

    def send_in_parts(self, file: IO[bytes], upload: Callable[[Iterator[bytes]], object]) -> None:
        """Upload a file in parts. obstore aborts the upload when a part fails, or when the source of parts raises."""

        def parts() -> Iterator[bytes]:
            while part := file.read(PART_BYTES):
                self._go_on()
                self._progressed_at = time.monotonic()
                yield part

        with self._under_way(PARTS_AT_ONCE * PART_BYTES), self._changed:
            started, outcome = time.monotonic(), self._start(lambda: upload(parts()))
            self._changed.wait_for(lambda: outcome or self._is_abandoned)
            if not self._changed.wait_for(lambda: outcome, self._answer_seconds):
                raise AbandonedError
            self._adapt(file.tell(), time.monotonic() - started)
        if outcome[0]:
            raise outcome[0]

    def _adapt(self, size: int, seconds: float) -> None:
        """Resize the window. Uploads that shared a slow link could crawl until the system took them for dead."""
        if size > _NEVER_WAITS_UP_TO_BYTES:
            is_quick = seconds < _LATENCY_SECONDS + size / (2 * SLOWEST_BYTES_PER_SECOND)
            wanted = self._window + size if is_quick else self._window // 2
            self._window = min(max(wanted, _NARROWEST_WINDOW_BYTES), _WIDEST_WINDOW_BYTES)

    @contextlib.contextmanager
    def _under_way(self, size: int) -> Iterator[None]:
        with self._changed:
            if size > _NEVER_WAITS_UP_TO_BYTES:
                self._changed.wait_for(lambda: self._bytes_under_way < self._window or self._is_abandoned)
            self._go_on()
            self._bytes_under_way += size
        try:
            yield
        finally:
            with self._changed:
                self._bytes_under_way -= size
                self._changed.notify_all()

    def _start(self, request: Callable[[], object]) -> list[BaseException | None]:
        """Start a request on a thread that can be left behind, as nothing interrupts obstore. The list gets its end."""
        outcome: list[BaseException | None] = []

        def run() -> None:
            failure = None
            try:
                request()
            except BaseException as error:
                failure = error
            with self._changed:
                outcome.append(failure)
                self._progressed_at = time.monotonic()
                self._changed.notify_all()

        threading.Thread(target=run, daemon=True).start()
        return outcome
