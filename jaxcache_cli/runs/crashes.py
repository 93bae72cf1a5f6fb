"""Finds out which entry killed a process, so that no other loads it. See docs/formats.md.

While a process loads, a file in the user's folder says what. Python's faulthandler adds to it if the process crashes,
which a kill from outside does not do. Whoever next finds the file gives the verdict.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal, TypedDict

from ..clock import time
from ..debug import log, swallowing
from ..descriptors import KeptDescriptor
from ..encoding import to_json
from ..errors import JaxCacheError, MissingError
from ..keys.names import hash_of, is_key
from ..schema import from_json
from ..settings import is_url
from ..store.backends.base import OURS
from ..store.backends.folder import FolderStore
from ..store.user import PerCacheStore, user_store
from .events import ProcessId
from .journal import is_alive, this_process

_LOADING, _VERDICTS = "loading", f"{OURS}/crashes"
_CRASHED, _AVOIDED, _SUSPECTED = ".crashed.v1", ".avoided.v1", ".suspected.v1"
_FIRST_BYTES, _MAX_BYTES = 1024, 1 << 20
_FORGOTTEN_SECONDS = 7 * 86400
_DEATHS_TO_AVOID = 3
"""The number of deaths in a row, all in one entry's load, after which it is avoided."""
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_is_enabled = faulthandler.is_enabled

Ending = Literal["crash", "kill", "sent-fault"]
"""How a command's program ended, where `run` can tell. The last is a signal like a crash's, that `run` got too."""


class _Load(TypedDict):
    key: str
    cache: str
    is_cache_writable: bool
    command: str
    thread: int
    is_ahead: bool


class _Loading(TypedDict):
    process: ProcessId
    loads: list[_Load]


class _Descriptor:
    """A file for faulthandler. Only that holds it, so it lives until the program takes faulthandler over."""

    def __init__(self, number: int) -> None:
        self.fileno = lambda: number


def _disable(kept: list[signal.Signals]) -> None:
    """Turn faulthandler off, but keep handlers that the program has set. `signal.signal` needs the main thread."""
    if not kept:
        faulthandler.disable()
        return
    import ctypes

    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    handlers = {number: ctypes.c_void_p(get(number)) for number in kept}
    faulthandler.disable()
    for number, handler in handlers.items():
        ctypes.pythonapi.PyOS_setsig(number, handler)


class _CurrentLoads:
    """The loads of this process. There is one faulthandler, and so one file."""

    def __init__(self) -> None:
        self._loads: list[_Load] = []
        self._file: tuple[str, KeptDescriptor] | None = None
        self._watch: weakref.ref[_Descriptor] | None = None
        self._handlers: list[object] = []
        self._size = 0
        self._lock = threading.RLock()

    @cached_property
    def _process(self) -> ProcessId:
        return this_process()

    def add(self, user: FolderStore, load: _Load) -> None:
        with self._lock, swallowing(OSError, RuntimeError):
            self._loads = [*(each for each in self._loads if each is not load), load]
            if self._file and not self._file[1].is_open and (path := self.close()):
                os.unlink(path)
            if self._file is None:
                name = f"{_LOADING}/{os.urandom(8).hex()}.v1"
                self._file = user.path(name), KeptDescriptor(user.create(name, os.O_WRONLY))
                self._size = 0
                if not _is_enabled():
                    self._watch = weakref.ref(descriptor := _Descriptor(self._file[1].fileno()))
                    self._handlers = list(map(signal.getsignal, _FAULTS))
                    faulthandler.is_enabled = lambda: _is_enabled() and not self._is_ours  # The program runs on.
                    faulthandler.enable(descriptor)
            self._write(self._file[1])

    def _write(self, file: KeptDescriptor) -> None:
        """Write over what is there. ext4 would send a file that was truncated to the disk as it is closed."""
        line = to_json(_Loading(process=self._process, loads=self._loads)).ljust(self._size or _FIRST_BYTES)
        os.pwrite(descriptor := file.fileno(), line, 0)
        if len(line) > self._size:
            self._size = os.lseek(descriptor, len(line), os.SEEK_SET)  # That is where faulthandler will write.

    @property
    def _is_ours(self) -> bool:
        return bool(self._watch and self._watch())

    def remove(self, load: _Load) -> None:
        with self._lock, swallowing(OSError):
            self._loads = [each for each in self._loads if each is not load]
            if self._file and self._loads:
                self._write(self._file[1])
            elif path := self.close():
                os.unlink(path)

    def close(self) -> str | None:
        if self._is_ours:
            _disable([n for n, was in zip(_FAULTS, self._handlers, strict=True) if signal.getsignal(n) is not was])
        if self._watch:
            faulthandler.is_enabled, self._watch = _is_enabled, None
        file, self._file = self._file, None
        if file:
            file[1].close()
        return file[0] if file else None


_current_loads = _CurrentLoads()


def _forked() -> None:
    global _current_loads
    _current_loads.close()
    _current_loads = _CurrentLoads()


os.register_at_fork(after_in_child=_forked)


def _stores(cache: str, user_place: str) -> list[FolderStore]:
    """The places of the verdicts on a cache's entries: the user's own, and then the cache's."""
    return [PerCacheStore(cache, user_place), *([] if is_url(cache) else [FolderStore(cache)])]


def _verdict(load: _Load, report: bytes, ending: Ending | None) -> str | None:
    if ending == "sent-fault" or (ending == "kill" and not report):
        return None
    if not report and ending is None:
        return _SUSPECTED  # A kill, a stack that overflowed, or a crash that the program's own faulthandler took.
    thread = re.search(rb"Current thread 0x([0-9a-f]+)", report)
    if thread and int(thread[1], 16) != load["thread"]:
        return None
    # A watchdog can send an abort. XLA's own threads load on some releases, but beside a load ahead they compute too.
    return _AVOIDED if report.startswith(b": Aborted") or (load["is_ahead"] and not thread) else _CRASHED


def _mark(load: _Load, verdict: str, user_place: str) -> bool:
    """Store a verdict, and return whether the entry is compiled from now on. Only certainty goes in the cache."""
    own, *shared = _stores(load["cache"], user_place)
    name = f"{_VERDICTS}/{hash_of(load['key'])}"
    if verdict == _SUSPECTED and (deaths := own.stat(name + _SUSPECTED)) and deaths.size + 1 >= _DEATHS_TO_AVOID:
        verdict = _AVOIDED
    log(f"a process died while it loaded {load['key']}: {verdict}")
    is_for_all = verdict == _CRASHED and load["is_cache_writable"] and os.path.isdir(load["cache"])
    for store in [own, *(shared if is_for_all else [])]:
        with swallowing(OSError):
            store.append(name + verdict, b"" if verdict == _CRASHED else b"x")
    return verdict != _SUSPECTED


def judge_dead_loads(user_place: str, command: str | None = None, ending: Ending | None = None) -> list[str]:
    """Deal with the files of processes that died in a load. Return the keys that crashed those of `command`."""
    user, keys = user_store(user_place), []
    with swallowing(OSError):
        for file in (file for file in user.items(_LOADING) if file.name.endswith(".v1")):
            with swallowing(OSError, JaxCacheError), contextlib.suppress(MissingError):
                name = f"{_LOADING}/{file.name}"
                line, _, report = user.read(name, _MAX_BYTES).partition(b"Fatal Python error")
                found = from_json(line, _Loading)
                is_old = time.time() - file.modified_ns / 1e9 > _FORGOTTEN_SECONDS
                if found and (report or is_alive(found["process"]) is False):
                    for load in (load for load in found["loads"] if is_key(load["key"])):
                        is_ours = load["command"] == command
                        verdict = _verdict(load, report, ending if is_ours else None)
                        if verdict and _mark(load, verdict, user_place) and is_ours:
                            keys.append(load["key"])
                elif not is_old:
                    continue
                user.delete(name)
    return keys


class Crashes:
    """What one process knows of the entries of one cache."""

    def __init__(self, cache: str, user_place: str, command: str) -> None:
        self._cache, self._user_place, self._command = cache, user_place, command
        self._user = user_store(user_place)
        self.is_cache_writable = False

    @cached_property
    def _verdicts(self) -> set[str]:
        judge_dead_loads(self._user_place)
        names: set[str] = set()
        for store in _stores(self._cache, self._user_place):
            with swallowing(OSError):
                names.update(store.names(_VERDICTS))
        return names

    def has_killed(self, key: str) -> bool:
        if not self._verdicts:
            return False
        if (name := hash_of(key) + _AVOIDED) in self._verdicts:
            with swallowing(OSError):
                mark = os.stat(_stores(self._cache, self._user_place)[0].path(f"{_VERDICTS}/{name}"))
                if time.time() - mark.st_mtime < _FORGOTTEN_SECONDS:
                    return True
        return hash_of(key) + _CRASHED in self._verdicts

    def forgive(self, key: str) -> None:
        """Drop the verdicts on a key, whose entry has loaded after all, or is a new one."""
        if not self._verdicts:
            return
        for name in {hash_of(key) + each for each in (_CRASHED, _AVOIDED, _SUSPECTED)} & self._verdicts:
            self._verdicts.discard(name)
            for store in _stores(self._cache, self._user_place)[: 1 + self.is_cache_writable]:
                with swallowing(OSError):
                    store.delete(f"{_VERDICTS}/{name}")

    def _load(self, key: str, *, is_ahead: bool) -> _Load:
        return _Load(
            key=key,
            cache=self._cache,
            is_cache_writable=self.is_cache_writable,
            command=self._command,
            thread=threading.get_ident(),
            is_ahead=is_ahead,
        )

    @contextlib.contextmanager
    def loading(self, key: str) -> Iterator[None]:
        loads, load = _current_loads, self._load(key, is_ahead=False)
        try:
            loads.add(self._user, load)
            yield
        finally:
            loads.remove(load)
        self.forgive(key)

    @contextlib.contextmanager
    def loading_ahead(self) -> Iterator[Callable[[str], None]]:
        """Yield a function that says which key this thread loads from then on, at the cost of one write."""
        loads, load = _current_loads, self._load("", is_ahead=True)

        def begin(key: str) -> None:
            load["key"] = key
            loads.add(self._user, load)

        try:
            yield begin
        finally:
            loads.remove(load)
