"""Runs the jobs of a `warm` on several workers, and sums up how they went."""

from __future__ import annotations

import contextlib
import queue
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic

from ...errors import JaxCacheError
from ...explainer.components import describe_devices
from ...store.parallel import Progress
from ...workers.client import TaskError, Worker, WorkerDiedError
from ...workers.interpreter import Machine
from ...workers.protocol import R, Warmed


@dataclass(frozen=True)
class Job(Generic[R]):
    label: str
    group: Hashable
    """Jobs share a worker only within a group: importing one module may change how JAX traces another's functions."""
    environment: dict[str, str]
    perform: Callable[[Worker], Iterable[R]]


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

    def add(self, label: str, result: Warmed) -> None:
        self.compiled += result["status"] == "compiled"
        self.cached += result["status"] == "cached"
        self.seconds_compiling += result.get("seconds") or 0
        if result["status"] in ("skipped", "failed", "missing"):
            unwarmed = Unwarmed(label, result.get("reason", "not in the cache"), result.get("key"))
            getattr(self, result["status"]).append(unwarmed)


def begin(python: str, here: Machine, required_platform: str | None, processes: int) -> WarmResult:
    platform, devices = here.backend["platform"], describe_devices(here.backend["devices"])
    names = (platform, "gpu") if platform in ("cuda", "rocm") else (platform,)
    if required_platform and required_platform not in names:
        raise JaxCacheError(
            f"--require-platform {required_platform}, but {python} has only {platform}: {devices}. "
            "Nothing was compiled. Warm on the hardware that will run the program."
        )
    alone = [f"-j {processes} was not used, since the device serves one process at a time."]
    return WarmResult(python, platform, devices, warnings=alone if here.processes < processes else [])


@dataclass(frozen=True)
class Finished(Generic[R]):
    results: list[R]
    failure: str | None = None


def _perform(job: Job[R], worker: Worker) -> Finished[R]:
    results: list[R] = []
    try:
        results += job.perform(worker)  # Keeps what was yielded before a failure.
    except TaskError as error:
        return Finished(results, f"its process {error}" if isinstance(error, WorkerDiedError) else str(error))
    return Finished(results)


def run_jobs(
    jobs: Sequence[Job[R]], python: str, folder: str | None, processes: int, progress: Progress
) -> list[Finished[R]]:
    """In order. A job that fails or crashes does not stop the rest."""
    groups = list(dict.fromkeys(job.group for job in jobs))
    pending = deque(sorted(enumerate(jobs), key=lambda pair: groups.index(pair[1].group)))
    finished: queue.SimpleQueue[tuple[int, Finished[R]] | BaseException] = queue.SimpleQueue()
    workers: list[Worker] = []

    def work() -> None:
        with contextlib.ExitStack() as stack:
            worker, group = None, None
            try:
                while pending:
                    index, job = pending.popleft()
                    if worker is None or job.group != group:
                        stack.close()
                        worker, group = Worker(python, job.environment, folder), job.group
                        stack.callback(worker.close)
                        workers.append(worker)
                    finished.put((index, _perform(job, worker)))
            except IndexError:
                pass  # Another thread took the last one.
            except BaseException as error:
                finished.put(error)

    results: dict[int, Finished[R]] = {}
    with ThreadPoolExecutor(processes) as pool:
        try:
            for _ in range(min(processes, len(jobs))):
                pool.submit(work)
            while len(results) < len(jobs):
                progress(len(results), len(jobs))
                if isinstance(done := finished.get(), BaseException):
                    raise done
                results[done[0]] = done[1]
        except BaseException:
            pending.clear()
            for worker in workers:
                worker.kill()
            raise
    return [results[index] for index in range(len(jobs))]
