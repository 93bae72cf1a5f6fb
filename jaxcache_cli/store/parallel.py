"""Spreads work on many entries over the machine's cores, or over many connections."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ..errors import JaxCacheError

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")
R = TypeVar("R")
Work = Callable[[Sequence[T]], list[R]]
"""A function of a batch of items. It may run in another process, so it must return what it finds."""
Progress = Callable[[int, int], None]
"""A callback that is told how many items are done, and of how many."""

CONNECTIONS = 32
_MAX_PROCESSES = 8
_MAX_THREADS = 4
_FORK_FROM_ITEMS = 2000
_MEANWHILE_FROM_ENTRIES = 10_000
_ONE_BY_ONE_UP_TO = 40_000
_LARGEST_BATCH = 500
_QUICK_BATCHES = 32

_forked_work: Callable[[slice], Any]


def no_progress(done: int, total: int) -> None:
    pass


def each(work: Callable[[T], R]) -> Work[T, R]:
    return lambda batch: list(map(work, batch))


def over_connections(
    work: Work[T, R], items: Sequence[T], progress: Progress = no_progress, abandon: Callable[[], None] | None = None
) -> list[R]:
    """Do work on many threads. After a failure or Ctrl-C, `abandon` is to cut short what is under way."""
    from concurrent.futures import ThreadPoolExecutor

    size = 1 if len(items) < _ONE_BY_ONE_UP_TO else _batch_size(items)
    return _collect(
        ThreadPoolExecutor(CONNECTIONS), lambda part: work(items[part]), len(items), size, progress, abandon
    )


def over_cores(
    work: Work[T, R], items: Sequence[T], progress: Progress = no_progress, *, is_slow: bool = False
) -> list[R]:
    """Do work on the machine's cores.

    Many small entries are bound by the interpreter, so they go to processes. Large ones are bound by the codec, which
    releases the GIL, so threads will do.
    """
    global _forked_work
    is_many = len(items) >= _FORK_FROM_ITEMS
    if not (is_slow or is_many):
        return work(items)

    def work_on(part: slice) -> list[R]:
        return work(items[part])

    if is_many and _can_fork():
        _forked_work = work_on
        size = _batch_size(items) if is_slow else len(items) // _QUICK_BATCHES
        return _collect(_process_pool(), _run_forked, len(items), size, progress)
    from concurrent.futures import ThreadPoolExecutor

    return _collect(ThreadPoolExecutor(min(_cores(), _MAX_THREADS)), work_on, len(items), _batch_size(items), progress)


@contextlib.contextmanager
def meanwhile(work: Callable[[], R], entries: int) -> Iterator[Callable[[], R]]:
    """Begin work on another core, if there are enough entries. Yield a function that waits for its result."""
    if entries < _MEANWHILE_FROM_ENTRIES or not _can_fork():
        yield work
        return
    import multiprocessing

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def send() -> None:
        with contextlib.suppress(BaseException):
            theirs.send(work())

    def receive() -> R:
        with contextlib.suppress(EOFError):
            return cast(R, ours.recv())
        return work()  # Whatever stopped it is raised here.

    with ours:
        with theirs:
            (child := context.Process(target=send)).start()
        try:
            yield receive
        finally:
            child.kill()
            child.join()


def _batch_size(items: Sequence[object]) -> int:
    return max(1, min(_LARGEST_BATCH, len(items) // 200))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _can_fork() -> bool:
    """Whether forking is safe and of use. It is not safe with threads, which JAX and obstore start."""
    is_single_threaded = threading.active_count() == 1 and not {"jax", "obstore"} & sys.modules.keys()
    # A worker of a multiprocessing pool may have no children.
    is_daemon = "multiprocessing" in sys.modules and sys.modules["multiprocessing"].current_process().daemon
    return sys.platform == "linux" and is_single_threaded and not is_daemon and _cores() > 1


def _process_pool() -> Executor:
    import multiprocessing
    import signal
    from concurrent.futures import ProcessPoolExecutor

    context = multiprocessing.get_context("fork")
    return ProcessPoolExecutor(min(_cores(), _MAX_PROCESSES), context, signal.signal, (signal.SIGINT, signal.SIG_IGN))


def _run_forked(part: slice) -> Any:
    return _forked_work(part)


def _collect(
    pool: Executor,
    work: Callable[[slice], list[R]],
    total: int,
    size: int,
    progress: Progress,
    abandon: Callable[[], None] | None = None,
) -> list[R]:
    """Run the work in batches on a pool, and return the results in the order of the items."""
    from concurrent.futures import BrokenExecutor

    parts = [slice(start, min(start + size, total)) for start in range(0, total, size)]
    results: list[R] = []
    try:
        for part, batch in zip(parts, pool.map(work, parts), strict=True):
            results += batch
            progress(part.stop, total)
    except BrokenExecutor:
        raise JaxCacheError("a worker process was killed, perhaps for want of memory.") from None
    except BaseException:
        if abandon:
            abandon()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
    return results
