"""File locks with bounded waits. They only save work: on some file systems `flock` succeeds for everyone."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator

from ..clock import time
from ..debug import log_swallowed
from .backends.folder import SAFE_OPEN, FolderStore

STOCK_LOCK = ".lockfile"

_open_locks: set[int] = set()


def _close_inherited() -> None:
    """Close a forked child's copies of the locks, which would stay held after the parent died."""
    while _open_locks:
        with contextlib.suppress(OSError):
            os.close(_open_locks.pop())


os.register_at_fork(after_in_child=_close_inherited)


@contextlib.contextmanager
def lock_file(descriptor: int) -> Iterator[int]:
    """Own a descriptor that will be locked. Closing it releases the lock."""
    _open_locks.add(descriptor)
    try:
        yield descriptor
    finally:
        if descriptor in _open_locks:
            _open_locks.discard(descriptor)
            os.close(descriptor)


def acquire(descriptor: int, timeout: float) -> bool:
    deadline, pause = time.monotonic() + timeout, 0.0002
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
        except OSError as error:
            log_swallowed(error)
            return True  # This file system has no locks.
        time.sleep(pause)
        pause = min(pause * 2, 0.01)


def release(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def is_still_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def locked(folder: FolderStore, name: str, timeout: float) -> Iterator[int | None]:
    """Yield the file's descriptor, or None if it stayed locked for `timeout` seconds."""
    with lock_file(folder.create(name, os.O_RDWR)) as descriptor:
        yield descriptor if acquire(descriptor, timeout) else None


@contextlib.contextmanager
def stock_lock(folder: FolderStore, timeout: float) -> Iterator[bool]:
    """Keep a capped stock JAX out, if one has been here: its put fails when a file vanishes while it counts."""
    path, deadline = folder.path(STOCK_LOCK), time.monotonic() + timeout
    while folder.status(STOCK_LOCK):
        try:
            # NFS gives an exclusive lock only to a writer.
            writable = os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
            opened = os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | SAFE_OPEN)
        except FileNotFoundError:
            break
        with lock_file(opened) as descriptor:
            held = acquire(descriptor, deadline - time.monotonic())
            # Some releases of filelock remove the file as they let go.
            if not held or is_still_at(descriptor, path):
                yield held
                return
    yield True
