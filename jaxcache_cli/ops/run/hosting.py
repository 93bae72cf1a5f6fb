"""A command that is the program itself, as a session of pytest is: this process and its children get the hooks."""

from __future__ import annotations

import os
import sys
from dataclasses import replace

from ...clock import time
from ...debug import swallowing
from ...errors import JaxCacheError
from ...hooks import start
from ...runs.commands import outer_command
from ...runs.journal import this_process
from ...runs.reader import Runs
from ...runs.run import Run
from ...settings import Location, check_programs_variables, locate, locate_remote, read_only_by_default
from ...store.user.folder import user_store
from ..open import open_cache
from ..why import parts
from .command import Launch
from .opening import Opening


def keep_hooks_on(directory: str | None) -> None:
    """A test may call `uninstall()`. What later tests compiled would then be unseen by the gate, and by `prune`."""
    hooks = start.in_charge()
    if "jax" in sys.modules and not getattr(hooks, "is_on", lambda: True)():
        hooks.install(directory)


class Hosted:
    def __init__(self, directory: str | None, origin: str, program: str) -> None:
        outer, self._hooks = outer_command(), start.in_charge()
        location, read_only = locate(directory, origin), read_only_by_default()
        if directory is None and outer and (chosen := outer.get("location")) and chosen[0] == location.spelled:
            location = Location(*chosen)  # Its path may be relative to another directory.
        check_programs_variables()
        if not location.is_url:
            open_cache(location, may_be_missing=True)
        max_size = outer.get("max_size") if outer else None
        opening = Opening(location, program, max_size=max_size, read_only=read_only, remote=locate_remote(None))
        self._launch = Launch(opening)
        self.reports = self._launch.reports
        self._is_guest = outer is not None
        self._mark: parts.Bookmark | None = None
        with swallowing(JaxCacheError):  # With no journal to read, the tests must still run.
            self._mark = parts.bookmark(self._run(), time.time()) if outer else None
        changed = self._launch.environment(with_hooks=True).items() - os.environ.items()
        self._replaced = {name: os.environ.get(name) for name, _ in changed}
        os.environ.update(changed)
        self.directory = None if directory is None else location.spelled
        self._hooks.install(self.directory)

    def _run(self) -> Run:
        """If the hooks were on already, this process reports as a part of the command that turned them on."""
        start.flush_in_charge()
        part, current = self._launch.own_part(), self._hooks.current_run()
        joined = Runs(user_store(current[1])).get(current[0]) if current and self._is_guest else None
        own = (each for each in (joined.processes if joined else ()) if each.start["process"] == this_process())
        listed = [process.start for process in part.processes]
        return replace(part, processes=part.processes + [each for each in own if each.start not in listed])

    def so_far(self) -> tuple[Run, parts.Part]:
        self._stop_hooks()
        run = self._run()
        return run, parts.since(run, self._mark) if self._mark else parts.whole(run)

    def _stop_hooks(self) -> None:
        """That also waits for uploads, and says what is left of them."""
        if not self._is_guest:
            self._hooks.uninstall()

    def finish(self, status: int, left_out: str | None) -> None:
        self._stop_hooks()
        for name, value in self._replaced.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._launch.finish(status, left_out)
