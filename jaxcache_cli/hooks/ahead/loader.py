"""The thread that prepares guesses, and what keeps it out of the way of an exit or a fork."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from ...debug import log, swallowing
from ...formats import entry
from ...keys.names import short_name
from ...store.load_lists import Item, LoadList
from .. import checks
from ..jax import compiling, executables
from ..request import Candidate, Prepared, Request, Served
from .guesses import Guess, Guesses
from .room import give_back_freed_memory, room_bytes
from .shelf import Shelf

LOADING_PLATFORMS = {"cpu"}
"""Elsewhere a loaded program takes device memory, which the program may have none of to spare."""
IDLE_SECONDS = 300.0

_LONGEST_LOAD_SECONDS = 120.0
_TRIM_AFTER_BYTES = 2 << 20

_loading = threading.RLock()
_running: set[Loader] = set()


class Supply(Protocol):
    """Where a loader gets its list and its entries. `open`, `read` and `close` are called on its thread."""

    def open(self) -> tuple[LoadList, bool] | None:
        """The list, and whether its keys are those that this process computes."""

    def name_of(self, item: Item) -> str: ...
    def name_for(self, request: Request) -> str | None: ...

    def read(self, item: Item, upcoming: Callable[[], list[Item]]) -> Candidate | None: ...

    def note_request(self, name: str) -> None: ...
    def note_wait(self, seconds: float) -> None: ...

    def confirm(self, found: Candidate) -> bool:
        """A request is about to use it. False if it is no longer to be had."""

    def interrupt(self) -> None: ...
    def close(self) -> None: ...
    def abandon(self) -> None: ...


class Loader:
    def __init__(self, supply: Supply, shelf: Shelf, backend: Any, directory: str, asked: list[str]) -> None:
        self.supply, self._shelf, self._backend, self._directory = supply, shelf, backend, directory
        self._guesses: Guesses | None = None
        self._asked_early = [(name, "") for name in asked]
        """Names and modules, until the list is here."""
        self._current: Guess | None = None
        self._is_stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="jaxcache-load-ahead", daemon=True)
        executables.survive_forks(backend)
        _running.add(self)
        # JAX registers its own as it is imported, so this one runs before JAX lets go of its backends.
        atexit.register(self.finish)
        self._thread.start()

    # The program's side.

    def note_request(self, name: str, module: str) -> None:
        self.supply.note_request(name)
        with self._changed:
            if self._guesses is None:
                self._asked_early.append((name, module))
            else:
                self._guesses.note_request(name, module)
                self._changed.notify_all()

    def take(self, name: str) -> tuple[Guess | None, float]:
        """With the seconds that it waited."""
        started = time.perf_counter()
        with self._changed:
            self._changed.wait_for(lambda: not (self._current and self._current.name == name), _LONGEST_LOAD_SECONDS)
            guess, waited = self.discard(name), time.perf_counter() - started
        self.supply.note_wait(waited)
        return guess, waited

    def discard(self, name: str) -> Guess | None:
        with self._changed:
            self._changed.notify_all()
            return self._guesses.remove(name) if self._guesses else None

    @property
    def is_running(self) -> bool:
        return not self._is_stopped

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        self.supply.interrupt()

    def finish(self) -> None:
        """A thread that comes back from XLA while Python shuts down aborts the process."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join(_LONGEST_LOAD_SECONDS)
        atexit.unregister(self.finish)
        _running.discard(self)

    def _abandon(self) -> None:
        """In a forked child. Freeing an executable there could wait for a thread that it lacks."""
        self._is_stopped, self._changed = True, threading.Condition()
        atexit.unregister(self.finish)
        executables.leak(self)
        self.supply.abandon()

    # The thread's side.

    def _run(self) -> None:
        try:
            with swallowing(Exception), contextlib.closing(self.supply), contextlib.ExitStack() as mark:
                if opened := self.supply.open():
                    self._plan(*opened)
                    while self._wait_for_work(mark):
                        self._prepare_all(mark)
        finally:
            with self._changed:
                self._is_stopped, self._current, self._backend = True, None, None
                self._guesses = Guesses([], 0)
                self._changed.notify_all()

    def _plan(self, load_list: LoadList, has_our_keys: bool) -> None:
        may_load = has_our_keys and self._backend.platform in LOADING_PLATFORMS
        here = {device.id for device in self._backend.local_devices()}
        guesses = [
            Guess(self.supply.name_of(item), item, position, may_load and item.is_loadable)
            for position, item in enumerate(load_list.with_options_for(self._directory).items)
            if here.intersection(item.devices)
        ]
        log(f"{'loading' if may_load else 'reading'} ahead: the last run's list has {len(guesses)}")
        planned = Guesses(guesses, room_bytes())
        with self._changed:
            self._guesses = planned
            for name, module in self._asked_early:
                planned.note_request(name, module)
                planned.remove(name)

    def _start_next(self) -> Guess | None:
        with self._changed:
            self._current = self._guesses.start_next() if self._guesses and not self._is_stopped else None
            self._changed.notify_all()
            return self._current

    def _wait_for_work(self, mark: contextlib.ExitStack) -> bool:
        mark.close()
        with self._changed:
            while not self._start_next():
                if self._is_stopped or not self._guesses or not self._changed.wait(IDLE_SECONDS):
                    return False
        return True

    def _prepare_all(self, mark: contextlib.ExitStack) -> None:
        mark.enter_context(self._shelf.marked())
        while self._current:
            self._prepare(self._current)
            size = self._current.item.size
            self._start_next()
            if size >= _TRIM_AFTER_BYTES:
                give_back_freed_memory()

    def _upcoming(self) -> list[Item]:
        with self._changed:
            return [guess.item for guess in self._guesses.upcoming()] if self._guesses else []

    def _prepare(self, guess: Guess) -> None:
        started, spent = time.perf_counter(), _processor_seconds()
        found = self.supply.read(guess.item, self._upcoming)
        if found is None or not isinstance(served := checks.examine(found), Served):
            self.discard(guess.name)
            return
        contents, executable = served.contents, None
        if guess.is_to_load:
            with swallowing(Exception):
                executable, contents = self._load(guess.item, served.plain), contents._replace(plain=None)
        seconds = max(min(time.perf_counter() - started, _processor_seconds() - spent), 0.0)
        log(f"{short_name(found.key)}: {'read' if executable is None else 'loaded'} ahead in {seconds:.3f} s")
        guess.found = found._replace(prepared=Prepared(contents, executable, seconds))

    def _load(self, item: Item, plain: bytes) -> Any:
        by_id = {device.id: device for device in self._backend.devices()}
        devices = [by_id[number] for number in item.devices]
        with _loading:
            compile_options = compiling.parse_options(item.options)
            return compiling.load_executable(self._backend, plain[entry.HEADER_BYTES :], devices, compile_options)


def _processor_seconds() -> float:
    """Of all threads but the main one. Some releases load on a pool, and a clock would count each wait for the GIL."""
    main = threading.main_thread().ident
    if main is None or not hasattr(time, "pthread_getcpuclockid"):
        return time.thread_time()
    return -time.clock_gettime(time.pthread_getcpuclockid(main)) + time.process_time()


def _before_fork() -> None:
    """The child would inherit any lock that XLA holds in the middle of a load."""
    _loading.acquire(timeout=_LONGEST_LOAD_SECONDS)


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # The wait for it was cut short.
        _loading.release()


def _in_child() -> None:
    global _loading
    _loading = threading.RLock()
    while _running:
        _running.pop()._abandon()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
