"""The thread that prepares guesses, and what keeps it out of the way of an exit or a fork."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from ...clock import time
from ...debug import log, swallowing
from ...formats import entry
from ...keys.names import short_name
from ...store.sidecars.load_lists import LoadList, LoadListItem
from .. import checks
from ..cache import HookedCache
from ..jax import executables, versions
from ..memory import busy
from ..memory_limits import MAPPINGS_PER_KERNEL, budget_bytes, give_back_freed_memory, spare_mappings
from ..request import Prepared, Served
from .guesses import Guess, GuessQueue
from .load_list_store import LoadListStore
from .readers import AheadReader

LOADING_PLATFORMS = {"cpu"}
"""Elsewhere a loaded program takes device memory, which the program may have none of to spare."""
IDLE_SECONDS = 300.0

_LONGEST_LOAD_SECONDS = 120.0
_TRIM_AFTER_BYTES = 2 << 20
_MEASURE_AFTER_BYTES = 8 << 20
_MAPPINGS_FOR_ONE_COUNT = 100

_loading = threading.RLock()
_running: set[Loader] = set()


class Loader:
    def __init__(
        self, reader: AheadReader, lists: LoadListStore, backend: Any, cache: HookedCache, asked: list[str]
    ) -> None:
        self.reader, self._lists, self._backend, self._cache = reader, lists, backend, cache
        self._unmeasured_bytes = self._mappings_in_hand = 0
        self._has_ended = False
        self._guesses: GuessQueue | None = None
        self._asked_early = [(name, "") for name in asked]
        """The names and modules of the requests that came before the list."""
        self._current: Guess | None = None
        self._is_stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="jaxcache-load-ahead", daemon=True)
        executables.survive_forks(backend)
        if backend.platform in LOADING_PLATFORMS and versions.supports("pickles"):
            executables.loaded.watch()
        _running.add(self)
        # JAX registers its own as it is imported, so this one runs before JAX lets go of its backends.
        atexit.register(self.finish)
        self._thread.start()

    # The program's side.

    def note_request(self, name: str, module: str) -> None:
        self.reader.note_request(name)
        with self._changed:
            if self._guesses is None:
                self._asked_early.append((name, module))
            else:
                self._guesses.note_request(name, module)
                self._changed.notify_all()

    def take(self, name: str) -> tuple[Guess | None, float]:
        """Hand over a guess once it is prepared, with the seconds that this waited."""
        started = time.perf_counter()
        with self._changed:
            self._changed.wait_for(lambda: not (self._current and self._current.name == name), _LONGEST_LOAD_SECONDS)
            guess, waited = self.discard(name), time.perf_counter() - started
        self.reader.note_wait(waited)
        return guess, waited

    def discard(self, name: str) -> Guess | None:
        with self._changed:
            self._changed.notify_all()
            return self._guesses.remove(name) if self._guesses else None

    def let_go(self) -> None:
        with self._changed:
            if self._guesses:
                self._guesses.let_go()
            self._current = None  # No request is to wait for it.

    @property
    def is_running(self) -> bool:
        return not self._is_stopped

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        self.reader.interrupt()

    def finish(self) -> None:
        """Stop the thread and await it, even after Ctrl-C: if it left XLA at shutdown, the process would abort."""
        deadline, interruption = time.monotonic() + _LONGEST_LOAD_SECONDS, None
        while self in _running:
            try:
                self.stop()
                # An interrupted `join` takes the thread for ended.
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._has_ended or not self._thread.ident, deadline - time.monotonic()
                    )
                atexit.unregister(self.finish)
                _running.discard(self)
            except BaseException as error:
                if time.monotonic() > deadline:
                    raise
                interruption = error
        if interruption:
            raise interruption

    def _abandon(self) -> None:
        """Give up in a forked child, and free nothing: that could wait for a thread which the child lacks."""
        self._is_stopped, self._changed = True, threading.Condition()
        atexit.unregister(self.finish)
        executables.leak(self)
        self.reader.abandon()

    # The thread's side.

    def _run(self) -> None:
        try:
            with swallowing(Exception), contextlib.closing(self.reader), contextlib.ExitStack() as mark:
                if opened := self.reader.open():
                    self._plan(*opened)
                    while self._wait_for_work(mark):
                        self._prepare_all(mark)
        finally:
            with self._changed:
                self._is_stopped, self._current, self._backend = True, None, None
                self._guesses, self._has_ended = GuessQueue([], 0), True
                self._changed.notify_all()

    def _plan(self, load_list: LoadList, has_our_keys: bool) -> None:
        may_load = has_our_keys and self._backend.platform in LOADING_PLATFORMS
        here = {device.id for device in self._backend.local_devices()}
        guesses = [
            Guess(self.reader.name_of(item), item, position, may_load and item.is_loadable)
            for position, item in enumerate(load_list.with_options_for(self._cache.location.spelled).items)
            if here.intersection(item.devices)
        ]
        log(f"{'loading' if may_load else 'reading'} ahead: the last run's list has {len(guesses)}")
        planned = GuessQueue(guesses, budget_bytes())
        with self._changed:
            self._guesses = planned
            for name, module in self._asked_early:
                planned.note_request(name, module)
                planned.remove(name)

    def _start_next(self) -> Guess | None:
        if self._guesses and self._unmeasured_bytes >= max(_MEASURE_AFTER_BYTES, self._guesses.budget // 8):
            self._guesses.budget, self._unmeasured_bytes = budget_bytes(), 0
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
        busy.begin()
        mark.callback(busy.end)
        mark.enter_context(self._lists.marked())
        begin_loading = mark.enter_context(self._cache.crashes.loading_ahead())
        while guess := self._current:
            self._prepare(guess, begin_loading)
            size = guess.item.size
            self._unmeasured_bytes += guess.cost
            del guess  # It may have been given up, and this would hold its executable.
            self._start_next()
            if size >= _TRIM_AFTER_BYTES:
                give_back_freed_memory()

    def _upcoming(self) -> list[LoadListItem]:
        with self._changed:
            return [guess.item for guess in self._guesses.upcoming()] if self._guesses else []

    def _prepare(self, guess: Guess, begin_loading: Callable[[str], None]) -> None:
        started, spent = time.perf_counter(), _processor_seconds()
        found = self.reader.read(guess.item, self._upcoming)
        served = found and checks.examine(found)
        if found is None or not isinstance(served, Served) or checks.crash_risk(self._cache, served):
            self.discard(guess.name)
            return
        contents, executable = served.contents, None
        mappings = MAPPINGS_PER_KERNEL * max(versions.kernels_in(served.plain), 1) if guess.is_to_load else 0
        if mappings and self._take_mappings(mappings):
            with swallowing(Exception):
                begin_loading(found.key)
                executable = executables.first_load.load(functools.partial(self._load, guess.item, served.plain))
                contents = contents._replace(plain=None)
                guess.mappings = mappings
                self._cache.crashes.forgive(found.key)
        seconds = max(min(time.perf_counter() - started, _processor_seconds() - spent), 0.0)
        log(f"{short_name(found.key)}: {'read' if executable is None else 'loaded'} ahead in {seconds:.3f} s")
        guess.found = found._replace(prepared=Prepared(contents, executable, seconds))

    def _take_mappings(self, number: int) -> bool:
        """Reserve memory mappings, if enough are left. Counting is as slow as a small load, so it does for several."""
        if number > self._mappings_in_hand:
            self._mappings_in_hand = min(spare_mappings(), number + _MAPPINGS_FOR_ONE_COUNT)
        if number > self._mappings_in_hand:
            log("loading no more ahead: the process is short of memory mappings")
            with self._changed:
                if self._guesses:
                    self._guesses.unload()
            return False
        self._mappings_in_hand -= number
        return True

    def _load(self, item: LoadListItem, plain: bytes) -> Any:
        by_id = {device.id: device for device in self._backend.devices()}
        devices = [by_id[number] for number in item.devices]
        with _loading:
            compile_options = executables.parse_options(item.options)
            return executables.load_executable(self._backend, plain[entry.HEADER_BYTES :], devices, compile_options)


def _processor_seconds() -> float:
    """The processor time of all threads but the main one."""
    # Some releases load on a pool, and a clock would count each wait for the GIL.
    main = threading.main_thread().ident
    if main is None or not hasattr(time, "pthread_getcpuclockid"):
        return time.thread_time()
    return -time.clock_gettime(time.pthread_getcpuclockid(main)) + time.process_time()


def _before_fork() -> None:
    """Wait for a load to end, since the child would inherit any lock that XLA holds in the middle of one."""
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
