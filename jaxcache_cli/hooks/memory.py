"""Measures what a process's executables hold, and what its compiles take. docs/compile-cost.md says how."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ..clock import time
from ..runs.events import ENOUGH_MEASURED, Held, MemorySample
from .jax import executables
from .memory_limits import count_mappings, free_bytes, most_mappings

_PROBE_BYTES = 1 << 20
_SHARE_OF_RUN = 0.003
_SHARE_WHEN_WARM, _SHARE_WHEN_COLD = 0.02, 0.5
"""Of a function's time for tracing, which a compile takes many times over."""
_ANY_COMPILE_SECONDS = 0.002
_SAMPLE_GROWTH = 1.25


class Resident(NamedTuple):
    """A process's resident bytes."""

    total: int
    in_files: int
    """Its libraries' code, mostly, which the first compile pages in."""


def resident() -> Resident | None:
    with contextlib.suppress(OSError):
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)
        try:
            return Resident(*(int(pages) * resource.getpagesize() for pages in os.read(descriptor, 256).split()[1:3]))
        finally:
            os.close(descriptor)
    return None


def _highest_resident() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


@functools.cache
def _heap_reader() -> Callable[[], int] | None:
    """A function that gives the bytes which malloc has handed out. None unless that is glibc's, from 2.33."""
    import ctypes

    class Figures(ctypes.Structure):
        _fields_ = (("each", ctypes.c_size_t * 10),)

    if (mallinfo := getattr(ctypes.PyDLL(None), "mallinfo2", None)) is None:
        return None
    mallinfo.restype = Figures

    def read() -> int:
        figures = mallinfo().each
        return int(figures[4] + figures[7])  # Mapped, and in arenas.

    # With another allocator preloaded, glibc still answers, and its figures never move.
    before, probe = read(), bytes(_PROBE_BYTES)
    return read if read() - before > len(probe) // 2 else None


class _Busy:
    """The threads that are at work in JAX. Memory is the whole process's, so a figure counts only if one was alone."""

    def __init__(self) -> None:
        self.threads: set[int] = set()
        self.last: int | None = None
        """The latest to have begun or ended something."""

    def begin(self) -> bool:
        """Return whether this thread has been the only one since it last began something."""
        earlier, self.last = self.last, threading.get_ident()
        self.threads.add(self.last)
        return earlier == self.last and self.is_alone

    def end(self) -> None:
        self.last = threading.get_ident()
        self.threads.discard(threading.get_ident())

    @property
    def is_alone(self) -> bool:
        """Whether this thread has been the only one since it last began something."""
        return self.last == threading.get_ident() and len(self.threads) == 1


busy = _Busy()
os.register_at_fork(after_in_child=busy.threads.clear)


class Measurement:
    """The memory of one request, and of its lowering, whose module JAX keeps as long as the executable."""

    def __init__(self, heap: int | None) -> None:
        self.heap = heap
        self.to_come = 0
        """The bytes that JAX will add once the request is over."""
        self._start: tuple[Resident, int] | None = None
        self._most = 0

    def begin_compile(self, now: Resident | None) -> None:
        self._start = now and (now, _highest_resident())

    def see(self, now: Resident) -> None:
        self._most = max(self._most, now.total - now.in_files)

    def peak(self) -> int | None:
        """The most that the compile added. It is exact if the process's own peak has moved, and else sampled."""
        if self._start is None or (now := resident()) is None:
            return None
        self.see(now)
        start, highest = self._start
        if _highest_resident() > highest:
            self.see(now._replace(total=_highest_resident()))
        return max(self._most - (start.total - start.in_files), 0)


class MemoryMeter(executables.ByExecutable[tuple[Hashable, int | None]]):
    """A process's live executables, each with its function and its bytes."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[Hashable, Held] = {}
        self._lock = threading.RLock()
        self._started = time.perf_counter()
        self._spent = self._cost = 0.0
        """The seconds that reading the heap has taken, in all and last time."""
        self.is_cold = True
        """Whether the last request missed."""
        self._made = self._made_at_sample = 0
        self._sampled = 0.0

    def _read_heap(self) -> int | None:
        read, began = _heap_reader(), time.thread_time()
        found = read() if read else None
        self._cost = time.thread_time() - began
        self._spent += self._cost
        return found

    def measure(self, seconds_so_far: float, function: Hashable | None) -> Measurement:
        """Begin one. Reading the heap walks its free blocks, which can be slow, so a small request may go without.

        `function` is given if it is worth more than one of JAX's own operations.
        """
        allowed = seconds_so_far * _SHARE_WHEN_WARM
        if self.is_cold and function:
            is_among_first = self._held.get(function, (0, 0, 0))[1] < ENOUGH_MEASURED
            allowed = max(seconds_so_far * _SHARE_WHEN_COLD, _ANY_COMPILE_SECONDS) if is_among_first else allowed
        is_spare = self._spent <= (time.perf_counter() - self._started) * _SHARE_OF_RUN
        return Measurement(self._read_heap() if is_spare or self._cost <= allowed else None)

    def growth(self, measurement: Measurement) -> int | None:
        """What the heap has gained. It loses if the program's own garbage was collected meanwhile."""
        if measurement.heap is None or (now := self._read_heap()) is None or now < measurement.heap:
            return None
        return now - measurement.heap + measurement.to_come

    def _change(self, function: Hashable, size: int | None, sign: int) -> Held:
        number, measured, total = self._held.pop(function, (0, 0, 0))
        held = number + sign, measured + sign * (size is not None), total + sign * (size or 0)
        if held[0]:
            self._held[function] = held
        return held

    def add(self, identity: int, function: Hashable, size: int | None) -> Held:
        """Note a new executable, and return all that its function now holds."""
        with self._lock:
            self.forget(identity)
            self.rows[identity] = function, size
            self._made += 1
            return self._change(function, size, 1)

    def forget(self, identity: int) -> None:
        with self._lock:
            if row := self.rows.pop(identity, None):
                self._change(*row, -1)

    def sample(self, *, is_last: bool = False) -> MemorySample | None:
        """The process's figures, if they are due. Each waits for a quarter more requests or time, so there are few."""
        elapsed = time.perf_counter() - self._started
        has_grown = self._made >= self._made_at_sample * _SAMPLE_GROWTH + 10 or not self._made_at_sample
        is_due = self._made > self._made_at_sample and (has_grown or elapsed >= self._sampled * _SAMPLE_GROWTH + 1)
        if not (is_due or (is_last and self._made)):
            return None
        self._made_at_sample, self._sampled = self._made, elapsed
        return MemorySample(
            event="memory",
            time=round(time.time(), 3),
            executables=len(self.rows),
            mappings=count_mappings(),
            most_mappings=most_mappings(),
            resident=now.total if (now := resident()) else None,
            free=free_bytes(),
        )
