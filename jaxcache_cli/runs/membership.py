"""A process's place in a run: which run, whether it started it, and where it reports."""

from __future__ import annotations

import contextlib
import json
import os
import sys

from ..debug import log, log_swallowed, swallowing
from ..errors import JaxCacheError, MissingError, OversizeError
from ..settings import PARENT_VARIABLE
from ..store.backends.folder import FolderStore
from ..store.user.folder import user_store
from .commands import LEAVING, Command, inherited_command, open_journal, start_command
from .current_test import current_test
from .events import End, Joined, Notice, NoticeKind
from .journal import Journal, is_alive, run_folder
from .program_name import program_name
from .reader import Runs


def close_journal(command: Command, journal: Journal, status: int, left_out: str | None = None) -> None:
    if journal.start["is_root"]:
        # First, since a run that has ended is one that `prune --unused` goes by.
        with swallowing(OSError):
            Runs(user_store(command["reports"])).complete_copies(command["run"], command["command"])
    is_partial = left_out and not status
    journal.close(End(event="end", status=1, left_out=left_out) if is_partial else End(event="end", status=status))
    for folder in journal.folders:
        with swallowing(OSError, JaxCacheError):
            Runs(folder).expire()


class Membership:
    def __init__(self) -> None:
        inherited = inherited_command()
        self.is_root = inherited is None
        self.command = inherited or start_command()
        self.id = self.command["run"]
        self.shared_id = self.id
        """What caches know the run by. The ranks of a multi-process job have the same."""
        self.user_place = self.command["reports"]
        self._user = user_store(self.user_place)
        self._journal: Journal | None = None
        self._noticed: set[str] = set()
        if self.is_root:
            os.environ[PARENT_VARIABLE] = json.dumps(self.command)

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            self._journal = open_journal(self.command, program_name(sys.orig_argv), is_root=self.is_root)
        return self._journal

    def current_test(self) -> str:
        return current_test(self.command.get("test"))

    def flush(self) -> None:
        if self._journal:
            self._journal.flush()

    def join(self, job: Joined) -> None:
        self.shared_id = job["run"]
        self.journal.join(job)

    def keys_in_use(self, cache: FolderStore) -> tuple[set[str], set[str]]:
        return Runs(cache).keys_in_use(self.id, Runs(self._user))

    def forked(self) -> None:
        self._journal, self.is_root, self.shared_id = None, False, self.id

    def leave(self, status: int) -> None:
        if self._journal:
            close_journal(self.command, self._journal, status)
            if self.command.get("listens") and is_alive(root := self.command["root"]):
                with swallowing(OSError):
                    os.kill(root["pid"], LEAVING)
        if self.is_root:
            os.environ.pop(PARENT_VARIABLE, None)

    def add_notice(self, notice: Notice) -> bool:
        """Something for the summary and for `doctor`. False if this process has given one of that kind."""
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
        """Once for each kind in a whole command. Through logging, since `-W error` would make a warning fatal."""
        if not self.add_notice(notice):
            return
        try:
            os.close(self._user.create(self._marker(notice["kind"]), os.O_WRONLY | os.O_EXCL))
        except FileExistsError:
            return
        except OSError as error:
            log_swallowed(error)
        import logging  # Only now, since `run` has no other use for it.

        logging.getLogger("jaxcache").warning("jaxcache: warning: %s", notice["message"])

    def add_seconds_lost(self, seconds: float) -> None:
        with swallowing(OSError):
            self._user.append(self._marker("seconds-lost"), b"%f\n" % seconds)

    def seconds_lost(self) -> float:
        """What the remote has cost this command's other processes."""
        with swallowing(OSError, ValueError, OversizeError), contextlib.suppress(MissingError):
            return sum(map(float, self._user.read_within(self._marker("seconds-lost"), 16 << 20).split()))
        return 0.0
