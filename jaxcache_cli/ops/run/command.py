"""`run`: starts a program with the hooks on, and gathers what its processes report."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from dataclasses import replace
from itertools import takewhile

from ...errors import JaxCacheError
from ...hooks.launcher import BOOT_FOLDER
from ...runs.membership import close_journal, open_journal, start_command
from ...runs.reader import Run, Runs
from ...settings import (
    DIRECTORY_VARIABLE,
    PARENT_VARIABLE,
    READ_ONLY_VARIABLE,
    REMOTE_VARIABLE,
    RUN_ID_VARIABLE,
    TEST_VARIABLE,
    Location,
)
from ...store.cap import Cap
from ...store.opening import local_entries
from ...store.user.folder import user_store
from ...workers.client import plain_environment


class Launch:
    """One `run`, `warm` or session of pytest: the first process of a run, or of a part of one."""

    def __init__(
        self,
        location: Location,
        program: str,
        *,
        max_size: int | None = None,
        read_only: bool = False,
        remote: str | None = None,
    ) -> None:
        self._location, self._max_size, self._read_only, self._remote = location, max_size, read_only, remote
        test = os.environ.get(TEST_VARIABLE)
        self._command = start_command() | {"location": location, "max_size": max_size, "test": test}
        self._journal = open_journal(self._command, program, is_root=True, is_launcher=True)
        self.reports = self._command["reports"]
        self.notes: list[str] = []
        """For the user, once it has finished."""

    def environment(self, *, with_hooks: bool, item: str | None = None) -> dict[str, str]:
        """A worker turns the hooks on itself. Any other program gets them through PYTHONPATH."""
        environment = plain_environment() | {
            PARENT_VARIABLE: json.dumps(self._command | {"item": item} if item else self._command),
            DIRECTORY_VARIABLE: self._location.spelled,
            READ_ONLY_VARIABLE: str(int(self._read_only)),
        }
        environment |= {REMOTE_VARIABLE: self._remote} if self._remote else {}
        return add_hooks(environment) if with_hooks else environment

    def _own_run(self) -> Run:
        run = Runs(user_store(self.reports)).get(self._command["run"])
        if run is None or not run.processes:
            raise JaxCacheError(f"no report could be written in {self._command['reports']}. Is the disk full?")
        return run

    def own_part(self) -> Run:
        """With the commands that ran inside this one, even under a run id of their own."""
        return self._part_of(self._own_run())

    def _part_of(self, run: Run) -> Run:
        command = self._command["command"]
        part = run.of_command(command)
        started_ns = part.started_ns
        later = takewhile(lambda other: other.order >= started_ns, Runs(user_store(self.reports)).recent())
        inner = [process for other in later if other.id != run.id for process in other.of_command(command).processes]
        return replace(part, processes=part.processes + inner)

    def whole_run(self) -> Run:
        """JAXCACHE_RUN_ID can make this more than our own part."""
        run = self._own_run()
        part = self._part_of(run)
        if self._command.get("within") and RUN_ID_VARIABLE not in os.environ:
            return part
        return replace(run, processes=run.processes + [each for each in part.processes if each.start["run"] != run.id])

    def finish(self, status: int, left_out: str | None = None) -> None:
        """The caches that were used learn how the command ended, which `prune --unused` needs to know."""
        used = {self._location.place: not self._read_only and os.path.isdir(f"{self._location.place}/.jaxcache")}
        with contextlib.suppress(JaxCacheError):
            # A command inside this one may have used another cache, to which our cap does not apply.
            ours = (each for each in self._own_run().processes if each.start["command"] == self._command["command"])
            caches = [cache for process in ours for cache in process.caches]
            used = {cache["directory"]: not cache["read_only"] for cache in caches} or used
        for cache in filter(None, (local_entries(place) for place, is_writable in used.items() if is_writable)):
            if os.path.isdir(cache.place) and not cache.newer_format:
                with contextlib.suppress(OSError):
                    self._journal.keep_in(cache.folder)
                    self.notes += filter(None, [Runs(cache.folder).note_on_newer()])
                    if self._max_size is not None:
                        # For the sake of children that were killed before they could.
                        in_use = functools.partial(Runs(cache.folder).keys_in_use, self._command["run"])
                        Cap(cache, self._max_size, in_use).settle()
        close_journal(self._journal, status, left_out)


def add_hooks(environment: dict[str, str]) -> dict[str, str]:
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, [BOOT_FOLDER, environment.get("PYTHONPATH")]))}
