"""Uses a second core for a listing, which is bound by the interpreter and so gains nothing from threads."""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

FORK_FROM_ITEMS = 2000


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def can_fork() -> bool:
    """A process with threads, as any that has used JAX or obstore is, cannot be forked safely."""
    is_single_threaded = threading.active_count() == 1 and not {"jax", "obstore"} & sys.modules.keys()
    return sys.platform == "linux" and is_single_threaded and cores() > 1


@contextlib.contextmanager
def beside(work: Callable[[], T], items: int) -> Iterator[Callable[[], T]]:
    """Start `work` in a child, if that is safe and pays. Yield a way to get its result, which must be plain data."""
    child = None
    if items >= FORK_FROM_ITEMS and can_fork():
        reading, writing = os.pipe()
        with contextlib.suppress(OSError):
            child = os.fork()
        if child == 0:
            try:
                os.close(reading)
                with open(writing, "wb") as output:
                    output.write(marshal.dumps(work(), 2))  # type: ignore[arg-type]
            finally:
                os._exit(0)
        os.close(writing)
        if child is None:
            os.close(reading)
    if child is None:
        yield work
        return

    def result() -> T:
        try:
            found: T = marshal.loads(pipe.read())
        except (EOFError, ValueError):
            return work()  # The child failed. Doing it here raises the same error where it can be seen.
        return found

    try:
        with open(reading, "rb") as pipe:
            yield result
    finally:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)
