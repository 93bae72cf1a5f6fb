"""This process's place in a multi-process job: who else has the hooks, and which rank does each chore."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from typing import NamedTuple

from ...debug import log, swallowing
from ...errors import MissingError
from ...runs.journal import run_folder
from ...runs.membership import Membership
from ...settings import rank_wait_by_default
from ...store.backends.folder import FolderStore
from ..jax import distributed, state
from ..jax.board import Board, BoardError
from .lending import Lender


class Directory(NamedTuple):
    mark: str
    """The same only for ranks that have the very same directory. A path says nothing of that."""
    is_first: bool


class Job:
    """From `jax.distributed.initialize` to its shutdown."""

    def __init__(self, run: Membership, coordinator: distributed.Coordinator) -> None:
        self.rank, self.ranks = coordinator.rank, coordinator.ranks
        self.board = Board(coordinator.client)
        self.lender = Lender(self.board, self.rank)
        self.patience = rank_wait_by_default()
        self.compiled = Counter[str]()
        """How often the ranks have agreed to compile each program."""
        self.shared_by_jax: set[str] = set()
        """The keys of the executables that JAX has passed between ranks. It keeps them, and does not ask again."""
        self.shared_by_us: set[str] = set()
        """Those that this rank has posted under JAX's own name, which JAX would then fail to set."""
        self._run = run
        self._token = os.urandom(8).hex()
        self._id: str | None = None
        self._hooked: set[int] = set()
        self._takes_part: bool | None = None
        self._chores: dict[str, bool] = {}
        self._directories: dict[str, Directory] = {}

    def greet(self) -> None:
        """Making a backend waits for all ranks. So at any request, all that greeted as they joined can be seen."""
        log(f"rank {self.rank} of {self.ranks}")
        self.board.post(f"hooked/{self.rank}")
        self.take_part(state.setting(state.ENABLED, True))
        if self.rank == 0:
            self.board.post("id", self._proposed_id())

    def _proposed_id(self) -> bytes:
        return os.fsencode(f"{self._token} {self._run.id}")

    def enrol(self) -> None:
        """All ranks report to the run of rank 0 or, if that has no hooks, of the first to get here."""
        if self._id is None:
            agreed = self.board.agree("id", self._proposed_id())
            self._id, _, run_id = os.fsdecode(agreed).partition(" ")
            self._run.join({"event": "job", "run": run_id, "rank": self.rank, "ranks": self.ranks})

    def take_part(self, takes_part: bool) -> None:
        """While its cache is off, a rank is to the others as one without the hooks."""
        if takes_part != self._takes_part:
            (self.board.remove if takes_part else self.board.post)(f"away/{self.rank}")
            self._takes_part = takes_part

    def leave(self, *, goes_on: bool) -> None:
        """The job `goes_on` if it is only this rank's hooks that end."""
        if goes_on:
            with swallowing(BoardError):
                self.take_part(False)
        self.board.close()

    def absent(self) -> set[int]:
        """The ranks that will not take part in a decision."""
        if len(self._hooked) < self.ranks:
            self._hooked = set(map(int, self.board.names_in("hooked")))
        return set(range(self.ranks)) - self._hooked | set(map(int, self.board.names_in("away")))

    def takes(self, chore: str) -> bool:
        """Whether this rank is the first to offer. If that cannot be learned, twice is better than never."""
        with swallowing(BoardError):
            if chore not in self._chores:
                self._chores[chore] = self.board.post(f"chores/{chore}")
        return self._chores.get(chore, True)

    def directory(self, folder: FolderStore) -> Directory:
        """The first rank to reach a directory leaves its token there. One that cannot read it yet tries again."""
        if folder.place not in self._directories and self._id:
            name = f"{run_folder(self._run.shared_id)}/{self._id}.directory.marker"
            with (
                swallowing(OSError),
                contextlib.suppress(FileExistsError),
                open(folder.create(name, os.O_WRONLY | os.O_EXCL), "w") as file,
            ):
                file.write(self._token)
            with swallowing(OSError), contextlib.suppress(MissingError):
                if (mark := folder.read(name, len(self._token))).isalnum():
                    self._directories[folder.place] = Directory(mark.decode(), mark.decode() == self._token)
        return self._directories.get(folder.place) or Directory(self._token, False)
