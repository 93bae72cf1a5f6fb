"""Spreads work on many entries over the machine's cores, or over many connections."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import JaxCacheError
from .forking import FORK_FROM_ITEMS, can_fork, cores

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[int, int], None]
"""Told how many items are done, and of how many."""

CONNECTIONS = 32

_MAX_WORKERS = 8
_BATCH = 500

_forked_work: Callable[[int], Any]


def no_progress(done: int, total: int) -> None:
    pass


def _run_forked(start: int) -> Any:
    return _forked_work(start)


def _collect(pool: Executor, batches: Iterator[list[R]], starts: range, progress: Progress) -> list[R]:
    from concurrent.futures import BrokenExecutor

    results: list[R] = []
    try:
        for start, batch in zip(starts, batches, strict=True):
            results += batch
            progress(min(start + starts.step, starts.stop), starts.stop)
    except BrokenExecutor:
        raise JaxCacheError("a worker process was killed, perhaps for want of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def map_items(
    work: Callable[[T], R],
    items: Sequence[T],
    *,
    is_remote: bool = False,
    is_slow: bool = False,
    progress: Progress = no_progress,
) -> list[R]:
    """Results come in order. `work` may run in another process, so it must return what it finds.

    Small entries are bound by the interpreter, so many of them go to processes. Large ones are bound by the codec,
    which releases the GIL, so threads will do.
    """
    return map_batches(lambda batch: list(map(work, batch)), items, is_remote, is_slow, progress)


def map_batches(
    work: Callable[[Sequence[T]], list[R]],
    items: Sequence[T],
    is_remote: bool = False,
    is_slow: bool = False,
    progress: Progress = no_progress,
) -> list[R]:
    """The same, for work that takes several items at a time, and may return more or fewer results."""
    global _forked_work
    is_many = len(items) >= FORK_FROM_ITEMS
    if not (is_remote or is_slow or is_many):
        return work(items)
    size = 1 if is_remote and len(items) < 20 * FORK_FROM_ITEMS else max(1, min(_BATCH, len(items) // 200))

    def work_on_batch(start: int) -> list[R]:
        return work(items[start : start + size])

    starts = range(0, len(items), size)
    if is_many and not is_remote and can_fork():
        import multiprocessing
        import signal
        from concurrent.futures import ProcessPoolExecutor

        _forked_work = work_on_batch
        pool: Executor = ProcessPoolExecutor(
            min(cores(), _MAX_WORKERS),
            multiprocessing.get_context("fork"),
            signal.signal,
            (signal.SIGINT, signal.SIG_IGN),
        )
        return _collect(pool, pool.map(_run_forked, starts), starts, progress)
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(CONNECTIONS if is_remote else min(cores(), 4))
    return _collect(pool, pool.map(work_on_batch, starts), starts, progress)
