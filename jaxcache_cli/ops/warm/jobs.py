"""Runs the jobs of a `warm` on several workers, and sums up how they went."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Generic

from ...store.parallel import Progress
from ...workers.protocol import R, WarmOutcome
from ...workers.worker import TaskError, Worker, WorkerDiedError


@dataclass(frozen=True)
class WarmJob(Generic[R]):
    label: str
    group: Hashable
    """Jobs share a worker only within a group: importing one module may change how JAX traces another's functions."""
    environment: dict[str, str]
    perform: Callable[[Worker], Iterable[R]]


@dataclass(frozen=True)
class JobResult(Generic[R]):
    """What a job yielded, and why it stopped early, if it did."""

    results: list[R]
    failure: str | None = None


@dataclass(frozen=True)
class Unwarmed:
    item: str
    reason: str
    key: str | None = None


@dataclass
class WarmResult:
    python: str
    platform: str
    devices: str
    compiled: int = 0
    cached: int = 0
    seconds_compiling: float = 0.0
    skipped: list[Unwarmed] = field(default_factory=list)
    failed: list[Unwarmed] = field(default_factory=list)
    missing: list[Unwarmed] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, label: str, outcome: WarmOutcome) -> None:
        self.compiled += outcome["status"] == "compiled"
        self.cached += outcome["status"] == "cached"
        if outcome["status"] in ("skipped", "failed", "missing"):
            unwarmed = Unwarmed(label, outcome.get("reason", "not in the cache"), outcome.get("key"))
            getattr(self, outcome["status"]).append(unwarmed)


def _perform(job: WarmJob[R], worker: Worker) -> JobResult[R]:
    results: list[R] = []
    try:
        results += job.perform(worker)  # Keeps what was yielded before a failure.
    except TaskError as error:
        return JobResult(results, f"its process {error}" if isinstance(error, WorkerDiedError) else str(error))
    return JobResult(results)


def run_jobs(
    jobs: Sequence[WarmJob[R]], python: str, folder: str | None, processes: int, progress: Progress
) -> list[JobResult[R]]:
    """Run the jobs, and return their results in order. A task that fails or crashes does not stop the rest."""
    futures = [Future[JobResult[R]]() for _ in jobs]
    groups = list(dict.fromkeys(job.group for job in jobs))
    pending: SimpleQueue[tuple[WarmJob[R], Future[JobResult[R]]] | None] = SimpleQueue()
    for pair in sorted(zip(jobs, futures, strict=True), key=lambda pair: groups.index(pair[0].group)):
        pending.put(pair)
    workers: list[Worker] = []

    def work() -> None:
        with contextlib.ExitStack() as stack:
            worker, group = None, None
            while (taken := pending.get()) and taken[1].set_running_or_notify_cancel():
                job, future = taken
                try:
                    if worker is None or job.group != group:
                        stack.close()
                        worker, group = stack.enter_context(Worker(python, job.environment, folder)), job.group
                        workers.append(worker)
                    future.set_result(_perform(job, worker))
                except BaseException as error:
                    future.set_exception(error)
                    return

    with ThreadPoolExecutor(processes) as pool:
        try:
            for _ in range(min(processes, len(jobs))):
                pending.put(None)
                pool.submit(work)
            progress(0, len(jobs))
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                progress(done, len(jobs))
        except BaseException:
            for future in futures:
                future.cancel()
            for worker in workers:
                worker.kill()
            raise
    return [future.result() for future in futures]
