"""This process's place in a multi-process job: who else has the hooks, and which rank does each task."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from typing import NamedTuple

from ...debug import log, swallowing
from ...errors import MissingError
from ...runs.context import RunContext
from ...runs.journal import run_folder
from ...settings import rank_wait_by_default
from ...store.backends.folder import FolderStore
from ..jax import distributed, state
from ..jax.kv_store import CoordinationError, KeyValueStore
from .peer_transfer import EntrySender


class SharedDirectory(NamedTuple):
    mark: str
    """A token that only ranks with the very same directory share. A path says nothing of that."""
    is_first: bool


class DistributedJob:
    """This rank's view of the job, from `jax.distributed.initialize` to its shutdown."""

    def __init__(self, run: RunContext, coordinator: distributed.Coordinator) -> None:
        self.rank, self.ranks = coordinator.rank, coordinator.ranks
        self.kv_store = KeyValueStore(coordinator.client)
        self.sender = EntrySender(self.kv_store, self.rank)
        self.timeout = rank_wait_by_default()
        self.compiled = Counter[str]()
        """How often the ranks have agreed to compile each program."""
        self.shared_by_jax: set[str] = set()
        """The keys of the executables that JAX has passed between ranks. It keeps them, and does not ask again."""
        self.shared_by_us: set[str] = set()
        """Those that this rank has posted under JAX's own name, which JAX would then fail to set."""
        self.run = run
        self._token = os.urandom(8).hex()
        self._id: str | None = None
        self._hooked: set[int] = set()
        self._takes_part: bool | None = None
        self._tasks: dict[str, bool] = {}
        self._directories: dict[str, SharedDirectory] = {}

    def greet(self) -> None:
        """Say that this rank has the hooks. Making a backend waits for all ranks, so any request sees who did."""
        log(f"rank {self.rank} of {self.ranks}")
        self.kv_store.post(f"hooked/{self.rank}")
        self.take_part(state.setting(state.ENABLED, True))
        if self.rank == 0:
            self.kv_store.post("id", self._proposed_id())

    def _proposed_id(self) -> bytes:
        return os.fsencode(f"{self._token} {self.run.id}")

    def enrol(self) -> None:
        """Join the job's one run: that of rank 0 or, if that has no hooks, of the first to get here."""
        if self._id is None:
            agreed = self.kv_store.agree("id", self._proposed_id())
            self._id, _, run_id = os.fsdecode(agreed).partition(" ")
            self.run.join({"event": "job", "run": run_id, "rank": self.rank, "ranks": self.ranks})

    def take_part(self, takes_part: bool) -> None:
        """Say whether this rank's cache is on. While it is off, the rank counts as one without the hooks."""
        if takes_part != self._takes_part:
            (self.kv_store.remove if takes_part else self.kv_store.post)(f"away/{self.rank}")
            self._takes_part = takes_part

    def leave(self, *, goes_on: bool) -> None:
        """Stop taking part. The job `goes_on` if it is only this rank's hooks that end."""
        if goes_on:
            with swallowing(CoordinationError):
                self.take_part(False)
        self.kv_store.close()

    def absent(self) -> set[int]:
        """The ranks that will not take part in a decision."""
        if len(self._hooked) < self.ranks:
            self._hooked = set(map(int, self.kv_store.names_in("hooked")))
        return set(range(self.ranks)) - self._hooked | set(map(int, self.kv_store.names_in("away")))

    def claims_task(self, task: str) -> bool:
        """Whether this rank is the first to offer. If that cannot be learned, twice is better than never."""
        with swallowing(CoordinationError):
            if task not in self._tasks:
                self._tasks[task] = self.kv_store.post(f"tasks/{task}")
        return self._tasks.get(task, True)

    def directory(self, folder: FolderStore) -> SharedDirectory:
        """Which directory this is. The first rank to reach one leaves its token there, and the others read it."""
        if folder.place not in self._directories and self._id:
            name = f"{run_folder(self.run.shared_id)}/{self._id}.directory.marker"
            with (
                swallowing(OSError),
                contextlib.suppress(FileExistsError),
                open(folder.create(name, os.O_WRONLY | os.O_EXCL), "w") as file,
            ):
                file.write(self._token)
            with swallowing(OSError), contextlib.suppress(MissingError):
                if (mark := folder.read(name, len(self._token))).isalnum():
                    self._directories[folder.place] = SharedDirectory(mark.decode(), mark.decode() == self._token)
        # A rank that cannot read the token yet tries again next time.
        return self._directories.get(folder.place) or SharedDirectory(self._token, False)


class JobContext:
    """Which job this process is a rank of, if any. That changes while the caches stay open."""

    def __init__(self, run: RunContext) -> None:
        self.job: DistributedJob | None = None
        self._run = run

    def join(self) -> None:
        if self.job is None and (coordinator := distributed.coordinator()):
            job = DistributedJob(self._run, coordinator)
            job.greet()
            self.job = job

    def leave(self, *, goes_on: bool) -> None:
        job, self.job = self.job, None
        if job:
            job.leave(goes_on=goes_on)

    def forked(self) -> None:
        # The client's threads stayed with the parent.
        self.job = None
