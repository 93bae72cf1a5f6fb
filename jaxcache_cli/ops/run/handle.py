"""Gathers what a command's processes report, and closes its run."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

from ...clock import time
from ...configuration import Limit
from ...debug import swallowing
from ...errors import JaxCacheError
from ...keys.names import function_of, module_of, short_name
from ...runs.context import close_journal
from ...runs.crashes import Ending, judge_dead_loads
from ...runs.events import BegunStep, Steps, TimedFunction
from ...runs.journal import is_alive, mark_as_part
from ...runs.reader import Runs, unnoted_usage
from ...runs.run import Process, Run
from ...settings import RUN_ID_VARIABLE
from ...store.backends.folder import FolderStore
from ...store.cap import Cap
from ...store.local import LocalEntryStore
from ...store.opening import local_entries
from ...store.user import user_store
from .setup import RunSetup
from .supervise import Ended

if TYPE_CHECKING:
    from ..steps import SlowSteps

_JUST_NOW_SECONDS = 3.0
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)


def _loading_ahead(key: str, steps: Steps | None) -> Steps:
    """The step of the thread that loads ahead, which notes only its key. The program's own was not to blame."""
    function = TimedFunction(name=function_of(module_of(key)), kind="unknown", file=None, line=None)
    step = BegunStep(function=function, phase="load", time=time.time(), thread=0)
    return Steps(event="steps", time=step["time"], steps=[step], resident=steps and steps["resident"])


class RunHandle:
    """One `run`, `warm` or session of pytest: the first process of a run, or of a part of one."""

    def __init__(self, setup: RunSetup) -> None:
        self._setup, self._command, self._journal = setup, setup.command, setup.journal
        self.environment = setup.environment
        self.reports = self._command["reports"]
        self._runs = Runs(user_store(self.reports), remembers=True)
        self.notes: list[str] = []
        """What to tell the user, once it has finished."""

    def _own_run(self) -> Run:
        run = self._runs.get(self._command["run"])
        if run is None or not run.processes:
            raise JaxCacheError(f"no report could be written in {self._command['reports']}. Is the disk full?")
        return run

    def own_part(self) -> Run:
        """This command's part of the run, with the commands that ran inside it, even under a run id of their own."""
        return self._part_of(self._own_run())

    def slow_steps(self) -> SlowSteps:
        from ..steps import SlowSteps

        return SlowSteps(self._command["run"], self._command["command"], self.reports)

    def is_alone(self) -> bool:
        """Whether it is known that no process has reported."""
        with contextlib.suppress(JaxCacheError, OSError):
            own = self._own_run().of_command(self._command["command"])
            # Only the second lists the other runs.
            return not (own.hooked or self.own_part().hooked)
        return False

    def _part_of(self, run: Run) -> Run:
        command = self._command["command"]
        part = run.of_command(command)
        started_ns, others = part.started_ns, self._runs.recent(other_than=self._command["run"])
        later = takewhile(lambda other: other.order >= started_ns, others)
        inner = [process for other in later for process in other.of_command(command).processes]
        return replace(part, processes=part.processes + inner)

    def whole_run(self) -> Run:
        """The run that this command is in, which JAXCACHE_RUN_ID can make more than its own part."""
        run = self._own_run()
        part = self._part_of(run)
        if self._command.get("within") and RUN_ID_VARIABLE not in os.environ:
            return part
        return run.with_processes_of(part)

    def note_ending(self, ended: Ended) -> None:
        """Mark the entries whose loading crashed the program, and note the steps in which its processes died."""
        # A shell passes on its child's signal as a status.
        number, signals = -ended.status if ended.status < 0 else ended.status - 128, ended.signals
        ending: Ending | None = "kill" if number in signal.valid_signals() else None
        if number in _FAULTS:
            ending = "sent-fault" if number in signals else "crash"
        for key in (keys := judge_dead_loads(self.reports, self._command["command"], ending)):
            self.notes.append(f"loading {short_name(key)} crashed the program, so it is compiled instead")
        with swallowing(OSError, JaxCacheError):
            self._note_deaths(ended, number if ending else None, keys)

    def _note_deaths(self, ended: Ended, number: int | None, crashed: list[str]) -> None:
        ours = self._own_processes()
        dead = [each for each in ours if not each.end and is_alive(each.start["process"]) is False]
        if any(each.start["process"]["pid"] == ended.pid for each in ours):
            struck = [each for each in dead if each.start["process"]["pid"] == ended.pid and ended.status < 0][-1:]
        else:  # Behind a shell, it must be alone, and have been seen just now, or a later command may have ended so.
            is_passed_on = len(dead) == 1 and (ended.status > 0 or number in ended.signals)
            is_recent = crashed or all(
                each.steps and time.time() - each.steps["time"] < _JUST_NOW_SECONDS for each in dead
            )
            struck = dead if is_passed_on and is_recent else []
        for process in dead:
            steps, is_struck = process.steps, bool(number) and process in struck
            if is_struck and crashed and not (steps and any(step["phase"] == "load" for step in steps["steps"])):
                steps = _loading_ahead(crashed[0], steps)
            if steps and "signal" not in steps:
                until = time.time() if is_struck else steps["time"]
                self._runs.add_death(process, {**steps, "time": until, "signal": number if is_struck else None})

    def _own_processes(self) -> list[Process]:
        with contextlib.suppress(JaxCacheError):
            # A command inside this one may have used another cache, to which our cap does not apply.
            return [each for each in self._own_run().processes if each.start["command"] == self._command["command"]]
        return []

    def _written_caches(self, ours: list[Process]) -> list[LocalEntryStore]:
        given = self._setup.location.place
        used = {cache["directory"]: not cache["read_only"] for process in ours for cache in process.caches}
        used = used or {given: not self._setup.read_only and os.path.isdir(f"{given}/.jaxcache")}
        caches = (local_entries(place) for place, is_writable in used.items() if is_writable)
        return [cache for cache in caches if cache and os.path.isdir(cache.place) and not cache.newer_format]

    def expire_old_runs(self) -> None:
        """Do early what `finish` would. In a job, that is one rank's task."""
        ours = self._own_processes()
        if not any(process.job for process in ours):
            for folder in [*self._journal.folders, *(cache.folder for cache in self._written_caches(ours))]:
                Runs(folder).expire()

    def finish(self, status: int, left_out: str | None = None) -> None:
        """Close the run. The caches that were used learn how it ended, which `prune --unused` needs to know."""
        for cache in self._written_caches(ours := self._own_processes()):
            with contextlib.suppress(OSError):
                self._report_to(cache.folder, ours)
                if self._setup.max_size is not None:
                    # For the sake of children that were killed before they could.
                    in_use = functools.partial(Runs(cache.folder).keys_in_use, self._command["run"], self._runs)
                    Cap(cache, Limit(self._setup.max_size), in_use, unnoted_usage).settle()
        close_journal(self._command, self._journal, status, left_out)

    def _report_to(self, cache: FolderStore, ours: list[Process]) -> None:
        """Copy our journal to beside those of the processes that used the cache, for a rank in its job's run."""
        own = self._command["run"]
        job = next((process.job["run"] for process in ours if process.job), own)
        has_others = any(process.caches and not process.job for process in ours)
        self._journal.copy_to(cache, own if has_others else job, tidies=job == own)
        if has_others:
            mark_as_part(cache, own, job)
        if job == own:
            self.notes += filter(None, [Runs(cache).note_on_newer()])
