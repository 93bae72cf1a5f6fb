"""Keeps the steps that are under way in a file, for a reader who asks while the compiler runs, or after a kill.

The program's own thread writes it as each step begins and ends, since a crash gives no warning. A second thread adds
what only a slow step needs: the time, the memory, and the note by which its miss can be explained.
"""

from __future__ import annotations

import os
import threading
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable

from ..clock import time
from ..debug import swallowing
from ..descriptors import KeptDescriptor
from ..encoding import to_json
from ..keys.record import Record
from ..runs.context import RunContext
from ..runs.events import BegunStep, Steps
from ..runs.journal import note_under_way
from .memory import Measurement, MemoryMeter, Resident, resident

_TICK_SECONDS, _TICK_WHILE_COMPILING = 0.25, 0.02
_IDLE_SECONDS = 1.0
_NOTE_AFTER_SECONDS = 1.0


class NotedStep:
    def __init__(self, step: BegunStep) -> None:
        self.step, self.began = step, time.perf_counter()
        self.measurement: Measurement | None = None
        self.get_record: Callable[[], Record | None] | None = None
        self.note_path: str | None = None


class StepFile:
    def __init__(self, run: RunContext, meter: MemoryMeter) -> None:
        self._run, self._meter = run, meter
        self._open: list[NotedStep] = []
        self._resident: Resident | None = None
        self._descriptor: KeptDescriptor | None = None
        self._path: str | None = None
        self._lock, self._wake = threading.RLock(), allocate_lock()
        self._is_watched = self._is_closed = False
        self._is_asked_to_stop = self._is_behind = False

    def begin(self, step: BegunStep) -> NotedStep:
        with self._lock:
            self._open.append(opened := NotedStep(step))
            self.write()
            if not (self._is_watched or self._is_closed):
                with swallowing(RuntimeError):  # No thread can start.
                    start_new_thread(self.watch, ())
                    self._is_watched = True
        return opened

    def begin_compile(self, opened: NotedStep) -> None:
        self._resident = resident()
        if opened.measurement:
            opened.measurement.begin_compile(self._resident)
        self.write()
        self._wake_watcher()

    def end(self, opened: NotedStep, *, is_followed: bool = False) -> None:
        """If it `is_followed` at once by another, that one's write will do. Failing that, the watcher's does."""
        with self._lock:
            self._open = [each for each in self._open if each is not opened]
            opened.get_record, self._is_behind = None, True
            if not is_followed:
                self.write()
            if opened.note_path and not self._is_closed:
                with swallowing(OSError):
                    os.unlink(opened.note_path)

    def drop(self, thread: int, since: float) -> None:
        """End the steps that this thread has begun since then."""
        for opened in [each for each in self._open if each.step["thread"] == thread and each.began >= since]:
            self.end(opened)
        self.write()

    def stop_watching(self) -> None:
        """Have the idle thread end, and wait briefly for that."""
        self._is_asked_to_stop, deadline = True, time.monotonic() + _TICK_SECONDS
        while self._is_watched and not self._open and time.monotonic() < deadline:
            self._wake_watcher()
            time.sleep(0.001)
        self._is_asked_to_stop = False

    def _file(self) -> KeptDescriptor | None:
        if not (self._descriptor and self._descriptor.is_open) and (own := self._run.journal.own_folder()):
            self._path, self._resident = own.path(name := self._run.journal.steps_name), resident()
            self._descriptor = KeptDescriptor(own.create(name, os.O_WRONLY))
        return self._descriptor

    def write(self) -> None:
        """Write over what is there. A reader stops at the first line's end."""
        with self._lock, swallowing(OSError):
            if self._is_closed or (descriptor := self._file()) is None:
                return
            line, self._is_behind = b"", False
            if self._open:
                steps, size = [each.step for each in self._open], self._resident and self._resident.total
                line = to_json(Steps(event="steps", time=time.time(), steps=steps, resident=size))
            os.pwrite(descriptor.fileno(), line + b"\n", 0)

    def _wake_watcher(self) -> None:
        with self._lock:
            if self._wake.locked():
                self._wake.release()

    def watch(self) -> None:
        written = active = time.perf_counter()
        while True:
            is_compiling = any(each.step["phase"] == "compile" for each in self._open[:])
            self._wake.acquire(timeout=_TICK_WHILE_COMPILING if is_compiling else _TICK_SECONDS)
            now = time.perf_counter()
            with self._lock:
                if self._is_closed or (not self._open and (self._is_asked_to_stop or now - active > _IDLE_SECONDS)):
                    self._is_watched = False
                    self._release()
                    return
            with swallowing(Exception):
                if self._open:
                    active = now
                    self._sample_resident()
                    if now - written >= _TICK_SECONDS:
                        written = now
                        self._write_notes()
                        self.write()
                elif self._is_behind:
                    self.write()
                if sample := self._meter.sample():
                    self._run.journal.write(sample)

    def _sample_resident(self) -> None:
        self._resident = now = resident()
        for each in self._open[:]:
            if now and each.measurement:
                each.measurement.see(now)

    def _write_notes(self) -> None:
        for opened in self._open[:]:
            get_record, own = opened.get_record, self._run.journal.own_folder()
            if (
                get_record
                and own
                and time.time() - opened.step["time"] >= _NOTE_AFTER_SECONDS
                and (record := get_record())
            ):
                opened.get_record, name = None, note_under_way(self._run.id, record.key)
                with own.staged(record.without("module").encode()) as staged, self._lock:
                    if opened in self._open and not self._is_closed:
                        own.publish(staged, name)
                        opened.note_path = own.path(name)

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor:
            with swallowing(OSError):
                descriptor.close()

    def abandon(self) -> None:
        """Leave the file to the parent process. Its lock may be held by a thread that this one lacks."""
        self._lock, self._is_closed, self._path = threading.RLock(), True, None
        self._release()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._release()
            self._wake_watcher()
            for path in filter(None, [self._path, *(each.note_path for each in self._open)]):
                with swallowing(OSError):
                    os.unlink(path)
