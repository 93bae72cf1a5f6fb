"""A process's place in a run: which run, whether it started it, and where it reports."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from types import FrameType

from ..advice import for_cache
from ..debug import log, log_swallowed, swallowing
from ..errors import JaxCacheError, MissingError, OversizeError
from ..projects import Project, running_project
from ..settings import PARENT_VARIABLE, TEST_VARIABLE
from ..settings_file import SettingsFile
from ..store.backends.folder import FolderStore
from ..store.user import user_store
from ..words import printable
from .commands import Command, Enabled, enabled_command, joined_command, open_journal, program_name, start_command
from .events import End, Joined, Notice, NoticeKind
from .journal import Journal, is_alive, run_folder
from .reader import Runs

COLLECTION = "(collection)"
"""Stands for a test while pytest imports the `conftest.py` files and the test modules."""

_COLLECTING = ("perform_collect", "_importconftest")


def close_journal(command: Command, journal: Journal, status: int, left_out: str | None = None) -> None:
    end = End(event="end", status=status)
    if not journal.start["is_root"] and "location" in command and not journal.is_of_a_job:
        journal.close(end)  # The command that started it sees to the rest, for each cache that it has used.
        if command.get("has_variables") and os.getppid() == command["root"]["pid"] and is_alive(command["root"]):
            with swallowing(OSError):
                os.kill(os.getppid(), signal.SIGCHLD)  # `run` can now sum up, while this Python shuts down.
        return
    if journal.start["is_root"]:
        # First, since a run that has ended is one that `prune --unused` goes by.
        with swallowing(OSError):
            Runs(user_store(command["reports"])).complete_copies(command["run"], command["command"], journal.id)
    journal.close({**end, "left_out": left_out} if left_out and not status else end)
    for folder in journal.folders:
        with swallowing(OSError, JaxCacheError):
            if journal.is_of_a_job or Runs(folder).is_expiry_due(command["run"]):
                Runs(folder).expire()


def log_warning(message: str) -> None:
    """Warn through logging, since `-W error` makes a warning fatal."""
    import logging  # Only now, since `run` has no other use for it.

    logging.getLogger("jaxcache").warning("jaxcache: warning: %s", printable(message))


class RunContext:
    def __init__(self, settings: SettingsFile, enabled: Enabled | None) -> None:
        inherited = joined_command()
        self._hands_down = inherited is None
        self.command = inherited or (enabled_command(enabled) if enabled else start_command()) | {"settings": settings}
        self.is_root = self._hands_down and self.command["root"]["pid"] == os.getpid()
        self.id = self.command["run"]
        self.shared_id = self.id
        """What caches know the run by. The ranks of a multi-process job have the same."""
        self.user_place = self.command["reports"]
        known = self.command.get("project")
        self.project = running_project(Project(*known) if known else None)
        self._user = user_store(self.user_place)
        self._journal: Journal | None = None
        self._noticed: set[str] = set()
        self.unusual_cache: str | None = None
        """The cache in use, if a command would not find it without --dir."""
        self.hand_down(has_variables=False)

    def hand_down(self, *, has_variables: bool) -> None:
        """Tell this process's children of its command, if no parent has."""
        if self._hands_down:
            os.environ[PARENT_VARIABLE] = json.dumps({**self.command, "has_variables": has_variables})

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            self._journal = open_journal(self.command, self._program(), is_root=self.is_root, project=self.project)
        return self._journal

    def _program(self) -> str:
        """Its own name or, for a worker that `-c` started, its launcher's, which may have no journal to say it."""
        name = program_name(sys.orig_argv)
        if self.command.get("is_enabled") and not self.is_root and "-c" in sys.orig_argv:
            with contextlib.suppress(OSError), open(f"/proc/{self.command['root']['pid']}/cmdline", "rb") as file:
                return (
                    program_name(os.fsdecode(file.read()).split("\0")[:-1]) if is_alive(self.command["root"]) else name
                )
        return name

    def current_test(self) -> str:
        """The node id of the pytest test that this process is in, or nothing. It needs no plugin."""
        if (test := os.environ.get(TEST_VARIABLE)) and test != self.command.get("test"):
            return test.rpartition(" ")[0]  # The phase follows it.
        frame: FrameType | None = sys._getframe() if "_pytest" in sys.modules else None
        while frame:
            if frame.f_code.co_name in _COLLECTING and "/_pytest/" in frame.f_code.co_filename:
                return COLLECTION
            frame = frame.f_back
        return ""

    def flush(self) -> None:
        if self._journal:
            self._journal.flush()

    def join(self, job: Joined) -> None:
        self.shared_id = job["run"]
        self.journal.join(job)

    def keys_in_use(self, cache: FolderStore) -> tuple[set[str], set[str]]:
        return Runs(cache).keys_in_use(self.id, Runs(self._user))

    def forked(self) -> None:
        self._journal, self.is_root, self._hands_down, self.shared_id = None, False, False, self.id

    def leave(self, status: int) -> None:
        if self._journal:
            close_journal(self.command, self._journal, status)
        if self._hands_down:
            os.environ.pop(PARENT_VARIABLE, None)

    def add_notice(self, notice: Notice) -> bool:
        """Add a notice for the summary and for `doctor`. Return False if this process has given one of that kind."""
        log(f"notice {notice['kind']}: {notice['message']}")
        if notice["kind"] in self._noticed and notice["kind"] != "uploads-left":  # Those add up.
            return False
        self._noticed.add(notice["kind"])
        self.journal.write(notice)
        return True

    def notice(self, kind: NoticeKind, message: str) -> None:
        self.add_notice({"event": "notice", "kind": kind, "message": message})

    def _marker(self, name: str) -> str:
        return f"{run_folder(self.id)}/{self.command['command']}-{name}.marker"

    def warn(self, kind: NoticeKind, message: str) -> None:
        self.warn_of({"event": "notice", "kind": kind, "message": message})

    def warn_of(self, notice: Notice) -> None:
        """Warn, once for each kind in a whole command."""
        if not self.add_notice(notice):
            return
        try:
            os.close(self._user.create(self._marker(notice["kind"]), os.O_WRONLY | os.O_EXCL))
        except FileExistsError:
            return
        except OSError as error:
            log_swallowed(error)
        log_warning(for_cache(notice["message"], self.unusual_cache))

    def add_seconds_lost(self, seconds: float) -> None:
        with swallowing(OSError):
            self._user.append(self._marker("seconds-lost"), b"%f\n" % seconds)

    def seconds_lost(self) -> float:
        """What the remote has cost this command's other processes."""
        with swallowing(OSError, ValueError, OversizeError), contextlib.suppress(MissingError):
            return sum(map(float, self._user.read_within(self._marker("seconds-lost"), 16 << 20).split()))
        return 0.0
