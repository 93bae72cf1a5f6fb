"""Lets one process compile a key while the others on the machine wait for its entry."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from ..clock import time
from ..debug import log, swallowing
from ..keys.names import hash_of
from .backends.base import OURS, RECORDS
from .backends.folder import FolderStore
from .locks import acquire, is_still_at, lock_file, release

CLAIMS = f"{OURS}/claims"
SILENCE_SECONDS = 10.0
"""A compiler that shows no sign of life for this long has been stopped."""
LONGEST_WAIT_SECONDS = 3600.0

_BEAT_SECONDS = 1.0
_POLL_SECONDS = 0.01


class _Heartbeat:
    """Touches the claims that this process holds. XLA releases the GIL while it compiles."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._paths: set[str] = set()
        self._lock = threading.Lock()
        self._is_running = False

    @contextlib.contextmanager
    def beating(self, path: str) -> Iterator[None]:
        with self._lock:
            self._paths.add(path)
            if not self._is_running:
                # At interpreter shutdown no thread can start. Waiters then give up early, which is safe.
                with swallowing(RuntimeError):
                    threading.Thread(target=self._beat, name="jaxcache-heartbeat", daemon=True).start()
                    self._is_running = True
        try:
            yield
        finally:
            self._paths.discard(path)

    def _beat(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            with self._lock:
                if not (paths := list(self._paths)):
                    self._is_running = False
                    return
            for path in paths:
                with swallowing(OSError), contextlib.suppress(FileNotFoundError):  # It may just have been given up.
                    os.utime(path)


_heartbeat = _Heartbeat()


@contextlib.contextmanager
def claim(folder: FolderStore, key: str, is_worth_waiting: Callable[[float], bool]) -> Iterator[None]:
    """Enter when it is time to look for the entry once more and, failing that, to compile.

    `is_worth_waiting` is told for how many seconds another process has been compiling the key.
    """
    name = f"{CLAIMS}/{hash_of(key)}"
    path = folder.path(name)
    with lock_file(folder.create(name, os.O_RDWR)) as descriptor:
        if not (held := acquire(descriptor, 0)) and is_worth_waiting(_age(descriptor)):
            held = _wait(descriptor)
            _forget_failed_lookups(folder)
        # A compiler that finished has removed the file, and all its waiters go at once. One that died has left it,
        # and a single waiter takes over.
        if not held or not is_still_at(descriptor, path):
            release(descriptor)
            yield
            return
        with swallowing(OSError):
            os.pwrite(descriptor, b"%20.3f" % time.time(), 0)
        owner = os.getpid()
        try:
            with _heartbeat.beating(path):
                yield
        finally:
            if os.getpid() == owner:
                with swallowing(OSError):
                    os.unlink(path)


def _forget_failed_lookups(folder: FolderStore) -> None:
    """Open the folders, since NFS remembers that a name was missing until it next asks about its folder."""
    for path in (folder.place, folder.path(RECORDS)):
        with contextlib.suppress(OSError), os.scandir(path) as names:
            next(names, None)


def _age(descriptor: int) -> float:
    try:
        return time.time() - float(os.pread(descriptor, 20, 0))
    except ValueError:
        return 0.0


def _wait(descriptor: int) -> bool:
    log("another process is compiling this key, so this one waits")
    started = heard = time.monotonic()
    last_beat = os.fstat(descriptor).st_mtime_ns
    while not acquire(descriptor, 0):
        time.sleep(_POLL_SECONDS)
        now, beat = time.monotonic(), os.fstat(descriptor).st_mtime_ns
        if beat != last_beat:
            last_beat, heard = beat, now
        if now - heard > SILENCE_SECONDS or now - started > LONGEST_WAIT_SECONDS:
            return False
    return True
