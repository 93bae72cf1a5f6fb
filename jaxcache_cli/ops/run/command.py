"""`run`: starts a program with the hooks on, and gathers what its processes report."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import sys
from dataclasses import replace
from itertools import takewhile

from ...errors import JaxCacheError
from ...hooks.launcher import add_hooks, plain_environment
from ...runs.journal import mark_as_part
from ...runs.membership import Interpreter, close_journal, open_journal, start_command
from ...runs.process import Process
from ...runs.reader import Runs
from ...runs.run import Run
from ...settings import (
    DIRECTORY_VARIABLE,
    PARENT_VARIABLE,
    READ_ONLY_VARIABLE,
    REMOTE_VARIABLE,
    RUN_ID_VARIABLE,
    TEST_VARIABLE,
    Location,
)
from ...store.backends.folder import FolderStore
from ...store.cap import Cap
from ...store.opening import local_entries
from ...store.user.folder import user_store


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
        self._command["interpreter"] = _own_interpreter()
        self._journal = open_journal(self._command, program, is_root=True, is_launcher=True)
        self.reports = self._command["reports"]
        self._runs = Runs(user_store(self.reports))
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
        run = self._runs.get(self._command["run"])
        if run is None or not run.processes:
            raise JaxCacheError(f"no report could be written in {self._command['reports']}. Is the disk full?")
        return run

    def own_part(self) -> Run:
        """With the commands that ran inside this one, even under a run id of their own."""
        return self._part_of(self._own_run())

    def is_alone(self) -> bool:
        """Whether it is known that no process has reported."""
        with contextlib.suppress(JaxCacheError, OSError):
            return all(process.start.get("is_launcher") for process in self.own_part().processes)
        return False

    def _part_of(self, run: Run) -> Run:
        command = self._command["command"]
        part = run.of_command(command)
        started_ns, others = part.started_ns, self._runs.recent(other_than=self._command["run"])
        later = takewhile(lambda other: other.order >= started_ns, others)
        inner = [process for other in later for process in other.of_command(command).processes]
        return replace(part, processes=part.processes + inner)

    def whole_run(self) -> Run:
        """JAXCACHE_RUN_ID can make this more than our own part."""
        run = self._own_run()
        part = self._part_of(run)
        if self._command.get("within") and RUN_ID_VARIABLE not in os.environ:
            return part
        return run.with_processes_of(part)

    def finish(self, status: int, left_out: str | None = None) -> None:
        """The caches that were used learn how the command ended, which `prune --unused` needs to know."""
        used = {self._location.place: not self._read_only and os.path.isdir(f"{self._location.place}/.jaxcache")}
        ours: list[Process] = []
        with contextlib.suppress(JaxCacheError):
            # A command inside this one may have used another cache, to which our cap does not apply.
            ours = [each for each in self._own_run().processes if each.start["command"] == self._command["command"]]
        used = {cache["directory"]: not cache["read_only"] for process in ours for cache in process.caches} or used
        for cache in filter(None, (local_entries(place) for place, is_writable in used.items() if is_writable)):
            if os.path.isdir(cache.place) and not cache.newer_format:
                with contextlib.suppress(OSError):
                    self._report_to(cache.folder, ours)
                    if self._max_size is not None:
                        # For the sake of children that were killed before they could.
                        in_use = functools.partial(Runs(cache.folder).keys_in_use, self._command["run"], self._runs)
                        Cap(cache, self._max_size, in_use).settle()
        close_journal(self._command, self._journal, status, left_out)

    def _report_to(self, cache: FolderStore, ours: list[Process]) -> None:
        """Beside the journals of the processes that used it, which for a rank is in its job's run."""
        own = self._command["run"]
        job = next((process.job["run"] for process in ours if process.job), own)
        has_others = any(process.caches and not process.job for process in ours)
        self._journal.copy_to(cache, own if has_others else job, tidies=job == own)
        if has_others:
            mark_as_part(cache, own, job)
        if job == own:
            self.notes += filter(None, [Runs(cache).note_on_newer()])


def _own_interpreter() -> Interpreter | None:
    """The hooks reach a bucket through it, so that the program's environment needs no obstore."""
    # The first is the script's folder or the working directory, where a file of the user's could hide a module.
    path = [folder for folder in sys.path[not sys.flags.safe_path :] if isinstance(folder, str)]
    return {"python": sys.executable, "path": path} if importlib.util.find_spec("obstore") else None
